"""Sharpness: a blend with the image smoothed by [1 1 1; 1 5 1; 1 1 1] / 13. The border stays."""

from __future__ import annotations

import torch

from ..recorded import RecordedImage
from .arguments import lowers
from .colour import blend, check_factor


@lowers("adjust_sharpness")
def sharpen(recorded: RecordedImage, sharpness_factor: float) -> None:
    check_factor(sharpness_factor)
    if min(recorded.height, recorded.width) > 2:
        recorded.push("sharpen", sharpness_factor)


def reference(image: torch.Tensor, height: int, width: int, factor: float) -> torch.Tensor:
    smooth = image.int()
    rows = smooth[:-2] + smooth[1:-1] + smooth[2:]
    total = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] + 4 * smooth[1:-1, 1:-1]
    smooth[1:-1, 1:-1] = (2 * total + 13) // 26
    return blend(smooth, image, factor)
