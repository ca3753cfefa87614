"""A worker's share of decoding on the GPU: it puts a JPEG's scan in the batch, in place of its pixels."""

from __future__ import annotations

import numpy as np

from ...pixels import SCRATCH, Placed, Window
from ...sink import Sink
from .decoder import ScanJob
from .layout import RUN_PIXELS, Totals

# Most of a larger scan lies outside any crop, yet all of it would take pinned memory and cross the bus.
MOST_SCAN_BYTES = 8 << 20
# What one batch's kernels may take beside its pixels. 256 crops of ImageNet photos take about a sixth of it.
MOST_WORKING_BYTES = 1 << 30


class Scans:
    """The scans of one batch."""

    def __init__(self) -> None:
        self.rows: list[tuple[int, ...]] = []
        self.totals = Totals()

    def seal(self, sink: Sink) -> ScanJob:
        return ScanJob(sink.put(np.array(self.rows, np.int64)) if self.rows else 0, self.totals)


def place_scan(file: bytes, window: Window, sink: Sink) -> Placed | None:
    """Have the GPU decode this window of a plain JPEG, as four bytes a pixel. None leaves it to the CPU."""
    from prefetch import _scan  # Only here, since the extension is optional.

    scan = _scan.read(file, *window)
    if scan is None or scan.size > MOST_SCAN_BYTES:
        return None
    scans = sink.prelude(Scans)
    images, lanes, blocks, runs = scans.totals
    top, left, bottom, right = window
    width = right - left
    pixels = (bottom - top) * width
    totals = Totals(images + 1, lanes + scan.lanes, blocks + scan.blocks, runs - (-pixels // RUN_PIXELS))
    if totals.working_bytes > MOST_WORKING_BYTES:
        return None
    header, memory = sink.allocate(scan.size)
    scan.write(memory)
    target = sink.allocate_scratch(4 * pixels)
    scans.rows.append((header, target, lanes, blocks, runs))
    scans.totals = totals
    return Placed(SCRATCH, target - 4 * (top * width + left), 4 * width, 4, 1)
