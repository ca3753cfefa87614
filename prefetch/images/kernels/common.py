"""Reading table rows and scratch images.

Between steps an image is in scratch memory, at four bytes a pixel (red, green, blue, unused). A grey image has
three equal channels there.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

from .lazy import jit

if TYPE_CHECKING:
    import triton.language as tl

# A row of a PixelOp's table: these, then the step's own parameters.
SOURCE, TARGET, HEIGHT, WIDTH, SOURCE_HEIGHT, SOURCE_WIDTH, DATA, DATA_BYTES, PARAMETERS = range(9)

# Whose formulas a colour step follows: torchvision's for uint8 tensors, Pillow's, or torchvision's for floats.
UINT8, PILLOW, FLOAT = range(3)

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
    """A step's input and output, as one int32 a pixel."""
    words = scratch.to(tl.pointer_type(tl.int32))
    return words + offset(row + SOURCE) // 4, words + offset(row + TARGET) // 4


@jit
def tile(packed: Value, table: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr) -> Values:
    """This program's table row, and the numbers of its output pixels."""
    row = table_row(packed, table, tl.program_id(0) // tiles, columns)
    return row, tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)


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
def rounding(arithmetic: Value) -> Value:
    """What to add before a value is cut off to a level."""
    return tl.where(arithmetic == FLOAT, 0.5, 0.0)


@jit
def blend(base: Value, level: Value, factor: Value, arithmetic: Value) -> Value:
    return clip((level.to(tl.float32) - base) * factor + base + rounding(arithmetic), 0.0, 255.0).to(tl.int32)


@jit
def grey(red: Value, green: Value, blue: Value, arithmetic: Value) -> Value:
    level = (red * 19595 + green * 38470 + blue * 7471 + 32768) >> 16
    if arithmetic == UINT8:
        level = (red.to(tl.float32) * 0.2989 + green.to(tl.float32) * 0.587 + blue.to(tl.float32) * 0.114).to(tl.int32)
    return level


@jit
def output_values(packed: Value, cell: Value, WIDE: tl.constexpr) -> Value:
    return (packed + offset(cell)).to(tl.pointer_type(tl.float64 if WIDE else tl.float32))


@jit
def store_output(at: Value, value: Value, live: Value) -> None:
    tl.store(at, value.to(at.dtype.element_ty), live)
