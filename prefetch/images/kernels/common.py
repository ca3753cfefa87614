"""Reading table rows and scratch images."""

from typing import TypeAlias

import triton
import triton.language as tl

from .. import program

SOURCE = tl.constexpr(program.SOURCE)
TARGET = tl.constexpr(program.TARGET)
HEIGHT = tl.constexpr(program.HEIGHT)
WIDTH = tl.constexpr(program.WIDTH)
SOURCE_HEIGHT = tl.constexpr(program.SOURCE_HEIGHT)
SOURCE_WIDTH = tl.constexpr(program.SOURCE_WIDTH)
PARAMETERS = tl.constexpr(program.PARAMETERS)

Value: TypeAlias = tl.tensor
Values: TypeAlias = tl.core.tuple


@triton.jit
def table_row(packed: Value, table: Value, index: Value, columns: Value) -> Value:
    return (packed + table).to(tl.pointer_type(tl.float64)) + index * columns


@triton.jit
def integer(cell: Value) -> Value:
    return tl.load(cell).to(tl.int32)


@triton.jit
def offset(cell: Value) -> Value:
    return tl.load(cell).to(tl.int64)


@triton.jit
def images(scratch: Value, row: Value) -> Values:
    """A step's input and output, as one int32 a pixel."""
    words = scratch.to(tl.pointer_type(tl.int32))
    return words + offset(row + SOURCE) // 4, words + offset(row + TARGET) // 4


@triton.jit
def tile(packed: Value, table: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr) -> Values:
    """This program's table row, and the numbers of its output pixels."""
    row = table_row(packed, table, tl.program_id(0) // tiles, columns)
    return row, tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def unpack(word: Value) -> Values:
    return word & 255, word >> 8 & 255, word >> 16 & 255


@triton.jit
def pack(red: Value, green: Value, blue: Value) -> Value:
    return red | green << 8 | blue << 16


@triton.jit
def clip(value: Value, low: Value, high: Value) -> Value:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def blend(base: Value, level: Value, factor: Value) -> Value:
    return clip((level.to(tl.float32) - base) * factor + base, 0.0, 255.0).to(tl.int32)


@triton.jit
def grey(red: Value, green: Value, blue: Value, pillow: Value) -> Value:
    level = (red * 19595 + green * 38470 + blue * 7471 + 32768) >> 16
    if pillow == 0:
        level = (red.to(tl.float32) * 0.2989 + green.to(tl.float32) * 0.587 + blue.to(tl.float32) * 0.114).to(tl.int32)
    return level
