"""Gaussian blur, with the border mirrored: weight(d) = exp(-d^2 / (2 sigma^2)), summing to one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..recorded import RecordedImage, Unsupported
from .arguments import lowers

# Past five sigmas the weights add up to under a thousandth of a level.
_SIGMAS = 5


@lowers("gaussian_blur")
def blur(recorded: RecordedImage, kernel_size: Sequence[int], sigma: Sequence[float]) -> None:
    (size_x, size_y), (sigma_x, sigma_y) = kernel_size, sigma
    if size_x // 2 >= recorded.width or size_y // 2 >= recorded.height:
        raise Unsupported("has a kernel wider than the image")
    radius_y = min(size_y // 2, math.ceil(_SIGMAS * sigma_y))
    radius_x = min(size_x // 2, math.ceil(_SIGMAS * sigma_x))
    recorded.push("blur", radius_y, radius_x, -0.5 / sigma_y**2, -0.5 / sigma_x**2)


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
    return (_blur_rows(across.transpose(0, 1), int(radius_y), exponent_y) + 0.5).byte()
