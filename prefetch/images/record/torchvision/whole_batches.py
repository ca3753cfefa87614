"""A whole batch of decoded images with a usual recipe, recorded without running a transform for each sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from ....datasets.known import has_stock_collate
from ...model import ledger
from ...model.recorded import PIL, RecordedImage, RecordedTensor, WholeBatch
from ...model.shortcut import Shortcut
from ...model.source import SourceBatch
from ...model.view import View
from ..tensor.lazy_tensors import lazy_tensor, recorded_of
from . import draws
from .datasets import KnownDataset

_CHECKED_SAMPLES = 16
_A_BATCH, _AN_IMAGE = 300e3, 10e3  # For the ledger.


class _Recipe(NamedTuple):
    crop: Any
    flip: Any
    crops_first: bool


def _recipe_of(transform: Any) -> _Recipe | None:
    """An optional random crop, then an optional flip, among conversions."""
    steps = list(transform.transforms) if type(transform) in (v1.Compose, v2.Compose) else [transform]
    moving = [step for step in steps if type(step) not in draws.CONVERSIONS]
    crop = moving.pop(0) if moving and type(moving[0]) in (*draws.RESIZED_CROPS, *draws.PLAIN_CROPS) else None
    flip = moving.pop(0) if moving and type(moving[0]) in draws.FLIPS else None
    if moving or getattr(crop, "pad_if_needed", False) or torch.get_default_dtype() != torch.float32:
        return None
    is_stock = draws.SkippedSteps([transform, *steps]).are_stock() and has_stock_collate()
    return _Recipe(crop, flip, steps[0] is crop) if is_stock else None


class WholeBatches:
    def __init__(self, dataset: KnownDataset, shortcut: Shortcut, is_taken: Callable[[RecordedImage], bool]) -> None:
        """`is_taken` says whether the back end takes a WholeBatch of such images."""
        self._dataset, self._shortcut, self._is_taken = dataset, shortcut, is_taken
        self._checked: _Recipe | None = None

    def make(self, indices: Sequence[int]) -> Any:
        """The collated batch, or None with the generator untouched."""
        found = self._dataset.rows_of(indices) if self._shortcut.is_on else None
        recipe = found and _recipe_of(getattr(found[0], "transform", None))
        samples = found and recipe and self._dataset.all_at_once(*found)
        if recipe is None or samples is None:
            return None
        (sources, targets), start = samples, torch.get_rng_state()
        first = self._recorded(indices[0])
        views = None if first is None else self._views(recipe, first, indices, sources, start)
        if first is None or views is None:
            torch.set_rng_state(start)
            return None
        rows = WholeBatch(first, views, sources)
        ledger.save(len(rows) * (getattr(first.calls, "work", 0) - _AN_IMAGE) - _A_BATCH)
        return [lazy_tensor(RecordedTensor((len(rows), *first.shape), first.levels.dtype, rows)), targets]

    def _recorded(self, index: int) -> RecordedImage | None:
        return recorded_of(self._dataset[index][0])

    def _views(
        self, recipe: _Recipe, first: RecordedImage, indices: Sequence[int], sources: SourceBatch, start: torch.Tensor
    ) -> View | None:
        """From the generator's state at the `start`. They rest on how torch turns its words into numbers."""
        if first.form == PIL or first.erasures or len(first.steps) > 1 or not self._is_taken(first):
            return None

        def draw(count: int) -> View | None:
            torch.set_rng_state(start)
            sizes = sources.heights[:count], sources.widths[:count]
            by_pillow = recipe.crops_first and first.first_form == PIL
            return draws.draw_views(recipe.crop, recipe.flip, first.first_view, *sizes, by_pillow=by_pillow)

        if recipe != self._checked:
            some = indices[:_CHECKED_SAMPLES]
            if (ours := draw(len(some))) is None:
                return None
            self._shortcut.judge("" if self._agrees(ours, some, start) else draws.OTHER_DRAWS)
            self._checked = recipe
        return draw(len(indices)) if self._shortcut.is_on else None

    def _agrees(self, views: View, indices: Sequence[int], start: torch.Tensor) -> bool:
        end = torch.get_rng_state()
        torch.set_rng_state(start)
        images = [*map(self._recorded, indices)]
        # An image that needs no resize is described differently.
        return torch.equal(torch.get_rng_state(), end) and all(
            image is None or image.first_view.method != view.method or image.first_view == view
            for image, view in zip(images, views.each(len(images)))
        )
