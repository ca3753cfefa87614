"""See ../ops/erase.py."""

import triton
import triton.language as tl

from ..ops import erase as op
from .common import Value, integer, offset, tile

IMAGE, TOP, LEFT, HEIGHT, WIDTH = map(tl.constexpr, (op.IMAGE, op.TOP, op.LEFT, op.HEIGHT, op.WIDTH))
VALUES, PER_PIXEL, COLUMNS = map(tl.constexpr, (op.VALUES, op.PER_PIXEL, op.COLUMNS))


@triton.jit(do_not_specialize=["table", "tiles", "height", "width"])
def kernel(
    packed: Value,
    table: Value,
    batch: Value,
    tiles: Value,
    height: Value,
    width: Value,
    CHANNELS: tl.constexpr,
    PLANAR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, pixel = tile(packed, table, tiles, COLUMNS, BLOCK)
    across = integer(row + WIDTH)
    area = integer(row + HEIGHT) * across
    place = (integer(row + TOP) + pixel // across) * width + integer(row + LEFT) + pixel % across
    image = batch + offset(row + IMAGE) * CHANNELS * height * width
    values = (packed + offset(row + VALUES)).to(tl.pointer_type(tl.float32))
    per_pixel = integer(row + PER_PIXEL) != 0
    for channel in tl.static_range(CHANNELS):
        value = tl.load(values + tl.where(per_pixel, channel * area + pixel, channel), pixel < area)
        at = channel * height * width + place if PLANAR else place * CHANNELS + channel
        tl.store(image + at, value.to(batch.dtype.element_ty), pixel < area)
