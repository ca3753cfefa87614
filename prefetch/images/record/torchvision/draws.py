"""Makes the random draws of torchvision's crops and flips, from the same numbers of torch's generator.

Once a worker no longer decodes, the transforms' own Python is most of its time. The numbers come in one of two ways.
`Live` draws each when it is needed, so the user's code may draw in between. `Tape` reads a whole batch's at once,
which pays for small images. Whoever uses either compares its first results with the transforms' own.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from ...._stock_code import stock_code
from ...._torch_private import has_hooks
from ..._private import V2_MAKE_PARAMS, log_ratio_of
from ...model.view import COPY, Axis, View
from ...ops.geometry import pillow_goes_down_first
from ..recorder import CALLED_INSTEAD

RESIZED_CROPS = (v1.RandomResizedCrop, v2.RandomResizedCrop)
PLAIN_CROPS = (v1.RandomCrop, v2.RandomCrop)
FLIPS = (v1.RandomHorizontalFlip, v2.RandomHorizontalFlip)
# These draw nothing, and leave each pixel where it is.
CONVERSIONS = {
    *(v1.ToTensor, v1.PILToTensor, v1.ConvertImageDtype, v1.Normalize),
    *(v2.ToTensor, v2.PILToTensor, v2.ConvertImageDtype, v2.Normalize, v2.ToImage, v2.ToDtype, v2.ToPureTensor),
}
OTHER_DRAWS = "our crops and flips differ from those that the transforms draw"

_ATTEMPTS = 10  # RandomResizedCrop's, of two numbers each.

Box = tuple[int, int, int, int]  # Top, left, height, width.


class SkippedSteps:
    """Transforms that are not called for every image, and Pillow's methods, which version 2 reaches through a table."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self._steps = steps
        calls = [(kind, "__call__", "forward") for kind in map(type, steps)]
        self._code = stock_code(*calls, (Image.Image, "crop", "resize", "transpose"), *CALLED_INSTEAD)
        self._modules = [step for step in steps if isinstance(step, torch.nn.Module)]

    def are_stock(self) -> bool:
        return not self._code.replaced() and not any(map(self._code.is_changed_on, self._steps))

    def are_still_stock(self) -> bool:
        """Quicker, for a caller who knows that their attributes have not changed."""
        return not self._code.replaced() and not any(map(has_hooks, self._modules))


class _Numbers:
    """What a RandomResizedCrop with these settings draws."""

    def __init__(self, crop: Any) -> None:
        self.scale, self.ratio = tuple(crop.scale), tuple(crop.ratio)
        self._log_ratio = log_ratio_of(crop)

    def attempt(self) -> tuple[float, float]:
        """A share of the area, and an aspect ratio."""
        raise NotImplementedError

    def corner(self, rows: int, columns: int) -> tuple[int, int]:
        """One number below each of these."""
        raise NotImplementedError

    def box(self, height: int, width: int) -> Box:
        for _ in range(_ATTEMPTS):
            share, ratio = self.attempt()
            area = height * width * share
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= width and 0 < h <= height:
                top, left = self.corner(height - h + 1, width - w + 1)
                return top, left, h, w
        w = round(height * max(self.ratio)) if width / height > max(self.ratio) else width
        h = round(width / min(self.ratio)) if width / height < min(self.ratio) else height
        return (height - h) // 2, (width - w) // 2, h, w


class Live(_Numbers):
    """The transforms' own calls to the generator, into tensors that are made once."""

    def __init__(self, crop: Any, generator: torch.Generator | None = None) -> None:
        super().__init__(crop)
        real, whole = torch.empty(1, device="cpu"), torch.empty(1, dtype=torch.int64, device="cpu")
        self._uniform = functools.partial(real.uniform_, generator=generator)
        self._below = functools.partial(whole.random_, 0, generator=generator)

    def attempt(self) -> tuple[float, float]:
        return self._uniform(*self.scale).item(), self._uniform(*self._log_ratio).exp_().item()

    def corner(self, rows: int, columns: int) -> tuple[int, int]:
        return int(self._below(rows).item()), int(self._below(columns).item())

    def coin(self) -> float:
        return self._uniform().item()


class Tape:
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
        """Leaves the generator after so many."""
        self._rewound(count, torch.int32).random_()


class _FromTape(_Numbers):
    def __init__(self, crop: Any, tape: Tape) -> None:
        super().__init__(crop)
        self._shares, self._words = tape.uniform(*self.scale).tolist(), tape.words().tolist()
        self._ratios = tape.uniform(*self._log_ratio).exp().tolist()
        self._at = 0

    def attempt(self) -> tuple[float, float]:
        at = self._at = self._at + 2
        return self._shares[at - 2], self._ratios[at - 1]

    def corner(self, rows: int, columns: int) -> tuple[int, int]:
        at = self._at = self._at + 2
        return self._words[at - 2] % rows, self._words[at - 1] % columns

    def boxes(self, heights: np.ndarray, widths: np.ndarray, flips: int) -> np.ndarray:
        """Rows of top, left, height, width, and where on the tape the number after the box is."""
        boxes = []
        for height, width in zip(heights.tolist(), widths.tolist()):
            boxes.append((*self.box(height, width), self._at))
            self._at += flips
        return np.array(boxes).T


