"""Which input pixels a view's output pixels read, and with what weights, as Pillow works them out.

Weights are found in float64 and rounded to 22 bits, or for float tensors to float32. `taps_of` is the reference, and
`weigh` the kernel. For each image and axis, the kernel writes `taps + 1` lines of `side` 32-bit values. The first line
holds each output position's first input position, or -1 where the output is fill.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from ..model.view import (
    BICUBIC,
    BICUBIC_TORCH,
    BILINEAR,
    BILINEAR_IN_FLOATS,
    BILINEAR_TORCH,
    BOX,
    CONSTANT,
    LANCZOS,
    NEAREST_EXACT,
    NEAREST_PILLOW,
    NEAREST_TORCH,
    REFLECT,
    SUPPORT,
    SYMMETRIC,
    VALUE,
    Axis,
)
from .kernels.common import Value, Values, clip, integer, table_row
from .kernels.lazy import jit

if TYPE_CHECKING:
    import triton.language as tl

BITS = 22
ONE = 1 << BITS
TORCH_LIMIT = 1 << 15  # torch keeps as many of the bits as leave every weight of the axis below this.
FLOAT_ONE = 0x3F800000  # The bits of a float32.
PI = math.pi
HAMMING_MEAN, HAMMING_SWING = float(np.float32(0.54)), float(np.float32(0.46))  # Pillow has them as float32.

# The columns of a resample's table row. Each axis has AXIS_COLUMNS of its own, at ROWS_AT and COLUMNS_AT.
SPACE, ORIGIN, CHANNEL, TARGET, LEVELS, METHOD, REACH, DOWN_FIRST, PADDING, FILL = range(10)
STRIDE, TAPS, LENGTH, RESIZED, LOW, HIGH, FIRST, STEP, SIZE, BOX_START, BOX_LENGTH, AXIS_COLUMNS = range(12)
ROWS_AT = FILL + 3
COLUMNS_AT = ROWS_AT + AXIS_COLUMNS
COLUMNS = COLUMNS_AT + AXIS_COLUMNS


def _sinc(x: np.ndarray) -> np.ndarray:
    angle = np.where(x == 0, 1.0, x * PI)
    return np.where(x == 0, 1.0, np.sin(angle) / angle)


def _filter(signed: np.ndarray, method: int) -> np.ndarray:
    x = np.abs(signed)
    if method in (BILINEAR, BILINEAR_TORCH, BILINEAR_IN_FLOATS):
        return np.maximum(1.0 - x, 0.0)
    if method in (BICUBIC, BICUBIC_TORCH):
        outer = np.where(x < 2.0, (((x - 5) * x + 8) * x - 4) * -0.5, 0.0)
        return np.where(x < 1.0, (1.5 * x - 2.5) * x * x + 1, outer)
    if method == BOX:
        return ((signed > -0.5) & (signed <= 0.5)).astype(np.float64)
    if method == LANCZOS:
        return np.where(x < 3.0, _sinc(x) * _sinc(x / 3), 0.0)
    return np.where(x == 0, 1.0, np.where(x < 1.0, _sinc(x) * (HAMMING_MEAN + HAMMING_SWING * np.cos(x * PI)), 0.0))


def _mixes(axis: Axis, method: int, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The input positions that these positions of the resized image mix, and weights that add up to one."""
    scale = axis.scale
    stretch = max(scale, 1.0)
    centre, support = axis.box_start + (u[:, None] + 0.5) * scale, SUPPORT[method] * stretch
    positions = np.maximum((centre - support + 0.5).astype(np.int64), 0) + np.arange(int(axis.taps(method)))
    end = np.minimum((centre + support + 0.5).astype(np.int64), axis.length)
    weights = np.where(positions < end, _filter((positions - centre + 0.5) * (1.0 / stretch), method), 0.0)
    total = np.cumsum(weights, axis=1)[:, -1:]
    return np.minimum(positions, end - 1), weights / np.where(total == 0, 1.0, total)


