"""Changes that first measure the whole image: contrast, autocontrast and equalize."""

from __future__ import annotations

import torch

from ..recorded import PIL, RecordedImage
from .arguments import lowers
from .colour import blend, check_factor, grey

CONTRAST, AUTOCONTRAST, EQUALIZE = range(3)


def _push(recorded: RecordedImage, kind: int, factor: float = 0) -> None:
    recorded.push("tone", kind, recorded.form == PIL, recorded.channels == 1, factor)


@lowers("adjust_contrast")
def contrast(recorded: RecordedImage, contrast_factor: float) -> None:
    check_factor(contrast_factor)
    _push(recorded, CONTRAST, contrast_factor)


@lowers("autocontrast")
def autocontrast(recorded: RecordedImage) -> None:
    _push(recorded, AUTOCONTRAST)


@lowers("equalize")
def equalize(recorded: RecordedImage) -> None:
    _push(recorded, EQUALIZE)


def reference(
    image: torch.Tensor, height: int, width: int, kind: float, pillow: float, one_channel: float, factor: float
) -> torch.Tensor:
    if kind == CONTRAST:
        # Pillow's weights add up to one, so they leave a grey image as it is.
        mean = grey(image, pillow or one_channel).double().mean()
        return blend(((mean + 0.5).floor() if pillow else mean).float(), image, factor)

    pixels = image.reshape(-1, 3).long()
    levels = torch.arange(256, device=image.device)[:, None]
    low, high = pixels.amin(0), pixels.amax(0)
    if kind == AUTOCONTRAST:
        spread = (high - low).clamp(min=1).double()
        scale = torch.full_like(spread, 255) / spread
        table = torch.where(high > low, (levels * scale - low * scale).long(), levels)
    else:
        counts = pixels.new_zeros(256, 3).scatter_add_(0, pixels, torch.ones_like(pixels))
        step = (len(pixels) - counts.gather(0, high[None])) // 255
        table = torch.where(step > 0, (counts.cumsum(0) - counts + step // 2) // step.clamp(min=1), levels)
    return table.clamp(0, 255).byte().gather(0, pixels).view(height, width, 3)
