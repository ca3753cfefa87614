"""Carries out a view, with Pillow's arithmetic.

    across[y, x] = clip8(sum over i of input[y, first(x) + i] * weight(x, i))
    output[y, x] = clip8(sum over j of across[first(y) + j, x] * weight(y, j))

Some sizes take the two passes in the other order. Every image starts with this op, which reads any layout, and
ends with it, which looks up the levels and writes the output. geometry.py has its lowerings, weights.py its filters.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..backends.protocol import Launch, Memory, Target
from ..kernels.common import Value, clip, integer, offset, output_values, pack, store_output, tile
from ..kernels.lazy import jit
from ..pixels import CACHE, SCRATCH, Placed
from ..view import CONSTANT, SUPPORT, VALUE, Axis, View
from .op import BLOCK_PIXELS, Op, scratch_image, tiles_of
from .weights import (
    AXIS_COLUMNS,
    BITS,
    BOX_START,
    CHANNEL,
    COLUMNS,
    COLUMNS_AT,
    DOWN_FIRST,
    FILL,
    LENGTH,
    LEVELS,
    METHOD,
    ONE,
    ORIGIN,
    PADDING,
    ROWS_AT,
    SIZE,
    SPACE,
    STRIDE,
    TAPS,
    TARGET,
    taps_of,
    weigh,
)

if TYPE_CHECKING:
    import triton.language as tl

_WEIGHTS_BLOCK = 256


def row(view: View, placed: Placed, target: int, levels: int) -> tuple[float, ...]:
    """`target` is an offset into scratch memory, or into the output if `levels` is the offset of a table."""
    rows, columns, method = view.rows, view.columns, view.method
    down, across = (placed.pixel, placed.row) if view.transposed else (placed.row, placed.pixel)
    origin = placed.origin + rows.start * down + columns.start * across
    return (
        *(placed.space, origin, placed.channel, target, levels),
        *(method, SUPPORT.get(method, 0), view.down_first, view.padding, *view.fill),
        *(rows.sign * down, rows.taps(method), *rows[2:]),
        *(columns.sign * across, columns.taps(method), *columns[2:]),
    )


def _mix_rows(image: torch.Tensor, positions: np.ndarray, weights: np.ndarray) -> torch.Tensor:
    index = torch.from_numpy(np.ascontiguousarray(positions.T)).to(image.device)
    if len(index) == 1:
        return image.index_select(0, index[0])
    factors = torch.from_numpy(weights.T.astype(np.int32)).to(image.device)[..., None, None]
    image = image.to(torch.int32, memory_format=torch.contiguous_format)
    total = image.index_select(0, index[0]).mul_(factors[0]).add_(1 << BITS - 1)
    for tap in range(1, len(index)):
        total.addcmul_(image.index_select(0, index[tap]), factors[tap])
    return total.bitwise_right_shift_(BITS).clamp_(0, 255)


def reference(memory: torch.Tensor, values: Sequence[float]) -> tuple[torch.Tensor, torch.Tensor | None]:
    """One table row's levels, as height x width x 3, from the bytes of its space; and where they are fill."""
    method, padding = int(values[METHOD]), int(values[PADDING])
    start, shape, strides, taps = int(values[ORIGIN]), [], [], []
    for at in (ROWS_AT, COLUMNS_AT):
        stride = int(values[at + STRIDE])
        axis = Axis._make(
            (0, 1, *map(int, values[at + LENGTH : at + BOX_START]), *values[at + BOX_START : at + AXIS_COLUMNS])
        )
        positions, weights, filled = taps_of(axis, method, padding)
        positions = positions * (1 if stride > 0 else -1)
        lowest = int(positions.min())
        start += lowest * abs(stride)
        shape.append(int(positions.max()) - lowest + 1)
        strides.append(abs(stride))
        taps.append((positions - lowest, weights, filled))
    image = memory.as_strided((*shape, 3), (*strides, int(values[CHANNEL])), memory.storage_offset() + start)
    if values[DOWN_FIRST]:
        image = _mix_rows(_mix_rows(image, *taps[0][:2]).transpose(0, 1), *taps[1][:2]).transpose(0, 1)
    else:
        image = _mix_rows(_mix_rows(image.transpose(0, 1), *taps[1][:2]).transpose(0, 1), *taps[0][:2])
    if padding not in (CONSTANT, VALUE):
        return image.to(torch.uint8), None
    return image.to(torch.uint8), torch.from_numpy(taps[0][2][:, None] | taps[1][2]).to(image.device)


