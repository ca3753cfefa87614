"""cv2.warpAffine. Output pixel (x, y) reads the input at (a x + b y + c, d x + e y + f), between pixel centres.

OpenCV has three ways to work those positions out. Version 4 rounds them to 1/32 of a pixel, version 5
uses float32, and for some borders it hands over to Intel's IPP, which uses float64. They are up to 7 levels
apart, so the installed OpenCV is asked which it uses.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...model.closeness import NEIGHBOURS, TIES
from ...model.recorded import RecordedImage, Unsupported
from ..kernels.common import (
    HEIGHT,
    PARAMETERS,
    SOURCE_HEIGHT,
    SOURCE_WIDTH,
    WIDTH,
    Value,
    clip,
    images,
    integer,
    nearest_even,
    tile,
)
from ..kernels.lazy import jit
from ..op import PixelOp
from .common import (
    CONSTANT,
    CUBIC,
    LINEAR,
    NEAREST,
    REFLECT_101,
    as_bytes,
    cubic_weight,
    cubic_weights,
    fill_colour,
    fold,
    folded,
)

if TYPE_CHECKING:
    import triton.language as tl

FIXED_POINT, FLOAT32, FLOAT64 = range(3)
# OpenCV 4 keeps positions in int16.
_FARTHEST = 32000
# A turn, ties between two pixels, and positions that only float64 tells from ties.
_PROBES = (
    ((0.83, 0.47, -3.1), (-0.52, 0.91, 6.7)),
    ((2.0, 0.0, -3.0), (0.0, 2.0, -3.0)),
    ((1.0, 0.0, 0.5 + 1e-9), (0.0, 1.0, 0.5 - 1e-9)),
)


def warp(
    recorded: RecordedImage, matrix: np.ndarray, size: Sequence[int], interpolation: int, border: int, fill: Any
) -> RecordedImage:
    """`matrix` takes the input to the output, as OpenCV's does."""
    height, width = size
    arithmetic = _arithmetic(interpolation, border, recorded.channels)
    if arithmetic is None:
        raise Unsupported("has no kernel for its interpolation and border; use cv2.INTER_LINEAR or INTER_NEAREST")
    inverse = _inverted(matrix[:2].tolist())
    reach = [abs(x) * width + abs(y) * height + abs(shift) for x, y, shift in (inverse[:3], inverse[3:])]
    if not all(distance < _FARTHEST for distance in (*reach, recorded.height, recorded.width)) or min(size) < 1:
        raise Unsupported(f"reads over {_FARTHEST:,} pixels away")
    colour = fill_colour(recorded, fill if border == CONSTANT else 0.0)
    parameters = (interpolation, border, arithmetic, *colour, *inverse)
    own = NEIGHBOURS if interpolation == NEAREST else TIES
    return as_bytes(recorded).push("opencv_warp", *parameters, size=(height, width), closeness=own, gain=2)


def _inverted(matrix: Sequence[Sequence[float]]) -> tuple[float, ...]:
    (a, b, c), (d, e, f) = matrix
    scale = 1 / (a * e - b * d) if a * e != b * d else float("nan")
    a, b, d, e = e * scale, -b * scale, -d * scale, a * scale
    return a, b, -a * c - b * f, d, e, -d * c - e * f


