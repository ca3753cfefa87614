"""A worker's share of decoding on the GPU: it puts a JPEG's scan in the batch, in place of its pixels.

It needs the optional extension, so import it only once that is known to be there.
"""

from __future__ import annotations

import numpy as np

from .... import _scan
from ...model.launch import SCRATCH, Placed
from ...model.payload import Payload
from ...model.view import Window
from .decoder import ScanJob
from .layout import RUN_PIXELS, Totals

# Most of a larger scan lies outside any crop, yet all of it would take pinned memory and cross the bus.
MOST_SCAN_BYTES = 8 << 20
# On a flat background the scan repeats itself, so a lane that starts wrong stays wrong, and the lanes settle one by
# one while the whole batch waits. A photo takes about four rounds. The worker decodes a flat image quickly.
MOST_REPEATING_LANES = 12
# What decoding one batch may take. 256 crops of ImageNet photos take about a quarter of it.
MOST_DEVICE_BYTES = 1 << 30
# The share that may be promised to large photos. The rest is for the batch's other images, which are counted later.
_LARGE_SHARE = 0.75


class Scans:
    """The scans of one batch."""

    def __init__(self) -> None:
        self.rows: list[tuple[int, ...]] = []
        self.totals = Totals()
        self.promised = 0

    def build(self, payload: Payload) -> ScanJob:
        return ScanJob(payload.put(np.array(self.rows, np.int64)) if self.rows else 0, self.totals)


def _read(file: bytes, window: Window) -> _scan.Scan | None:
    scan = _scan.read(file, *window)
    is_quick = scan is not None and scan.size <= MOST_SCAN_BYTES and not scan.repeats_for(MOST_REPEATING_LANES)
    return scan if is_quick else None


def promise_room(file: bytes, window: Window, payload: Payload) -> bool:
    """Whether the GPU has room for a large window. If not, the worker had better shrink it than send its pixels."""
    scan, scans = _read(file, window), payload.job(Scans)
    if scan is None:
        return False
    size = Totals(1, scan.lanes, scan.blocks, -(-window.height * window.width // RUN_PIXELS)).device_bytes
    if scans.promised + size > _LARGE_SHARE * MOST_DEVICE_BYTES:
        return False
    scans.promised += size
    return True


def place_scan(file: bytes, window: Window, payload: Payload) -> Placed | None:
    """Have the GPU decode this window of a plain JPEG, as four bytes a pixel. None leaves it to the CPU."""
    scan = _read(file, window)
    if scan is None:
        return None
    scans = payload.job(Scans)
    images, lanes, blocks, runs = scans.totals
    top, left, bottom, right = window
    width = right - left
    pixels = (bottom - top) * width
    totals = Totals(images + 1, lanes + scan.lanes, blocks + scan.blocks, runs - (-pixels // RUN_PIXELS))
    if totals.device_bytes > MOST_DEVICE_BYTES:
        return None
    header, memory = payload.allocate(scan.size)
    scan.write(memory)
    target = payload.allocate_scratch(4 * pixels)
    scans.rows.append((header, scan.size, target, lanes, blocks, runs))
    scans.totals = totals
    return Placed(SCRATCH, target - 4 * (top * width + left), 4 * width, 4, 1)
