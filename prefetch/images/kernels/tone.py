"""See ../ops/tone.py. One program takes a whole image, once to measure it and once to change it."""

import triton
import triton.language as tl

from ..ops import tone as op
from .common import HEIGHT, PARAMETERS, WIDTH, Value, blend, clip, grey, images, integer, pack, table_row, unpack

CONTRAST, AUTOCONTRAST = map(tl.constexpr, (op.CONTRAST, op.AUTOCONTRAST))


@triton.jit
def _mean(source: Value, area: Value, pillow: Value, BLOCK: tl.constexpr) -> Value:
    sums = tl.zeros([BLOCK], tl.int32)
    start = 0
    while start < area:
        pixel = start + tl.arange(0, BLOCK)
        red, green, blue = unpack(tl.load(source + pixel, pixel < area, 0))
        sums += grey(red, green, blue, pillow)
        start += BLOCK
    return tl.sum(sums.to(tl.int64)).to(tl.float64) / area.to(tl.float64)


@triton.jit
def _stretched(source: Value, area: Value, shift: Value, BLOCK: tl.constexpr) -> Value:
    lows, highs = tl.full([BLOCK], 255, tl.int32), tl.zeros([BLOCK], tl.int32)
    start = 0
    while start < area:
        level = tl.load(source + tl.minimum(start + tl.arange(0, BLOCK), area - 1)) >> shift & 255
        lows, highs = tl.minimum(lows, level), tl.maximum(highs, level)
        start += BLOCK
    low, high, levels = tl.min(lows), tl.max(highs), tl.arange(0, 256)
    scale = 255.0 / tl.maximum(high - low, 1).to(tl.float64)
    stretched = (levels.to(tl.float64) * scale - low.to(tl.float64) * scale).to(tl.int32)
    return tl.where(high > low, clip(stretched, 0, 255), levels)


@triton.jit
def _equalized(source: Value, area: Value, shift: Value, BLOCK: tl.constexpr) -> Value:
    counts, levels = tl.zeros([256], tl.int32), tl.arange(0, 256)
    start = 0
    while start < area:
        pixel = start + tl.arange(0, BLOCK)
        counts += tl.histogram(tl.load(source + pixel, pixel < area, 0) >> shift & 255, 256).to(tl.int32)
        start += BLOCK
    counts -= tl.where(levels == 0, start - area, 0)  # The last block's overhang read as zeros.
    high = tl.max(tl.where(counts > 0, levels, 0))
    step = tl.sum(tl.where(levels < high, counts, 0)) // 255
    equalized = (tl.cumsum(counts, 0) - counts + step // 2) // tl.maximum(step, 1)
    return tl.where(step > 0, tl.minimum(equalized, 255), levels).to(tl.int32)


@triton.jit(do_not_specialize=["table", "columns"])
def kernel(packed: Value, table: Value, scratch: Value, columns: Value, BLOCK: tl.constexpr) -> None:
    row = table_row(packed, table, tl.program_id(0), columns)
    source, target = images(scratch, row)
    area = integer(row + HEIGHT) * integer(row + WIDTH)
    kind, pillow = integer(row + PARAMETERS), integer(row + PARAMETERS + 1)

    # What each level becomes, for the three channels in one word.
    if kind == CONTRAST:
        mean = _mean(source, area, pillow | integer(row + PARAMETERS + 2), BLOCK)
        mean = tl.where(pillow != 0, tl.floor(mean + 0.5), mean)
        level = blend(mean.to(tl.float32), tl.arange(0, 256), tl.load(row + PARAMETERS + 3).to(tl.float32))
        mapping = pack(level, level, level)
    else:
        mapping = tl.zeros([256], tl.int32)
        shift = 0
        while shift < 24:
            if kind == AUTOCONTRAST:
                mapping |= _stretched(source, area, shift, BLOCK) << shift
            else:
                mapping |= _equalized(source, area, shift, BLOCK) << shift
            shift += 8

    start = 0
    while start < area:
        pixel = start + tl.arange(0, BLOCK)
        red, green, blue = unpack(tl.load(source + pixel, pixel < area, 0))
        word = tl.gather(mapping, red, 0) & 0xFF | tl.gather(mapping, green, 0) & 0xFF00
        tl.store(target + pixel, word | tl.gather(mapping, blue, 0) & 0xFF0000, pixel < area)
        start += BLOCK
