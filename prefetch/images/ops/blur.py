"""Gaussian blur, with the border mirrored: weight(d) = exp(-d^2 / (2 sigma^2)), summing to one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..model.closeness import TIES
from ..model.recorded import RecordedImage, Unsupported
from . import lookup
from .arguments import pair
from .kernels.common import (
    HEIGHT,
    PARAMETERS,
    WIDTH,
    Value,
    cut_off,
    images,
    integer,
    load_pixel,
    mirrored,
    store_pixel,
    tile,
)
from .kernels.lazy import jit
from .op import PixelOp

if TYPE_CHECKING:
    import triton.language as tl

# Past five sigmas the weights add up to under a thousandth of a level.
_SIGMAS = 5


def blur(
    recorded: RecordedImage, kernel_size: int | Sequence[int], sigma: float | Sequence[float] | None = None
) -> RecordedImage:
    size_x, size_y = pair(kernel_size)
    sigma_x, sigma_y = (size_x * 0.15 + 0.35, size_y * 0.15 + 0.35) if sigma is None else pair(sigma)
    if min(size_x, size_y, sigma_x, sigma_y) <= 0 or size_x % 2 != 1 or size_y % 2 != 1:
        raise Unsupported("needs odd kernel sizes and positive sigmas")
    if size_x // 2 >= recorded.width or size_y // 2 >= recorded.height:
        raise Unsupported("has a kernel wider than the image")
    radius_y = min(size_y // 2, math.ceil(_SIGMAS * sigma_y))
    radius_x = min(size_x // 2, math.ceil(_SIGMAS * sigma_x))
    exponents = (-0.5 / sigma_y**2, -0.5 / sigma_x**2)
    return lookup.for_mixing(recorded).push("blur", radius_y, radius_x, *exponents, closeness=TIES, gain=1)


def _blur_rows(image: torch.Tensor, radius: int, exponent: float) -> torch.Tensor:
    last = len(image) - 1
    mirrored = last - (last - torch.arange(-radius, last + radius + 1, device=image.device).abs()).abs()
    padded = image.index_select(0, mirrored)
    weights = [math.exp(exponent * distance**2) for distance in range(-radius, radius + 1)]
    total = torch.zeros_like(image)
    for shift, weight in enumerate(weights):
        total.add_(padded[shift : shift + last + 1], alpha=weight / sum(weights))
    return total


def reference(
    image: torch.Tensor,
    height: int,
    width: int,
    radius_y: float,
    radius_x: float,
    exponent_y: float,
    exponent_x: float,
) -> torch.Tensor:
    across = _blur_rows(image.float().transpose(0, 1), int(radius_x), exponent_x)
    blurred = _blur_rows(across.transpose(0, 1), int(radius_y), exponent_y)
    return blurred if image.is_floating_point() else (blurred + 0.5).byte()


@jit
def kernel(
    packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr, FLOATS: tl.constexpr
) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    height, width = integer(row + HEIGHT), integer(row + WIDTH)
    radius_y, radius_x = integer(row + PARAMETERS), integer(row + PARAMETERS + 1)
    exponent_y = tl.load(row + PARAMETERS + 2).to(tl.float32)
    exponent_x = tl.load(row + PARAMETERS + 3).to(tl.float32)
    y, x = pixel // width, pixel % width

    red = tl.zeros([BLOCK], tl.float32)
    green, blue = red, red
    total = 0.0
    j = -radius_y
    while j <= radius_y:
        line = mirrored(y + j, height) * width
        i = -radius_x
        while i <= radius_x:
            weight = tl.exp(exponent_y * (j * j).to(tl.float32) + exponent_x * (i * i).to(tl.float32))
            r, g, b = load_pixel(source, line + mirrored(x + i, width), y < height, FLOATS)
            red += weight * r.to(tl.float32)
            green += weight * g.to(tl.float32)
            blue += weight * b.to(tl.float32)
            total += weight
            i += 1
        j += 1
    half = 0.0 if FLOATS else 0.5
    red, green = cut_off(red / total + half, FLOATS), cut_off(green / total + half, FLOATS)
    store_pixel(target, pixel, red, green, cut_off(blue / total + half, FLOATS), y < height, FLOATS)


OP = PixelOp("blur", reference, kernel, takes_floats=True)
