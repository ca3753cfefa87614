"""See ../ops/resample.py. `weigh` works out the filter, and `kernel` does everything to the pixels.

For each image and axis the weights are `taps + 1` lines of `side` int32 values. The first line
holds each output position's first input position, or -1 where the output is fill.
"""

import triton
import triton.language as tl

from .. import pixels as source
from .. import view
from ..ops import resample as op
from .common import Value, clip, integer, offset, pack, table_row, tile

WIDTH, ROWS_AT, AXIS_COLUMNS = map(tl.constexpr, (op.WIDTH, op.ROWS_AT, op.AXIS_COLUMNS))
SPACE, ORIGIN, CHANNEL, TARGET = map(tl.constexpr, (op.SPACE, op.ORIGIN, op.CHANNEL, op.TARGET))
LEVELS, METHOD, PADDING, FILL = map(tl.constexpr, (op.LEVELS, op.METHOD, op.PADDING, op.FILL))
DOWN_FIRST = tl.constexpr(op.DOWN_FIRST)
STRIDE, TAPS, LENGTH, RESIZED = map(tl.constexpr, (op.STRIDE, op.TAPS, op.LENGTH, op.RESIZED))
LOW, HIGH, FIRST, STEP, SIZE = map(tl.constexpr, (op.LOW, op.HIGH, op.FIRST, op.STEP, op.SIZE))
BILINEAR, BICUBIC = map(tl.constexpr, (view.BILINEAR, view.BICUBIC))
NEAREST_PILLOW, NEAREST_EXACT = map(tl.constexpr, (view.NEAREST_PILLOW, view.NEAREST_EXACT))
CONSTANT, REFLECT, SYMMETRIC = map(tl.constexpr, (view.CONSTANT, view.REFLECT, view.SYMMETRIC))
SCRATCH, CACHE = map(tl.constexpr, (source.SCRATCH, source.CACHE))
BITS, ONE, HALF = map(tl.constexpr, (op.WEIGHT_BITS, 1 << op.WEIGHT_BITS, 1 << op.WEIGHT_BITS - 1))