@jit
def _finish(out: Value, levels: Value, level: Value, fill: Value, is_value: Value, inside: Value, live: Value) -> None:
    value = tl.load(levels + tl.where(inside, level, tl.where(is_value, 0, fill.to(tl.int32))))
    store_output(out, tl.where(is_value & ~inside, fill.to(value.dtype), value), live)


@jit
def _level(total: Value) -> Value:
    return clip(total >> BITS, 0, 255)


@jit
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
    CHANNELS: tl.constexpr,  # Of the output, or 0 to write a scratch image.
    PLANAR: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, pixel = tile(packed, table, tiles, COLUMNS, BLOCK)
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

    half = tl.full([BLOCK], ONE // 2, tl.int32)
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
    red, green, blue = _level(red), _level(green), _level(blue)

    fill = row + FILL
    if CHANNELS == 0:
        words = target.to(tl.pointer_type(tl.int32)) + offset(row + TARGET) // 4
        colour = pack(integer(fill), integer(fill + 1), integer(fill + 2))
        tl.store(words + pixel, tl.where(inside, pack(red, green, blue), colour), live)
    else:
        levels, is_value = output_values(packed, row + LEVELS, WIDE), integer(row + PADDING) == VALUE
        out = target + offset(row + TARGET) + (pixel if PLANAR else pixel * CHANNELS)
        plane = area if PLANAR else 1
        _finish(out, levels, red, tl.load(fill), is_value, inside, live)
        if CHANNELS == 3:
            _finish(out + plane, levels + 256, green, tl.load(fill + 1), is_value, inside, live)
            _finish(out + 2 * plane, levels + 512, blue, tl.load(fill + 2), is_value, inside, live)


class _Resample(Op):
    def extent(self, table: np.ndarray) -> tuple[int, ...]:
        """The most pixels, the longest output side, and the most taps."""
        axes = table[:, ROWS_AT:].reshape(len(table), 2, -1)
        return int(axes[..., SIZE].prod(axis=1).max()), int(axes[..., SIZE].max()), int(axes[..., TAPS].max())

    def results(self, launch: Launch, memory: Memory) -> list[torch.Tensor]:
        rows = launch.read(memory)[:, [TARGET, ROWS_AT + SIZE, COLUMNS_AT + SIZE]].astype(np.int64).tolist()
        return [scratch_image(memory, *row) for row in rows]

    def run_reference(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        for values in launch.read(memory).tolist():
            image, outside = reference(memory[:3][int(values[SPACE])], values)
            (height, width, _), fill = image.shape, values[FILL : FILL + 3]
            if outside is not None and values[PADDING] == CONSTANT:
                image = torch.where(outside[..., None], torch.tensor(fill, device=image.device).byte(), image)
            if target is None:
                scratch_image(memory, int(values[TARGET]), height, width).copy_(image)
                continue
            channels, at = target.channels, int(values[LEVELS])
            levels = memory.packed[at : at + 256 * channels * target.carrier.itemsize].view(target.carrier)
            index = image.permute(2, 0, 1)[:channels].flatten(1).long()
            image = levels.view(channels, 256).gather(1, index).view(channels, height, width)
            if outside is not None and values[PADDING] == VALUE:
                image = torch.where(outside, image.new_tensor(fill[:channels]).view(-1, 1, 1), image)
            target.image(int(values[TARGET]), height, width).copy_(image)

    def run_kernel(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        (packed, scratch, cache, _), (_, side, taps) = memory, launch.extent
        table, rows, tiles = launch.table, launch.rows, tiles_of(launch)
        weights = torch.empty(rows * 2 * (taps + 1) * side, dtype=torch.int32, device=packed.device)
        weigh.launch((rows, 2, -(-side // _WEIGHTS_BLOCK)), packed, table, weights, side, taps, _WEIGHTS_BLOCK)
        flat, channels, planar, carrier = target or (scratch, 0, False, None)
        style = (channels, planar, carrier == torch.float64, BLOCK_PIXELS)
        kernel.launch((rows * tiles,), packed, table, scratch, cache, weights, flat, tiles, side, taps, *style)


OP = _Resample("resample")