def chance_of(flip: Any) -> float:
    """torch compares a draw with it in the draw's own precision."""
    return float(np.float32(flip.p))


def resized_view(box: Any, is_flipped: Any, like: View, *, by_pillow: bool) -> View:
    """Of a whole image, with the size and filter of `like`. The numbers are ints, or arrays with one for each image."""
    (top, left, height, width), down, across = box, like.height, like.width
    rows = Axis(top, 1, height, down, 0, down, 0, 1, down)
    columns = Axis(left, 1, width, across, 0, across, (across - 1) * is_flipped, 1 - 2 * is_flipped, across)
    return View(rows, columns, like.method, by_pillow and pillow_goes_down_first(height, width, down, across))


def draw_views(
    crop: Any, flip: Any, like: View, heights: np.ndarray, widths: np.ndarray, *, by_pillow: bool
) -> View | None:
    """A whole batch's, as one View whose numbers are arrays. The crop and the flip may each be None.

    `like` is what they made of its first image. For None, the generator is left in any state.
    """
    resizes = type(crop) in RESIZED_CROPS
    if like.transposed or (like.method == COPY) == resizes:
        return None
    if resizes:
        return _resized_views(crop, flip, like, heights, widths, by_pillow)
    return None if np.ptp(heights) or np.ptp(widths) else _plain_views(crop, flip, like, heights, widths)


def _heads(tape: Tape, places: np.ndarray, flip: Any) -> Any:
    """Which images are flipped, by the numbers at these places. That is the tape's last use."""
    heads = flip is not None and tape.uniform().numpy()[places] < chance_of(flip)
    tape.use(int(places[-1]) + (flip is not None))
    return heads


def _resized_views(
    crop: Any, flip: Any, like: View, heights: np.ndarray, widths: np.ndarray, by_pillow: bool
) -> View | None:
    for each in (8, 2 * _ATTEMPTS + 3):
        tape = Tape(each * len(heights) + 4 * _ATTEMPTS)
        try:
            *box, ends = _FromTape(crop, tape).boxes(heights, widths, flip is not None)
            return resized_view(box, _heads(tape, ends, flip), like, by_pillow=by_pillow)
        except IndexError:  # Many attempts failed, so the short tape ran out.
            tape.use(0)
    return None


def _plain_views(crop: Any, flip: Any, like: View, heights: np.ndarray, widths: np.ndarray) -> View | None:
    rows, columns = Axis.whole(int(heights[0])), Axis.whole(int(widths[0]))
    count, flips = len(heights), int(flip is not None)
    each = 2 * (crop is not None) + flips
    tape, ends = Tape(each * count + 2), each * np.arange(1, count + 1) - flips
    if crop is not None:
        left, top, right, bottom = _padding(crop)
        rows, columns, words = rows.pad(top, bottom), columns.pad(left, right), tape.words()
        if rows.size <= like.height or columns.size <= like.width:  # Then fewer numbers are drawn.
            return None
        rows = rows.crop(words[ends - 2] % (rows.size - like.height + 1), like.height)
        columns = columns.crop(words[ends - 1] % (columns.size - like.width + 1), like.width)
    heads = _heads(tape, ends, flip)
    return like.with_axes(
        rows, columns._replace(origin=columns.origin + (columns.size - 1) * heads, step=1 - 2 * heads)
    )


def _padding(crop: Any) -> list[int]:
    """Left, top, right and bottom."""
    if isinstance(crop, v2.RandomCrop):
        left, right, top, bottom = crop.padding or (0, 0, 0, 0)
        return [left, top, right, bottom]
    sides = list(crop.padding) if isinstance(crop.padding, (list, tuple)) else [crop.padding or 0]
    return sides * (4 // len(sides))


def copy_of_generator() -> torch.Generator:
    generator = torch.Generator()
    generator.set_state(torch.get_rng_state())
    return generator


def box_fault(crop: Any) -> str:
    """Compares boxes on sizes that a first batch seldom has, such as those that no attempt fits."""
    start, ours = torch.get_rng_state(), Live(crop, copy_of_generator())
    try:
        for height, width in itertools.product((3, 50, 333, 4001), repeat=2):
            image = torch.empty(1, height, width, device="meta")
            is_v2 = isinstance(crop, v2.Transform)
            if is_v2:
                theirs = getattr(crop, V2_MAKE_PARAMS)([image]).values()
            else:
                theirs = crop.get_params(image, crop.scale, crop.ratio)
            if tuple(theirs) != ours.box(height, width):
                return OTHER_DRAWS
        return ""
    finally:
        torch.set_rng_state(start)
