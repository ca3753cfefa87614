"""Sharpness: a blend with the image smoothed by [1 1 1; 1 5 1; 1 1 1] / 13. The border stays."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..kernels.common import HEIGHT, PARAMETERS, PILLOW, WIDTH, Value, blend, images, integer, pack, tile, unpack
from ..kernels.lazy import jit
from ..recorded import RecordedImage
from .arguments import lowers
from .colour import blend_gain, blended, prepared
from .op import PixelOp

if TYPE_CHECKING:
    import triton.language as tl


@lowers("adjust_sharpness")
def sharpen(recorded: RecordedImage, sharpness_factor: float) -> RecordedImage:
    gain = blend_gain(sharpness_factor)
    if min(recorded.height, recorded.width) <= 2:
        return recorded
    recorded, arithmetic = prepared(recorded)
    return recorded.push("sharpen", sharpness_factor, arithmetic, exact=arithmetic == PILLOW, gain=gain)


def reference(image: torch.Tensor, height: int, width: int, factor: float, arithmetic: float) -> torch.Tensor:
    smooth = image.int()
    rows = smooth[:-2] + smooth[1:-1] + smooth[2:]
    total = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] + 4 * smooth[1:-1, 1:-1]
    smooth[1:-1, 1:-1] = (2 * total + 13) // 26
    return blended(smooth, image, factor, arithmetic)


@jit
def _sharpened(level: Value, total: Value, inner: Value, factor: Value, arithmetic: Value) -> Value:
    return blend(tl.where(inner, (2 * total + 13) // 26, level).to(tl.float32), level, factor, arithmetic)


@jit
def kernel(packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    height, width = integer(row + HEIGHT), integer(row + WIDTH)
    y, x = pixel // width, pixel % width
    inner = (y > 0) & (y < height - 1) & (x > 0) & (x < width - 1)
    red, green, blue = unpack(tl.load(source + pixel, y < height, 0))
    reds, greens, blues = 4 * red, 4 * green, 4 * blue
    for tap in tl.static_range(9):
        r, g, b = unpack(tl.load(source + (pixel + (tap // 3 - 1) * width + (tap % 3 - 1)), inner, 0))
        reds, greens, blues = reds + r, greens + g, blues + b
    factor, arithmetic = tl.load(row + PARAMETERS).to(tl.float32), integer(row + PARAMETERS + 1)
    red = _sharpened(red, reds, inner, factor, arithmetic)
    green = _sharpened(green, greens, inner, factor, arithmetic)
    blue = _sharpened(blue, blues, inner, factor, arithmetic)
    tl.store(target + pixel, pack(red, green, blue), y < height)


PixelOp("sharpen", reference, kernel)
