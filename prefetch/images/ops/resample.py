"""Carries out a view, with Pillow's arithmetic.

    across[y, x] = clip8(sum over i of input[y, first(x) + i] * weight(x, i))
    output[y, x] = clip8(sum over j of across[first(y) + j, x] * weight(y, j))

Some sizes take the two passes in the other order, and in floats neither is rounded. Every image starts with this op,
which reads any layout, and ends with it, which looks up the levels and writes the output. geometry.py has its
lowerings, weights.py its filters.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..model.launch import CACHE, FLOAT_SCRATCH, PACKED, SCRATCH, Launch, Memory, Placed, Target, interleaved
from ..model.view import BILINEAR_IN_FLOATS, CONSTANT, SUPPORT, VALUE, Axis, View, Window
from .kernels.common import (
    Value,
    clip,
    integer,
    interpolated,
    nearest_even,
    offset,
    output_values,
    place_in_grid,
    store_output,
    store_pixel,
    tile,
)
from .kernels.lazy import jit
from .lookup import looked_up
from .op import BLOCK_PIXELS, Op, scratch_image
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
        *_axis_columns(rows, down, method),
        *_axis_columns(columns, across, method),
    )


def _axis_columns(axis: Axis, stride: int, method: int) -> tuple[float, ...]:
    return (
        *(axis.sign * stride, axis.taps(method), axis.length, axis.resized, axis.low, axis.high),
        *(axis.origin, axis.step, axis.size, axis.box_start, axis.box_length),
    )


def mixes_floats(view: View, in_floats: bool) -> bool:
    """Whether the view needs a launch that works in floats, given whether its image is in floats by then."""
    return in_floats or view.method == BILINEAR_IN_FLOATS


def _mix_rows(image: torch.Tensor, positions: np.ndarray, weights: np.ndarray) -> torch.Tensor:
    index = torch.from_numpy(np.ascontiguousarray(positions.T)).to(image.device)
    if len(index) == 1:
        return image.index_select(0, index[0])
    in_floats = weights.dtype.kind == "f"
    dtype = torch.float32 if in_floats else torch.int32
    factors = torch.from_numpy(weights.T.copy()).to(image.device, dtype)[..., None, None]
    image = image.to(dtype, memory_format=torch.contiguous_format)
    total = image.index_select(0, index[0]).mul_(factors[0])
    for tap in range(1, len(index)):
        total.addcmul_(image.index_select(0, index[tap]), factors[tap])
    return total if in_floats else total.add_(1 << BITS - 1).bitwise_right_shift_(BITS).clamp_(0, 255)


def reference(
    memory: torch.Tensor, values: Sequence[float], in_floats: bool = False
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """One table row's levels, as height x width x 3, from the bytes of its space; and where they are fill."""
    method, padding = int(values[METHOD]), int(values[PADDING])
    start, shape, strides, taps = int(values[ORIGIN]), [], [], []
    for at in (ROWS_AT, COLUMNS_AT):
        stride = int(values[at + STRIDE])
        axis = Axis._make(
            (0, 1, *map(int, values[at + LENGTH : at + BOX_START]), *values[at + BOX_START : at + AXIS_COLUMNS])
        )
        positions, weights, filled = taps_of(axis, method, padding, in_floats)
        positions = positions * (1 if stride > 0 else -1)
        lowest = int(positions.min())
        start += lowest * abs(stride)
        shape.append(int(positions.max()) - lowest + 1)
        strides.append(abs(stride))
        taps.append((positions - lowest, weights, filled))
    strides.append(int(values[CHANNEL]))
    if values[SPACE] == FLOAT_SCRATCH:
        image = memory.as_strided((*shape, 3, 4), (*strides, 1), memory.storage_offset() + start)
        image = image.view(torch.float32)[..., 0]
    else:
        image = memory.as_strided((*shape, 3), strides, memory.storage_offset() + start)
    if values[DOWN_FIRST]:
        image = _mix_rows(_mix_rows(image, *taps[0][:2]).transpose(0, 1), *taps[1][:2]).transpose(0, 1)
    else:
        image = _mix_rows(_mix_rows(image.transpose(0, 1), *taps[1][:2]).transpose(0, 1), *taps[0][:2])
    if method == BILINEAR_IN_FLOATS:
        image, in_floats = image.float().round(), False
    image = image.to(torch.float32 if in_floats else torch.uint8)
    if padding not in (CONSTANT, VALUE):
        return image, None
    return image, torch.from_numpy(taps[0][2][:, None] | taps[1][2]).to(image.device)