def taps_of(axis: Axis, method: int, padding: int, in_floats: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each output position: the input positions, their weights, and whether it is fill."""
    count = axis.high - axis.low
    u = axis.origin + axis.step * np.arange(axis.size) - axis.low
    filled = ((u < 0) | (u >= count)) & (padding in (CONSTANT, VALUE))
    if padding in (REFLECT, SYMMETRIC):
        repeated = padding == SYMMETRIC
        u = np.where(u < 0, -u - repeated, np.where(u >= count, 2 * count - 2 + repeated - u, u))
    u = u.clip(0, count - 1) + axis.low

    scale = axis.scale
    if not axis.is_resized or method not in SUPPORT:
        if method == NEAREST_PILLOW:  # It adds the scale up, and the errors decide ties.
            u = np.cumsum([axis.box_start + scale * 0.5] + [scale] * axis.resized)[u]
        elif method in (NEAREST_TORCH, NEAREST_EXACT):
            u = (u + 0.5 * (method == NEAREST_EXACT)).astype(np.float32) * np.float32(scale)
        positions = np.minimum(u.astype(np.int64), axis.length - 1)[:, None]
        return positions, np.full(positions.shape, 1.0 if in_floats else ONE), filled

    positions, weights = _mixes(axis, method, u)
    if in_floats:
        return positions, weights, filled
    one = ONE
    if method >= BILINEAR_TORCH:
        largest = _mixes(axis, method, np.arange(axis.resized))[1].max()
        while largest * one + 0.5 >= TORCH_LIMIT:
            one //= 2
    return positions, (weights * one + np.copysign(0.5, weights)).astype(np.int64) * (ONE // one), filled


@jit
def _sinc_of(angle: Value) -> Value:
    return tl.where(angle == 0, 1.0, tl.sin(angle) / tl.where(angle == 0, 1.0, angle))


@jit
def _weight(position: Value, end: Value, centre: Value, squeeze: Value, method: Value, SINES: tl.constexpr) -> Value:
    """The filters that need SINES take a second to compile."""
    signed = (position.to(tl.float64) - centre + 0.5) * squeeze
    x, pi = tl.abs(signed), tl.full([1], PI, tl.float64)
    if (method == BILINEAR) | (method == BILINEAR_TORCH) | (method == BILINEAR_IN_FLOATS):
        weight = tl.maximum(1.0 - x, 0.0)
    elif (method == BICUBIC) | (method == BICUBIC_TORCH):
        outer = tl.where(x < 2.0, (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5, 0.0)
        weight = tl.where(x < 1.0, (1.5 * x - 2.5) * x * x + 1.0, outer)
    elif method == BOX if SINES else True:
        weight = ((signed > -0.5) & (signed <= 0.5)).to(tl.float64)
    elif method == LANCZOS:
        weight = tl.where(x < 3.0, _sinc_of(x * pi) * _sinc_of(x / 3.0 * pi), 0.0)
    else:
        window = HAMMING_MEAN + HAMMING_SWING * tl.cos(x * pi)
        weight = tl.where(x == 0, 1.0, tl.where(x < 1.0, _sinc_of(x * pi) * window, 0.0))
    return tl.where(position < end, weight, 0.0)


@jit
def _mix(u: Value, row: Value, axis: Value, scale: Value, SINES: tl.constexpr) -> Values:
    """For positions of the resized image: what _weight needs, and the sum and the largest of their weights."""
    stretch = tl.maximum(scale, 1.0)
    squeeze, support = 1.0 / stretch, tl.load(row + REACH) * stretch
    centre = tl.load(axis + BOX_START) + (u.to(tl.float64) + 0.5) * scale
    first = tl.maximum((centre - support + 0.5).to(tl.int32), 0)
    end = tl.minimum((centre + support + 0.5).to(tl.int32), integer(axis + LENGTH))
    method, used = integer(row + METHOD), integer(axis + TAPS)
    total, largest = tl.zeros_like(centre), tl.zeros_like(centre)
    tap = 0
    while tap < used:
        weight = _weight(first + tap, end, centre, squeeze, method, SINES)
        total, largest = total + weight, tl.maximum(largest, weight)
        tap += 1
    return first, end, centre, squeeze, tl.where(total == 0, 1.0, total), largest


@jit
def _torchs_one(row: Value, axis: Value, scale: Value, BLOCK: tl.constexpr) -> Value:
    """The whole number that torch has for a weight of one."""
    resized, shares = integer(axis + RESIZED), tl.zeros([BLOCK], tl.float64)
    start = 0
    while start < resized:
        u = tl.minimum(start + tl.arange(0, BLOCK), resized - 1)
        _, _, _, _, total, most = _mix(u, row, axis, scale, False)
        shares = tl.maximum(shares, most / total)
        start += BLOCK
    largest, one = tl.max(shares), tl.full([], ONE, tl.int32)
    while largest * one.to(tl.float64) + 0.5 >= TORCH_LIMIT:
        one >>= 1
    return one


@jit
def weigh(
    packed: Value, table: Value, weights: Value, side: Value, taps: Value, BLOCK: tl.constexpr, FLOATS: tl.constexpr
) -> None:
    row = table_row(packed, table, tl.program_id(0), COLUMNS)
    axis = row + ROWS_AT + tl.program_id(1) * AXIS_COLUMNS
    if tl.program_id(2) * BLOCK >= integer(axis + SIZE):  # The grid is made for the launch's longest side.
        return
    x = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    live = x < integer(axis + SIZE)
    line = weights + (tl.program_id(0) * 2 + tl.program_id(1)).to(tl.int64) * (taps + 1) * side + x
    method, padding = integer(row + METHOD), integer(row + PADDING)
    length, resized, low = integer(axis + LENGTH), integer(axis + RESIZED), integer(axis + LOW)

    count = integer(axis + HIGH) - low
    u = integer(axis + FIRST) + integer(axis + STEP) * x - low
    filled = ((u < 0) | (u >= count)) & ((padding == CONSTANT) | (padding == VALUE))
    if (padding == REFLECT) | (padding == SYMMETRIC):
        repeated = (padding == SYMMETRIC).to(tl.int32)
        u = tl.where(u < 0, -u - repeated, tl.where(u >= count, 2 * count - 2 + repeated - u, u))
    u = clip(u, 0, count - 1) + low

    box_start, box_length, reach = tl.load(axis + BOX_START), tl.load(axis + BOX_LENGTH), tl.load(row + REACH)
    scale = tl.where(box_length != 0, box_length, length.to(tl.float64)) / resized.to(tl.float64)
    if ((length != resized) | (box_length != 0)) & (reach != 0):
        u, end, centre, squeeze, total, _ = _mix(u, row, axis, scale, not FLOATS)
        one = tl.full([], ONE, tl.int32)
        if False if FLOATS else method >= BILINEAR_TORCH:
            one = _torchs_one(row, axis, scale, BLOCK)
        used = integer(axis + TAPS)
        tap = 0
        while tap < used:
            weight = _weight(u + tap, end, centre, squeeze, method, not FLOATS) / total
            if FLOATS:
                bits = weight.to(tl.float32).to(tl.int32, bitcast=True)
            else:
                bits = (weight * one.to(tl.float64) + tl.where(weight < 0, -0.5, 0.5)).to(tl.int32) * (ONE // one)
            tl.store(line + (tap + 1) * side, bits, live)
            tap += 1
    else:
        if method == NEAREST_PILLOW:
            position = tl.zeros([BLOCK], tl.float64) + (box_start + scale * 0.5)
            added = 0
            while added < resized:
                position = tl.where(added < u, position + scale, position)
                added += 1
            u = position.to(tl.int32)
        elif (method == NEAREST_TORCH) | (method == NEAREST_EXACT):
            u = ((u.to(tl.float32) + tl.where(method == NEAREST_EXACT, 0.5, 0.0)) * scale.to(tl.float32)).to(tl.int32)
        u = tl.minimum(u, length - 1)
        tl.store(line + side, tl.full([BLOCK], FLOAT_ONE if FLOATS else ONE, tl.int32), live)
    tl.store(line, tl.where(filled, -1, u), live)
