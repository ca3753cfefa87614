"""Draws a whole batch's crops and flips at once, for cached images.

With nothing left to decode, a transform's own Python is what limits a worker. For the two usual
recipes this reads the same numbers from torch's generator in bulk, in the order in which the
transforms would have drawn them. The caller checks the result against the transforms themselves.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from .. import view as v
from ..ops.geometry import pillow_goes_down_first
from ..recorded import PIL, RecordedImage
from ..view import Axis, View

_CONVERSIONS = {
    *(
        getattr(version, name)
        for version in (v1, v2)
        for name in ("ToTensor", "PILToTensor", "Normalize", "ConvertImageDtype")
    ),
    *(v2.ToImage, v2.ToDtype, v2.ToPureTensor),
}
_CROPS = (v1.RandomResizedCrop, v2.RandomResizedCrop, v1.RandomCrop, v2.RandomCrop)
_FLIPS = (v1.RandomHorizontalFlip, v2.RandomHorizontalFlip)
_ATTEMPTS = 10  # RandomResizedCrop's, of two numbers each.


class Recipe(NamedTuple):
    crop: Any
    flip: Any
    crops_pil: bool


def recipe_of(transform: Any) -> Recipe | None:
    """An optional random crop, then an optional flip, among conversions."""
    steps = list(transform.transforms) if type(transform) in (v1.Compose, v2.Compose) else [transform]
    moving = [step for step in steps if type(step) not in _CONVERSIONS]
    crop = moving.pop(0) if moving and type(moving[0]) in _CROPS else None
    flip = moving.pop(0) if moving and type(moving[0]) in _FLIPS else None
    if moving or getattr(crop, "pad_if_needed", False) or torch.get_default_dtype() != torch.float32:
        return None
    return Recipe(crop, flip, steps[0] is crop)


class _Tape:
    """The next `count` numbers of torch's generator, as each kind of draw would read them."""

    def __init__(self, count: int) -> None:
        self._count = count + count % 2
        self._start = torch.get_rng_state()

    def _rewound(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        torch.set_rng_state(self._start)
        return torch.empty(count, dtype=dtype, device="cpu")

    def uniform(self, low: float = 0, high: float = 1) -> torch.Tensor:
        return self._rewound(self._count, torch.float32).uniform_(low, high)

    def words(self) -> np.ndarray:
        """randint(n) is the word modulo n. A 64-bit draw is two words, the first of them high."""
        pairs = self._rewound(self._count // 2, torch.int64).random_(-(1 << 63), None).numpy()
        return np.stack([pairs >> 32, pairs], 1).ravel() & 0xFFFFFFFF

    def use(self, count: int) -> None:
        self._rewound(count, torch.int32).random_()


def _resized_crops(crop: Any, flips: int, heights: np.ndarray, widths: np.ndarray, tape: _Tape) -> np.ndarray:
    """Rows of top, left, height, width, and where on the tape the next number is."""
    shares, words = tape.uniform(*crop.scale).tolist(), tape.words().tolist()
    ratios = tape.uniform(*torch.tensor(crop.ratio).log().tolist()).exp().tolist()
    boxes, at = [], 0
    for height, width in zip(heights.tolist(), widths.tolist()):
        for _ in range(_ATTEMPTS):
            area, ratio, at = height * width * shares[at], ratios[at + 1], at + 2
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= width and 0 < h <= height:
                top, left, at = words[at] % (height - h + 1), words[at + 1] % (width - w + 1), at + 2
                break
        else:
            w = round(height * max(crop.ratio)) if width / height > max(crop.ratio) else width
            h = round(width / min(crop.ratio)) if width / height < min(crop.ratio) else height
            top, left = (height - h) // 2, (width - w) // 2
        boxes.append((top, left, h, w, at))
        at += flips
    return np.array(boxes).T


def draw_views(recipe: Recipe, example: RecordedImage, heights: np.ndarray, widths: np.ndarray) -> View | None:
    """One View whose numbers are arrays. `example` is the first image, recorded the usual way."""
    crop, flip, model, count = recipe.crop, recipe.flip, example.first_view, len(heights)
    flips, resizes = int(flip is not None), hasattr(crop, "scale")
    if len(example.steps) > 1 or model.transposed or (model.method == v.COPY) == resizes:
        return None
    if resizes:
        for each in (8, 2 * _ATTEMPTS + 3):
            tape = _Tape(each * count + 4 * _ATTEMPTS)
            try:
                top, left, height, width, ends = _resized_crops(crop, flips, heights, widths, tape)
                coins = tape.uniform().numpy()[ends]
                break
            except IndexError:  # Many attempts failed, so the short tape ran out.
                tape.use(0)
        rows = Axis.whole(heights).crop(top, height).resize(model.height)  # type: ignore[arg-type]
        columns = Axis.whole(widths).crop(left, width).resize(model.width)  # type: ignore[arg-type]
        is_pil = recipe.crops_pil and example.first_form == PIL
        model = model._replace(down_first=is_pil & pillow_goes_down_first(height, width, model.height, model.width))
    else:
        if np.ptp(heights) or np.ptp(widths):
            return None
        rows, columns = Axis.whole(int(heights[0])), Axis.whole(int(widths[0]))
        each = 2 * (crop is not None) + flips
        tape, ends = _Tape(each * count + 2), each * np.arange(1, count + 1) - flips
        coins = tape.uniform().numpy()[ends]
        if crop is not None:
            left, top, right, bottom = _padding(crop)
            rows, columns, words = rows.pad(top, bottom), columns.pad(left, right), tape.words()
            if rows.size <= model.height or columns.size <= model.width:  # Then fewer numbers are drawn.
                return None
            rows = rows.crop(words[ends - 2] % (rows.size - model.height + 1), model.height)
            columns = columns.crop(words[ends - 1] % (columns.size - model.width + 1), model.width)
    if flip is not None:
        heads, flipped = coins < np.float32(flip.p), columns.flip()
        origin: Any = np.where(heads, flipped.origin, columns.origin)
        columns = columns._replace(origin=origin, step=1 - 2 * heads)
    tape.use(int(ends[-1]) + flips)
    return model.with_axes(rows, columns)


def _padding(crop: Any) -> list[int]:
    """Left, top, right and bottom."""
    if isinstance(crop, v2.RandomCrop):
        left, right, top, bottom = crop.padding or (0, 0, 0, 0)
        return [left, top, right, bottom]
    sides = list(crop.padding) if isinstance(crop.padding, (list, tuple)) else [crop.padding or 0]
    return sides * (4 // len(sides))
