"""See ../ops/sharpen.py."""

import triton
import triton.language as tl

from .common import HEIGHT, PARAMETERS, WIDTH, Value, blend, images, integer, pack, tile, unpack


@triton.jit
def _sharpened(level: Value, total: Value, inner: Value, factor: Value) -> Value:
    return blend(tl.where(inner, (2 * total + 13) // 26, level).to(tl.float32), level, factor)


@triton.jit(do_not_specialize=["table", "tiles", "columns"])
def kernel(packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    height, width = integer(row + HEIGHT), integer(row + WIDTH)
    y, x = pixel // width, pixel % width
    inner = (y > 0) & (y < height - 1) & (x > 0) & (x < width - 1)
    red, green, blue = unpack(tl.load(source + pixel, y < height, 0))
    reds, greens, blues = 4 * red, 4 * green, 4 * blue
    for tap in tl.static_range(9):
        r, g, b = unpack(tl.load(source + (pixel + (tap // 3 - 1) * width + (tap % 3 - 1)), inner, 0))
        reds, greens, blues = reds + r, greens + g, blues + b
    factor = tl.load(row + PARAMETERS).to(tl.float32)
    red = _sharpened(red, reds, inner, factor)
    green = _sharpened(green, greens, inner, factor)
    blue = _sharpened(blue, blues, inner, factor)
    tl.store(target + pixel, pack(red, green, blue), y < height)