@functools.cache
def _arithmetic(interpolation: int, border: int, channels: int) -> int | None:
    """The way that comes closest to the installed OpenCV, or None if none is within a level."""
    if interpolation not in (NEAREST, LINEAR, CUBIC) or not CONSTANT <= border <= REFLECT_101:
        return None
    noise = np.random.default_rng(0).integers(0, 256, (21, 37, channels), np.uint8)
    image = torch.from_numpy(noise.repeat(3 // channels, 2))
    misses = dict.fromkeys((FIXED_POINT, FLOAT32, FLOAT64), 0)
    for method in (NEAREST, interpolation):
        for matrix in _PROBES:
            options = {"flags": method, "borderMode": border, "borderValue": (9, 9, 9)}
            want = np.atleast_3d(sys.modules["cv2"].warpAffine(noise, np.array(matrix), (41, 25), **options))
            for way in list(misses):
                got = reference(image, 25, 41, method, border, way, 9, 9, 9, *_inverted(matrix)).numpy()
                apart = np.abs(got.astype(int) - want)
                misses[way] += int(np.count_nonzero(apart))
                # Nearest may break a tie in a way of its own, but the turn has none.
                if apart.max() > 1 and (method != NEAREST or matrix is _PROBES[0]):
                    del misses[way]
    return min(misses, key=misses.__getitem__, default=None)


def _positions(x: torch.Tensor, y: torch.Tensor, line: Sequence[float], method: float, way: float) -> torch.Tensor:
    """As float32. For nearest they are whole numbers."""
    a, b, c = line
    if way == FIXED_POINT:
        position = ((a * x * 1024).round() + ((b * y + c) * 1024).round()) / 1024
        return (position + 0.5).floor().float() if method == NEAREST else (position * 32 + 0.5).floor().float() / 32
    if way == FLOAT64:
        position = a * x + (b * y + c)
        return ((position + 0.5).floor() if method == NEAREST else position).float()
    # In float64 the product is exact, so this is one fused multiply-add.
    position = (float(np.float32(a)) * x + (y.float() * b + c).double()).float()
    return position.round() if method == NEAREST else position


def reference(
    image: torch.Tensor, height: int, width: int, method: float, border: float, way: float, *parameters: float
) -> torch.Tensor:
    rows, columns = image.shape[:2]
    fill = torch.tensor(parameters[:3], dtype=torch.float32, device=image.device)
    down = torch.arange(height, dtype=torch.float64, device=image.device)[:, None]
    across = torch.arange(width, dtype=torch.float64, device=image.device)
    x, y = (_positions(across, down, line, method, way) for line in (parameters[3:6], parameters[6:9]))
    left, top = x.floor().long(), y.floor().long()
    t_x, t_y = (x - x.floor())[..., None], (y - y.floor())[..., None]

    def at(j: int, i: int) -> torch.Tensor:
        y, x = top + j, left + i
        level = image[folded(y, rows, border), folded(x, columns, border)].float()
        inside = (y >= 0) & (y < rows) & (x >= 0) & (x < columns)
        return torch.where(inside[..., None], level, fill) if border == CONSTANT else level

    total = at(0, 0)
    if method == LINEAR:
        upper, lower = (at(j, 0) + t_x * (at(j, 1) - at(j, 0)) for j in (0, 1))
        total = upper + t_y * (lower - upper)
    elif method == CUBIC:
        total = torch.zeros_like(total)
        for j, weight_y in enumerate(cubic_weights(t_y), -1):
            total += sum(at(j, i) * weight_x for i, weight_x in enumerate(cubic_weights(t_x), -1)) * weight_y
    return ((total + 0.5).floor() if way == FIXED_POINT else total.round()).clamp(0, 255).byte()


@jit
def _position(x: Value, y: Value, line: Value, method: Value, way: Value) -> Value:
    a, b, c = tl.load(line), tl.load(line + 1), tl.load(line + 2)
    if way == FIXED_POINT:
        fixed = nearest_even(a * x * 1024.0) + nearest_even((b * y + c) * 1024.0)
        position = tl.where(method == NEAREST, (fixed + 512 >> 10) * 32, fixed + 16 >> 5).to(tl.float32) * 0.03125
    elif way == FLOAT64:
        exact = a * x + (b * y + c)
        position = tl.where(method == NEAREST, tl.floor(exact + 0.5), exact).to(tl.float32)
    else:
        start = y.to(tl.float32) * b.to(tl.float32) + c.to(tl.float32)
        position = (a.to(tl.float32).to(tl.float64) * x + start.to(tl.float64)).to(tl.float32)
        position = tl.where(method == NEAREST, nearest_even(position).to(tl.float32), position)
    return position


@jit
def _at(source: Value, y: Value, x: Value, rows: Value, columns: Value, border: Value, fill: Value) -> Value:
    inside = ((y >= 0) & (y < rows) & (x >= 0) & (x < columns)) | (border != CONSTANT)
    return tl.where(inside, tl.load(source + (fold(y, rows, border) * columns + fold(x, columns, border))), fill)


@jit
def _level(word: Value, shift: Value) -> Value:
    return (word >> shift & 255).to(tl.float32)


@jit
def _rounded(total: Value, way: Value) -> Value:
    return clip(tl.where(way == FIXED_POINT, tl.floor(total + 0.5).to(tl.int32), nearest_even(total)), 0, 255)


@jit
def kernel(packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    width, rows, stride = integer(row + WIDTH), integer(row + SOURCE_HEIGHT), integer(row + SOURCE_WIDTH)
    own = row + PARAMETERS
    method, border, way = integer(own), integer(own + 1), integer(own + 2)
    fill = integer(own + 3) | integer(own + 4) << 8 | integer(own + 5) << 16
    live = pixel < integer(row + HEIGHT) * width
    down, across = tl.where(live, pixel // width, 0).to(tl.float64), (pixel % width).to(tl.float64)
    x, y = _position(across, down, own + 6, method, way), _position(across, down, own + 9, method, way)
    left, top, t_x, t_y = tl.floor(x).to(tl.int32), tl.floor(y).to(tl.int32), x - tl.floor(x), y - tl.floor(y)

    word = _at(source, top, left, rows, stride, border, fill)
    if method == LINEAR:
        p, q = word, _at(source, top, left + 1, rows, stride, border, fill)
        r = _at(source, top + 1, left, rows, stride, border, fill)
        s = _at(source, top + 1, left + 1, rows, stride, border, fill)
        word = tl.zeros_like(p)
        for shift in tl.static_range(0, 24, 8):
            upper = _level(p, shift) + t_x * (_level(q, shift) - _level(p, shift))
            lower = _level(r, shift) + t_x * (_level(s, shift) - _level(r, shift))
            word |= _rounded(upper + t_y * (lower - upper), way) << shift
    elif method == CUBIC:
        red, green, blue = tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)
        for j in range(4):  # Unrolled, the sixteen taps take ten seconds to compile.
            reds, greens, blues = tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)
            for i in range(4):
                tap = _at(source, top + (j - 1), left + (i - 1), rows, stride, border, fill)
                weight = cubic_weight(t_x, i)
                reds += _level(tap, 0) * weight
                greens += _level(tap, 8) * weight
                blues += _level(tap, 16) * weight
            share = cubic_weight(t_y, j)
            red, green, blue = red + reds * share, green + greens * share, blue + blues * share
        word = _rounded(red, way) | _rounded(green, way) << 8 | _rounded(blue, way) << 16
    tl.store(target + pixel, word, live)


OP = PixelOp("opencv_warp", reference, kernel)
