"""Reading table rows and scratch images.

Between steps an image is in scratch memory, at four bytes a pixel (red, green, blue, unused). Once a step has worked
on a float tensor, a pixel is three float32 levels instead, and kernels get FLOATS. A grey image has three equal
channels there.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

from .lazy import jit

if TYPE_CHECKING:
    import triton.language as tl

# A row of a PixelOp's table: these, then the step's own parameters.
SOURCE, TARGET, HEIGHT, WIDTH, SOURCE_HEIGHT, SOURCE_WIDTH, DATA, DATA_BYTES, PARAMETERS = range(9)

# Whose formulas a colour step follows: those of torchvision's two versions for tensors, or Pillow's.
VERSION_1, PILLOW, VERSION_2 = range(3)

# A scalar or a block in a kernel, and a tuple of them.
Value: TypeAlias = Any
Values: TypeAlias = Any


@jit
def table_row(packed: Value, table: Value, index: Value, columns: Value) -> Value:
    return (packed + table).to(tl.pointer_type(tl.float64)) + index * columns


@jit
def integer(cell: Value) -> Value:
    return tl.load(cell).to(tl.int32)


@jit
def offset(cell: Value) -> Value:
    return tl.load(cell).to(tl.int64)


@jit
def images(scratch: Value, row: Value) -> Values:
    """A step's input and output, as int32 words."""
    words = scratch.to(tl.pointer_type(tl.int32))
    return words + offset(row + SOURCE) // 4, words + offset(row + TARGET) // 4


@jit
def place_in_grid(packed: Value, tiles: Value) -> Values:
    """The number of this program's table row, and which of that row's programs it is."""
    entry = (packed + tiles).to(tl.pointer_type(tl.int32)) + 2 * tl.program_id(0)
    return tl.load(entry), tl.program_id(0) - tl.load(entry + 1)


@jit
def tile(packed: Value, table: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr) -> Values:
    """This program's table row, and the numbers of its output pixels."""
    index, part = place_in_grid(packed, tiles)
    return table_row(packed, table, index, columns), part * BLOCK + tl.arange(0, BLOCK)


@jit
def unpack(word: Value) -> Values:
    return word & 255, word >> 8 & 255, word >> 16 & 255


@jit
def pack(red: Value, green: Value, blue: Value) -> Value:
    return red | green << 8 | blue << 16


@jit
def clip(value: Value, low: Value, high: Value) -> Value:
    return tl.minimum(tl.maximum(value, low), high)


@jit
def mirrored(position: Value, size: Value) -> Value:
    """A position up to one image's length outside it, reflected at the middle of the edge pixel."""
    return size - 1 - tl.abs(size - 1 - tl.abs(position))


@jit
def nearest_even(value: Value) -> Value:
    """The nearest whole number, as torch's round and OpenCV's cvRound give it."""
    below = tl.floor(value)
    whole, rest = below.to(tl.int32), value - below
    return whole + ((rest > 0.5) | ((rest == 0.5) & (whole & 1 == 1))).to(tl.int32)


@jit
def load_pixel(image: Value, pixel: Value, live: Value, FLOATS: tl.constexpr) -> Values:
    if FLOATS:
        at = image.to(tl.pointer_type(tl.float32)) + 3 * pixel
        red, green, blue = tl.load(at, live, 0.0), tl.load(at + 1, live, 0.0), tl.load(at + 2, live, 0.0)
    else:
        red, green, blue = unpack(tl.load(image + pixel, live, 0))
    return red, green, blue


@jit
def store_pixel(
    image: Value, pixel: Value, red: Value, green: Value, blue: Value, live: Value, FLOATS: tl.constexpr
) -> None:
    if FLOATS:
        at = image.to(tl.pointer_type(tl.float32)) + 3 * pixel
        tl.store(at, red, live)
        tl.store(at + 1, green, live)
        tl.store(at + 2, blue, live)
    else:
        tl.store(image + pixel, pack(red, green, blue), live)


@jit
def cut_off(level: Value, FLOATS: tl.constexpr) -> Value:
    """A float32 as a level that can be stored."""
    level = clip(level, 0.0, 255.0)
    if not FLOATS:
        level = level.to(tl.int32)
    return level


@jit
def interpolated(values: Value, level: Value) -> Value:
    """What a table of 256 values gives a level that has a fraction."""
    whole = clip(level.to(tl.int32), 0, 255)
    low, fraction = tl.load(values + whole), level - whole.to(tl.float32)
    return tl.where(fraction == 0, low, low + fraction * (tl.load(values + tl.minimum(whole + 1, 255)) - low))


@jit
def blend(base: Value, level: Value, factor: Value, arithmetic: Value, FLOATS: tl.constexpr) -> Value:
    """`factor` is a float64. The three round differently, which shows where the result is cut off."""
    base, level, share, rest = (
        base.to(tl.float32),
        level.to(tl.float32),
        factor.to(tl.float32),
        (1 - factor).to(tl.float32),
    )
    if arithmetic == PILLOW:
        result = (level - base) * share + base
    elif arithmetic == VERSION_1:
        result = level * share + base * rest
    else:
        result = tl.fma(base, rest, level * share)
    return cut_off(result, FLOATS)


@jit
def grey(red: Value, green: Value, blue: Value, arithmetic: Value, FLOATS: tl.constexpr) -> Value:
    r, g, b = red.to(tl.float32), green.to(tl.float32), blue.to(tl.float32)
    if arithmetic == VERSION_1:
        level = cut_off(r * 0.2989 + g * 0.587 + b * 0.114, FLOATS)
    elif True if FLOATS else arithmetic == VERSION_2:
        level = cut_off(tl.fma(b, 0.114, tl.fma(g, 0.587, r * 0.2989)), FLOATS)
    else:
        level = (red * 19595 + green * 38470 + blue * 7471 + 32768) >> 16
    return level


@jit
def output_values(packed: Value, cell: Value, WIDE: tl.constexpr) -> Value:
    return (packed + offset(cell)).to(tl.pointer_type(tl.float64 if WIDE else tl.float32))


@jit
def store_output(at: Value, value: Value, live: Value) -> None:
    tl.store(at, value.to(at.dtype.element_ty), live)