def of_pixels(pixels: torch.Tensor, window: Window, view: View) -> torch.Tensor:
    """What a view with no padding makes of a window of its input. Both are height x width x channels."""
    channels = pixels.shape[2]
    return reference(pixels.flatten(), row(view, interleaved(PACKED, 0, window, channels), 0, -1))[0][..., :channels]


@jit
def _finish(
    out: Value,
    levels: Value,
    level: Value,
    fill: Value,
    is_value: Value,
    inside: Value,
    live: Value,
    FLOATS: tl.constexpr,
) -> None:
    level = tl.where(inside, level, tl.where(is_value, 0, fill.to(tl.int32)))
    value = interpolated(levels, level) if FLOATS else tl.load(levels + level)
    store_output(out, tl.where(is_value & ~inside, fill.to(value.dtype), value), live)


@jit
def _level(total: Value, FLOATS: tl.constexpr) -> Value:
    if not FLOATS:
        total = clip(total >> BITS, 0, 255)
    return total


@jit
def _weight(at: Value, wanted: Value, FLOATS: tl.constexpr) -> Value:
    weight = tl.load(at, wanted, 0)
    if FLOATS:
        weight = weight.to(tl.float32, bitcast=True)
    return weight


@jit
def _input(at: Value, wanted: Value, space: Value, FLOATS: tl.constexpr) -> Value:
    if not FLOATS:
        level = tl.load(at, wanted, 0).to(tl.int32)
    elif space == FLOAT_SCRATCH:
        level = tl.load(at.to(tl.pointer_type(tl.float32)), wanted, 0.0)
    else:
        level = tl.load(at, wanted, 0).to(tl.float32)
    return level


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
    FLOATS: tl.constexpr,
) -> None:
    row, pixel = tile(packed, table, tiles, COLUMNS, BLOCK)
    down, across = row + ROWS_AT, row + ROWS_AT + AXIS_COLUMNS
    width = integer(across + SIZE)
    area = integer(down + SIZE) * width
    live = pixel < area
    index, _ = place_in_grid(packed, tiles)
    lines = weights + index.to(tl.int64) * 2 * (taps + 1) * side
    line_y, line_x = pixel // width, (taps + 1) * side + pixel % width
    top, left = tl.load(lines + line_y, live, -1), tl.load(lines + line_x, live, -1)
    inside = (top >= 0) & (left >= 0)

    space = integer(row + SPACE)
    image = packed
    if (space == SCRATCH) | (space == FLOAT_SCRATCH):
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

    start = tl.zeros([BLOCK], tl.float32) if FLOATS else tl.full([BLOCK], ONE // 2, tl.int32)
    red, green, blue = start, start, start
    j = 0
    while j < taps_y:
        weight_y = _weight(lines + (line_y + (j + 1) * side), inside, FLOATS)
        r, g, b = start, start, start
        i = 0
        while i < taps_x:
            # A tap with no weight may lie outside the window that was sent.
            weight_x = _weight(lines + (line_x + (i + 1) * side), weight_y != 0, FLOATS)
            at = image + (corner + (j * stride_y + i * stride_x))
            r += weight_x * _input(at, weight_x != 0, space, FLOATS)
            if CHANNELS != 1:
                g += weight_x * _input(at + channel, weight_x != 0, space, FLOATS)
                b += weight_x * _input(at + 2 * channel, weight_x != 0, space, FLOATS)
            i += 1
        red += weight_y * _level(r, FLOATS)
        green += weight_y * _level(g, FLOATS)
        blue += weight_y * _level(b, FLOATS)
        j += 1
    red, green, blue = _level(red, FLOATS), _level(green, FLOATS), _level(blue, FLOATS)
    rounds = integer(row + METHOD) == BILINEAR_IN_FLOATS
    if rounds if FLOATS else False:
        red, green = nearest_even(red).to(tl.float32), nearest_even(green).to(tl.float32)
        blue = nearest_even(blue).to(tl.float32)

    fill = row + FILL
    if CHANNELS == 0:
        words = target.to(tl.pointer_type(tl.int32)) + offset(row + TARGET) // 4
        red, green = tl.where(inside, red, integer(fill)), tl.where(inside, green, integer(fill + 1))
        blue = tl.where(inside, blue, integer(fill + 2))
        if ~rounds if FLOATS else False:
            store_pixel(words, pixel, red, green, blue, live, True)
        else:
            store_pixel(words, pixel, red.to(tl.int32), green.to(tl.int32), blue.to(tl.int32), live, False)
    else:
        levels, is_value = output_values(packed, row + LEVELS, WIDE), integer(row + PADDING) == VALUE
        out = target + offset(row + TARGET) + (pixel if PLANAR else pixel * CHANNELS)
        plane = area if PLANAR else 1
        _finish(out, levels, red, tl.load(fill), is_value, inside, live, FLOATS)
        if CHANNELS == 3:
            _finish(out + plane, levels + 256, green, tl.load(fill + 1), is_value, inside, live, FLOATS)
            _finish(out + 2 * plane, levels + 512, blue, tl.load(fill + 2), is_value, inside, live, FLOATS)


class _Resample(Op):
    sides = (ROWS_AT + SIZE, COLUMNS_AT + SIZE)

    def extent(self, table: np.ndarray) -> tuple[int, ...]:
        """The longest output side, and the most taps."""
        return int(table[:, self.sides].max()), int(table[:, [ROWS_AT + TAPS, COLUMNS_AT + TAPS]].max())

    def results(self, launch: Launch, memory: Memory) -> list[torch.Tensor]:
        rows = launch.read(memory)[:, [METHOD, TARGET, *self.sides]].astype(np.int64).tolist()
        return [
            scratch_image(memory, launch.in_floats and method != BILINEAR_IN_FLOATS, *place) for method, *place in rows
        ]

    def run_reference(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        for values in launch.read(memory).tolist():
            image, outside = reference((*memory, memory.scratch)[int(values[SPACE])], values, launch.in_floats)
            (height, width, _), fill = image.shape, values[FILL : FILL + 3]
            if outside is not None and values[PADDING] == CONSTANT:
                image = torch.where(outside[..., None], torch.tensor(fill, device=image.device).to(image.dtype), image)
            if target is None:
                scratch_image(memory, image.is_floating_point(), int(values[TARGET]), height, width).copy_(image)
                continue
            channels, at = target.channels, int(values[LEVELS])
            levels = memory.packed[at : at + 256 * channels * target.carrier.itemsize].view(target.carrier)
            image = looked_up(levels.view(channels, 256), image.permute(2, 0, 1)[:channels].flatten(1))
            image = image.view(channels, height, width)
            if outside is not None and values[PADDING] == VALUE:
                image = torch.where(outside, image.new_tensor(fill[:channels]).view(-1, 1, 1), image)
            target.image(int(values[TARGET]), height, width).copy_(image)

    def run_kernel(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        (packed, scratch, cache), (side, taps) = memory, launch.extent
        table, rows, tiles = launch.table, launch.rows, launch.tiles
        weights = torch.empty(rows * 2 * (taps + 1) * side, dtype=torch.int32, device=packed.device)
        grid = (rows, 2, -(-side // _WEIGHTS_BLOCK))
        weigh.launch(grid, packed, table, weights, side, taps, _WEIGHTS_BLOCK, launch.in_floats)
        flat, channels, planar, carrier = target or (scratch, 0, False, None)
        style = (channels, planar, carrier == torch.float64, BLOCK_PIXELS, launch.in_floats)
        kernel.launch((launch.programs,), packed, table, scratch, cache, weights, flat, tiles, side, taps, *style)


OP = _Resample("resample")
