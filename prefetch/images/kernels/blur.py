"""See ../ops/blur.py."""

import triton
import triton.language as tl

from .common import HEIGHT, PARAMETERS, WIDTH, Value, images, integer, pack, tile, unpack


@triton.jit
def _mirror(position: Value, size: Value) -> Value:
    return size - 1 - tl.abs(size - 1 - tl.abs(position))


@triton.jit(do_not_specialize=["table", "tiles", "columns"])
def kernel(packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    height, width = integer(row + HEIGHT), integer(row + WIDTH)
    radius_y, radius_x = integer(row + PARAMETERS), integer(row + PARAMETERS + 1)
    exponent_y = tl.load(row + PARAMETERS + 2).to(tl.float32)
    exponent_x = tl.load(row + PARAMETERS + 3).to(tl.float32)
    y, x = pixel // width, pixel % width

    red = tl.zeros([BLOCK], tl.float32)
    green, blue = red, red
    total = 0.0
    j = -radius_y
    while j <= radius_y:
        line = _mirror(y + j, height) * width
        i = -radius_x
        while i <= radius_x:
            weight = tl.exp(exponent_y * (j * j).to(tl.float32) + exponent_x * (i * i).to(tl.float32))
            r, g, b = unpack(tl.load(source + (line + _mirror(x + i, width)), y < height, 0))
            red += weight * r.to(tl.float32)
            green += weight * g.to(tl.float32)
            blue += weight * b.to(tl.float32)
            total += weight
            i += 1
        j += 1
    word = pack((red / total + 0.5).to(tl.int32), (green / total + 0.5).to(tl.int32), (blue / total + 0.5).to(tl.int32))
    tl.store(target + pixel, word, y < height)