@triton.jit
def _filter(position: Value, end: Value, centre: Value, squeeze: Value, method: Value) -> Value:
    x = tl.abs((position.to(tl.float64) - centre + 0.5) * squeeze)
    outer = tl.where(x < 2.0, (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5, 0.0)
    cubic = tl.where(x < 1.0, (1.5 * x - 2.5) * x * x + 1.0, outer)
    return tl.where(position < end, tl.where(method == BILINEAR, tl.maximum(1.0 - x, 0.0), cubic), 0.0)


@triton.jit(do_not_specialize=["table", "side", "taps"])
def weigh(packed: Value, table: Value, weights: Value, side: Value, taps: Value, BLOCK: tl.constexpr) -> None:
    row = table_row(packed, table, tl.program_id(0), WIDTH)
    axis = row + ROWS_AT + tl.program_id(1) * AXIS_COLUMNS
    x = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    live = x < integer(axis + SIZE)
    line = weights + (tl.program_id(0) * 2 + tl.program_id(1)).to(tl.int64) * (taps + 1) * side + x
    method, padding = integer(row + METHOD), integer(row + PADDING)
    length, resized, low = integer(axis + LENGTH), integer(axis + RESIZED), integer(axis + LOW)

    count = integer(axis + HIGH) - low
    u = integer(axis + FIRST) + integer(axis + STEP) * x - low
    filled = ((u < 0) | (u >= count)) & (padding == CONSTANT)
    if padding >= REFLECT:
        repeated = (padding == SYMMETRIC).to(tl.int32)
        u = tl.where(u < 0, -u - repeated, tl.where(u >= count, 2 * count - 2 + repeated - u, u))
    u = clip(u, 0, count - 1) + low

    scale = length.to(tl.float64) / resized.to(tl.float64)
    if (length != resized) & (method <= BICUBIC):
        stretch = tl.maximum(scale, 1.0)
        squeeze = 1.0 / stretch
        centre = (u.to(tl.float64) + 0.5) * scale
        support = method.to(tl.float64) * stretch
        u = tl.maximum((centre - support + 0.5).to(tl.int32), 0)
        end = tl.minimum((centre + support + 0.5).to(tl.int32), length)
        used = integer(axis + TAPS)
        total = tl.zeros([BLOCK], tl.float64)
        tap = 0
        while tap < used:
            total += _filter(u + tap, end, centre, squeeze, method)
            tap += 1
        tap = 0
        while tap < used:
            weight = _filter(u + tap, end, centre, squeeze, method) / total * ONE
            tl.store(line + (tap + 1) * side, (weight + tl.where(weight < 0, -0.5, 0.5)).to(tl.int32), live)
            tap += 1
    else:
        if method == NEAREST_PILLOW:
            position = tl.zeros([BLOCK], tl.float64) + scale * 0.5
            added = 0
            while added < resized:
                position = tl.where(added < u, position + scale, position)
                added += 1
            u = position.to(tl.int32)
        elif method > NEAREST_PILLOW:
            u = ((u.to(tl.float32) + tl.where(method == NEAREST_EXACT, 0.5, 0.0)) * scale.to(tl.float32)).to(tl.int32)
        u = tl.minimum(u, length - 1)
        tl.store(line + side, tl.full([BLOCK], ONE, tl.int32), live)
    tl.store(line, tl.where(filled, -1, u), live)


@triton.jit
def _level(total: Value) -> Value:
    return clip(total >> BITS, 0, 255)


@triton.jit(do_not_specialize=["table", "tiles", "side", "taps"])
def kernel(
    packed: Value,
    table: Value,
    scratch: Value,
    cache: Value,
    weights: Value,
    target: Value,
    tiles: Value,
    side: Value,
    taps: Value,
    CHANNELS: tl.constexpr,  # Of the batch, or 0 to write a scratch image.
    PLANAR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, pixel = tile(packed, table, tiles, WIDTH, BLOCK)
    down, across = row + ROWS_AT, row + ROWS_AT + AXIS_COLUMNS
    width = integer(across + SIZE)
    area = integer(down + SIZE) * width
    live = pixel < area
    lines = weights + (tl.program_id(0) // tiles).to(tl.int64) * 2 * (taps + 1) * side
    line_y, line_x = pixel // width, (taps + 1) * side + pixel % width
    top, left = tl.load(lines + line_y, live, -1), tl.load(lines + line_x, live, -1)
    inside = (top >= 0) & (left >= 0)

    space = integer(row + SPACE)
    image = packed
    if space == SCRATCH:
        image = scratch
    elif space == CACHE:
        image = cache
    image += offset(row + ORIGIN)
    stride_y, stride_x, channel = integer(down + STRIDE), integer(across + STRIDE), integer(row + CHANNEL)
    taps_y, taps_x = integer(down + TAPS), integer(across + TAPS)
    corner = top * stride_y + left * stride_x
    # From here on, x is the axis of the first pass.
    if integer(row + DOWN_FIRST) != 0:
        line_y, line_x, stride_y, stride_x, taps_y, taps_x = line_x, line_y, stride_x, stride_y, taps_x, taps_y

    half = tl.full([BLOCK], HALF, tl.int32)
    red, green, blue = half, half, half
    j = 0
    while j < taps_y:
        weight_y = tl.load(lines + (line_y + (j + 1) * side), inside, 0)
        r, g, b = half, half, half
        i = 0
        while i < taps_x:
            # A tap with no weight may lie outside the window that was sent.
            weight_x = tl.load(lines + (line_x + (i + 1) * side), weight_y != 0, 0)
            at = image + (corner + (j * stride_y + i * stride_x))
            r += weight_x * tl.load(at, weight_x != 0, 0).to(tl.int32)
            if CHANNELS != 1:
                g += weight_x * tl.load(at + channel, weight_x != 0, 0).to(tl.int32)
                b += weight_x * tl.load(at + 2 * channel, weight_x != 0, 0).to(tl.int32)
            i += 1
        red += weight_y * _level(r)
        green += weight_y * _level(g)
        blue += weight_y * _level(b)
        j += 1
    red = tl.where(inside, _level(red), integer(row + FILL))
    green = tl.where(inside, _level(green), integer(row + FILL + 1))
    blue = tl.where(inside, _level(blue), integer(row + FILL + 2))

    if CHANNELS == 0:
        words = target.to(tl.pointer_type(tl.int32)) + offset(row + TARGET) // 4
        tl.store(words + pixel, pack(red, green, blue), live)
    else:
        levels = (packed + offset(row + LEVELS)).to(tl.pointer_type(tl.float32))
        out = target + offset(row + TARGET) * area * CHANNELS + (pixel if PLANAR else pixel * CHANNELS)
        plane = area if PLANAR else 1
        tl.store(out, tl.load(levels + red).to(target.dtype.element_ty), live)
        if CHANNELS == 3:
            tl.store(out + plane, tl.load(levels + 256 + green).to(target.dtype.element_ty), live)
            tl.store(out + 2 * plane, tl.load(levels + 512 + blue).to(target.dtype.element_ty), live)
