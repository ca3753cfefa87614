"""The warp op. The centre (x, y) of an output pixel reads the input at

    ((a x + b y + c) / (g x + h y + 1), (d x + e y + f) / (g x + h y + 1))

Pillow fills every pixel that lands outside and cuts results off. torchvision's tensor code fades
the border into the fill and rounds.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from .kernels.common import (
    HEIGHT,
    PARAMETERS,
    SOURCE_HEIGHT,
    SOURCE_WIDTH,
    WIDTH,
    Value,
    Values,
    clip,
    images,
    integer,
    load_pixel,
    store_pixel,
    tile,
)
from .kernels.lazy import jit
from .op import PixelOp

if TYPE_CHECKING:
    import triton.language as tl

NEAREST, BILINEAR, BICUBIC, FADE_TO_BLACK, FADE_TO_FILL = range(5)


def _interpolate(values: list[torch.Tensor], t: torch.Tensor) -> torch.Tensor:
    if len(values) == 2:
        return values[0] + (values[1] - values[0]) * t
    p, q, r, s = values
    return q + t * (r - p + t * (2 * (p - q) + r - s + t * (q - p - r + s)))


def reference(image: torch.Tensor, height: int, width: int, method: float, *parameters: float) -> torch.Tensor:
    fill = torch.tensor(parameters[:3], dtype=torch.float64, device=image.device)
    a, b, c, d, e, f, g, h = parameters[3:]
    rows, columns = image.shape[:2]
    y = torch.arange(height, dtype=torch.float64, device=image.device)[:, None, None] + 0.5
    x = torch.arange(width, dtype=torch.float64, device=image.device)[:, None] + 0.5
    divisor = g * x + h * y + 1
    x, y = ((a * x + b * y + c) / divisor).nan_to_num(-9), ((d * x + e * y + f) / divisor).nan_to_num(-9)
    x, y = x.clamp(-9, columns + 9), y.clamp(-9, rows + 9)

    def inside(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return (x >= 0) & (x < columns) & (y >= 0) & (y < rows)

    def at(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        index = y.clamp(0, rows - 1).long() * columns + x.clamp(0, columns - 1).long()
        return image.reshape(-1, 3).index_select(0, index.flatten()).view(height, width, 3).double()

    def sample(read: Any) -> torch.Tensor:
        top, left = (y - 0.5).floor(), (x - 0.5).floor()
        taps = range(-1, 3) if method == BICUBIC else range(2)
        lines = [_interpolate([read(top + j, left + i) for i in taps], x - 0.5 - left) for j in taps]
        return _interpolate(lines, y - 0.5 - top)

    if method in (FADE_TO_BLACK, FADE_TO_FILL):
        result = sample(lambda y, x: at(y, x) * inside(y, x))
        if method == FADE_TO_FILL:
            result = (result - fill) * sample(lambda y, x: inside(y, x).double()) + fill
        return (result if image.is_floating_point() else result + 0.5).clamp(0, 255).to(image.dtype)
    return torch.where(inside(y, x), at(y, x) if method == NEAREST else sample(at), fill).clamp(0, 255).to(image.dtype)


@jit
def _at(
    source: Value, y: Value, x: Value, rows: Value, columns: Value, channel: Value, fade: Value, FLOATS: tl.constexpr
) -> Value:
    pixel = clip(y, 0, rows - 1) * columns + clip(x, 0, columns - 1)
    if FLOATS:
        level = tl.load(source + (3 * pixel + channel)).to(tl.float32, bitcast=True)
    else:
        level = tl.load(source + pixel) >> 8 * channel & 255
    return tl.where(fade & ((y < 0) | (y >= rows) | (x < 0) | (x >= columns)), 0, level).to(tl.float64)


@jit
def _linear(p: Value, q: Value, t: Value) -> Value:
    return p + (q - p) * t


@jit
def _cubic(p: Value, q: Value, r: Value, s: Value, t: Value) -> Value:
    return q + t * (r - p + t * (2.0 * (p - q) + r - s + t * (q - p - r + s)))


@jit
def _line(
    source: Value,
    y: Value,
    x: Value,
    t: Value,
    rows: Value,
    columns: Value,
    channel: Value,
    method: Value,
    FLOATS: tl.constexpr,
) -> Value:
    fade = method > BICUBIC
    q, r = (
        _at(source, y, x, rows, columns, channel, fade, FLOATS),
        _at(source, y, x + 1, rows, columns, channel, fade, FLOATS),
    )
    if False if FLOATS else method == BICUBIC:
        p, s = (
            _at(source, y, x - 1, rows, columns, channel, fade, FLOATS),
            _at(source, y, x + 2, rows, columns, channel, fade, FLOATS),
        )
        result = _cubic(p, q, r, s, t)
    else:
        result = _linear(q, r, t)
    return result


@jit
def _split(position: Value) -> Values:
    first = tl.floor(position - 0.5)
    return first.to(tl.int32), position - 0.5 - first


@jit
def _covered(first: Value, t: Value, size: Value) -> Value:
    return _linear(
        ((first >= 0) & (first < size)).to(tl.float64), ((first >= -1) & (first < size - 1)).to(tl.float64), t
    )


@jit
def kernel(
    packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr, FLOATS: tl.constexpr
) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    width, rows, stride = integer(row + WIDTH), integer(row + SOURCE_HEIGHT), integer(row + SOURCE_WIDTH)
    method, fills, m = integer(row + PARAMETERS), row + PARAMETERS + 1, row + PARAMETERS + 4
    down, across = (pixel // width).to(tl.float64) + 0.5, (pixel % width).to(tl.float64) + 0.5
    x = tl.load(m) * across + tl.load(m + 1) * down + tl.load(m + 2)
    y = tl.load(m + 3) * across + tl.load(m + 4) * down + tl.load(m + 5)
    if (tl.load(m + 6) != 0) | (tl.load(m + 7) != 0):
        divisor = tl.load(m + 6) * across + tl.load(m + 7) * down + 1.0
        x, y = x / divisor, y / divisor
    # Far outside is as good as any outside, and fits an int32. So is NaN.
    x, y = tl.where(x > -9.0, tl.minimum(x, stride + 9.0), -9.0), tl.where(y > -9.0, tl.minimum(y, rows + 9.0), -9.0)
    inside = (x >= 0) & (x < stride) & (y >= 0) & (y < rows)
    live = pixel < integer(row + HEIGHT) * width

    if method == NEAREST:
        red, green, blue = load_pixel(source, y.to(tl.int32) * stride + x.to(tl.int32), inside, FLOATS)
        red, green = tl.where(inside, red, integer(fills)), tl.where(inside, green, integer(fills + 1))
        store_pixel(target, pixel, red, green, tl.where(inside, blue, integer(fills + 2)), live, FLOATS)
    else:
        top, t_y = _split(y)
        left, t_x = _split(x)
        word = tl.zeros([BLOCK], tl.int32)
        channel = 0
        while channel < 3:
            fill = tl.load(fills + channel)
            q = _line(source, top, left, t_x, rows, stride, channel, method, FLOATS)
            r = _line(source, top + 1, left, t_x, rows, stride, channel, method, FLOATS)
            if False if FLOATS else method == BICUBIC:
                p = _line(source, top - 1, left, t_x, rows, stride, channel, method, FLOATS)
                level = _cubic(p, q, r, _line(source, top + 2, left, t_x, rows, stride, channel, method, FLOATS), t_y)
            else:
                level = _linear(q, r, t_y)
            if method == FADE_TO_FILL:
                level = (level - fill) * (_covered(top, t_y, rows) * _covered(left, t_x, stride)) + fill
            if FLOATS:
                tl.store(target + (3 * pixel + channel), level.to(tl.float32).to(tl.int32, bitcast=True), live)
            else:
                level = tl.where(method > BICUBIC, level + 0.5, tl.where(inside, level, fill))
                word |= clip(level, 0.0, 255.0).to(tl.int32) << 8 * channel
            channel += 1
        if not FLOATS:
            tl.store(target + pixel, word, live)


OP = PixelOp("warp", reference, kernel, takes_floats=True)
