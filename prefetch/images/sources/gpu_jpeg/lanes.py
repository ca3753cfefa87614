"""Cuts the batch's scans into lanes, one for each thread of the Huffman kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...ops.kernels.common import Value, Values
from ...ops.kernels.lazy import jit
from .layout import (
    COLUMNS,
    FIRST_INTERVAL,
    FIRST_LANE,
    HEADER,
    INTERVAL_MCUS,
    INTERVALS,
    INTERVALS_AT,
    LANE_BITS,
)

if TYPE_CHECKING:
    import triton.language as tl

# What is known of the lanes: a row of int32 for each of these. BEGIN is the lane's first bit. LIMIT, HEAD and
# FIRST_MCU are its interval's last bit plus one, first lane and first MCU. START and END are states, as in huffman.py.
IMAGE, BEGIN, LIMIT, HEAD, FIRST_MCU, START, END, FIELDS = range(8)


@jit
def search(values: Value, stride: Value, count: Value, key: Value) -> Value:
    """The last of `count` rising values that is at most `key`. The first one must be."""
    low = key * 0
    size = low + count
    while tl.max(size) > 1:
        half = size >> 1
        low = tl.where(tl.load(values + (low + half) * stride) <= key, low + half, low)
        size -= half
    return low


@jit
def image_at(packed: Value, table: Value, image: Value) -> Values:
    """An image's row of the batch's table, and its header."""
    row = (packed + table).to(tl.pointer_type(tl.int64)) + image * COLUMNS
    return row, packed.to(tl.pointer_type(tl.int32)) + (tl.load(row + HEADER) >> 2)


@jit
def cut(packed: Value, table: Value, images: Value, lanes: Value, count: Value, LANES: tl.constexpr) -> None:
    # Spare threads repeat the last lane.
    lane = tl.minimum(tl.program_id(0) * LANES + tl.arange(0, LANES), count - 1)
    image = search((packed + table).to(tl.pointer_type(tl.int64)) + FIRST_LANE, COLUMNS, images, lane)
    row, header = image_at(packed, table, image)
    within = lane - tl.load(row + FIRST_LANE).to(tl.int32)
    intervals = header + tl.load(header + INTERVALS_AT)
    interval = search(intervals, 2, tl.load(header + INTERVALS), within)
    before = within - tl.load(intervals + 2 * interval)
    first_mcu = (tl.load(header + FIRST_INTERVAL) + interval) * tl.load(header + INTERVAL_MCUS)
    tl.store(lanes + IMAGE * count + lane, image)
    tl.store(lanes + BEGIN * count + lane, tl.load(intervals + 2 * interval + 1) + before * LANE_BITS)
    tl.store(lanes + LIMIT * count + lane, tl.load(intervals + 2 * interval + 3))
    tl.store(lanes + HEAD * count + lane, lane - before)
    tl.store(lanes + FIRST_MCU * count + lane, first_mcu)
    # No lane has run yet, and each guesses that an MCU begins at its first bit.
    tl.store(lanes + START * count + lane, -1)
    tl.store(lanes + END * count + lane, 0)
