"""Sharpness: a blend with the image smoothed by [1 1 1; 1 5 1; 1 1 1] / 13. The border stays."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..model.recorded import RecordedImage
from .colour import CHECKED_FACTOR, blend_gain, blended, closeness_of, fused, prepared
from .kernels.common import (
    HEIGHT,
    PARAMETERS,
    VERSION_2,
    WIDTH,
    Value,
    blend,
    cut_off,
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


def sharpen(recorded: RecordedImage, sharpness_factor: float) -> RecordedImage:
    gain = blend_gain(sharpness_factor)
    if min(recorded.height, recorded.width) <= 2:
        return recorded
    recorded, arithmetic = prepared(recorded)
    own = closeness_of(recorded, (CHECKED_FACTOR,), reference, CHECKED_FACTOR, arithmetic)
    return recorded.push("sharpen", sharpness_factor, arithmetic, closeness=own, gain=gain)


def reference(image: torch.Tensor, height: int, width: int, factor: float, arithmetic: float) -> torch.Tensor:
    levels = image.float()
    rows = levels[:-2] + levels[1:-1] + levels[2:]
    mean = (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] + 4 * levels[1:-1, 1:-1]) / 13
    smooth = levels.clone()
    smooth[1:-1, 1:-1] = mean if image.is_floating_point() else mean.round()
    if arithmetic == VERSION_2:
        return fused(smooth - levels, 1 - factor, levels).clamp(0, 255).to(image.dtype)
    return blended(smooth, image, factor, arithmetic)


@jit
def _sharpened(
    level: Value, total: Value, inner: Value, factor: Value, arithmetic: Value, FLOATS: tl.constexpr
) -> Value:
    smooth = tl.where(inner, total * (1 / 13) if FLOATS else (2 * total + 13) // 26, level)
    if arithmetic == VERSION_2:
        change = (smooth - level).to(tl.float32)
        result = cut_off(tl.fma(change, (1 - factor).to(tl.float32), level.to(tl.float32)), FLOATS)
    else:
        result = blend(smooth, level, factor, arithmetic, FLOATS)
    return result


@jit
def kernel(
    packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr, FLOATS: tl.constexpr
) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    height, width = integer(row + HEIGHT), integer(row + WIDTH)
    y, x = pixel // width, pixel % width
    inner = (y > 0) & (y < height - 1) & (x > 0) & (x < width - 1)
    red, green, blue = load_pixel(source, pixel, y < height, FLOATS)
    reds, greens, blues = 4 * red, 4 * green, 4 * blue
    for tap in tl.static_range(9):
        r, g, b = load_pixel(source, pixel + (tap // 3 - 1) * width + (tap % 3 - 1), inner, FLOATS)
        reds, greens, blues = reds + r, greens + g, blues + b
    factor, arithmetic = tl.load(row + PARAMETERS), integer(row + PARAMETERS + 1)
    red = _sharpened(red, reds, inner, factor, arithmetic, FLOATS)
    green = _sharpened(green, greens, inner, factor, arithmetic, FLOATS)
    blue = _sharpened(blue, blues, inner, factor, arithmetic, FLOATS)
    store_pixel(target, pixel, red, green, blue, y < height, FLOATS)


OP = PixelOp("sharpen", reference, kernel, takes_floats=True)
