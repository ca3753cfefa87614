"""A quick way through the usual start of a Compose: RandomResizedCrop, perhaps a flip, and then any conversions.

Now and then one image goes through these steps as they are, and the next get the same recorded calls with a crop and
a flip of their own. Those come from draws.py, and are used only if they have just matched the transforms' own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from PIL import Image

from ...explain.notes import Names
from ...model import ledger
from ...model.recorded import PIL, Call, Calls, RecordedImage, RecordedTensor
from ...model.shortcut import Shortcut
from ...model.source import ImageSource
from ...model.unhooked import Unhooked
from ...model.view import COPY, View
from ..pillow.lazy_images import ImageRecording, image_recording, lazy_image_for
from ..pillow.methods import live_image_recording
from ..recorder import Recorder
from ..tensor.lazy_tensors import lazy_tensor, tensor_recording
from . import draws

# A dataset that makes a new Compose for each sample gains nothing, and should lose little.
_MOST_RECIPES = 16

# What the recorder's `recipes` hold where they have no Recipe.
_SEEN_ONCE, _NOT_USUAL = object(), object()
_NO_SOURCE = ImageSource()


def _is_ordinary(step: Any) -> bool:
    """Whether all that it does follows from settings whose changes can be seen."""
    has_arrays = any(isinstance(value, (torch.Tensor, np.ndarray)) for value in vars(step).values())
    return draws.SkippedSteps([step]).are_stock() and not (has_arrays and type(step) in draws.CONVERSIONS)


def _usual_steps(transforms: list[Any]) -> list[Any]:
    crop, count = transforms[0], 1 + (len(transforms) > 1 and type(transforms[1]) in draws.FLIPS)
    if not min(crop.ratio) <= 1 <= max(crop.ratio):  # A thin image may then be cropped to nothing.
        return []
    conversions = itertools.takewhile(lambda step: type(step) in draws.CONVERSIONS, transforms[count:])
    return list(itertools.takewhile(_is_ordinary, [*transforms[:count], *conversions]))


def resized_crop(image: Image.Image, box: draws.Box, resize: Call, flips: bool) -> Image.Image:
    """What is replayed in the place of the crop and the flip."""
    top, left, height, width = box
    image = resize(image.crop((left, top, left + width, top + height)))
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flips else image


class _Example(NamedTuple):
    """What the steps made of one image."""

    values: list[RecordedImage]  # After the flip, and after each recorded conversion.
    resize: Call
    tensor: RecordedTensor | None
    names: Names


class Recipe:
    def __init__(self, steps: list[Any], example: _Example) -> None:
        self.steps, self._example = steps, example
        self._settings = [{name: _copy(value) for name, value in vars(step).items()} for step in steps]
        self._like = example.values[0].first_view
        self._chance = draws.chance_of(steps[1]) if len(steps) > 1 and type(steps[1]) in draws.FLIPS else None
        self._defaults = example.resize.function.__defaults__
        self._numbers, self._skipped = draws.Live(steps[0]), draws.SkippedSteps(steps)

    def is_current(self, transforms: list[Any]) -> bool:
        """A dataset may change its transforms between any two samples."""
        if not self._skipped.are_still_stock() or torch.get_default_dtype() is not torch.float32:
            return False
        if self._example.resize.function.__defaults__ != self._defaults:
            return False
        try:
            return transforms[: len(self.steps)] == self.steps and list(map(vars, self.steps)) == self._settings
        except (RuntimeError, ValueError):  # A setting has become an array.
            return False

    def agrees(self, before: RecordedImage, generator: torch.Generator, shortcut: Shortcut) -> bool:
        """Whether `generator`, as it was before the example, leads to the example and to the present state."""
        crop, numbers = self.steps[0], self._numbers
        view, _ = self._drawn(before, draws.Live(crop, generator))
        is_same = all(value.steps == (view,) for value in self._example.values)
        shortcut.judge(
            "" if is_same and torch.equal(generator.get_state(), torch.get_rng_state()) else draws.OTHER_DRAWS
        )
        return shortcut.allows((type(crop).__module__, numbers.scale, numbers.ratio), lambda: draws.box_fault(crop))

    def _drawn(self, before: RecordedImage, numbers: draws.Live) -> tuple[View, Call]:
        box = numbers.box(before.source.height, before.source.width)
        flips = self._chance is not None and numbers.coin() < self._chance
        view = draws.resized_view(box, flips, self._like, by_pillow=True)
        return view, Call(resized_crop, (box, self._example.resize, flips), {})

    def apply(self, image: Image.Image, recorded: RecordedImage) -> Image.Image | torch.Tensor:
        view, call = self._drawn(recorded, self._numbers)
        values, _, tensor, names = self._example
        source, steps = recorded.source, (view,)
        for at, value in enumerate(values):
            calls = Calls((*recorded.calls, value.calls[-1] if at else call))
            calls.work = cast(Calls, value.calls).work
            recorded = value.alike(source, steps, calls, recorded)
        ledger.save(calls.work)
        if tensor is None:
            return lazy_image_for(ImageRecording(recorded, names), image)
        return lazy_tensor(tensor._replace(rows=[recorded]), names)


def _copy(value: Any) -> Any:
    return value.copy() if type(value) in (list, dict) else value


def _example_of(result: Any, before: RecordedImage) -> _Example | None:
    recording = tensor_recording(result) or image_recording(result)
    if recording is None or len(values := recording.images()) != 1:
        return None
    while values[0].form != PIL and values[0].parent is not None:
        values.insert(0, values[0].parent)
    first = values[0]
    resizes = [call for call in first.calls[len(before.calls) :] if call.name == "resize"]
    if first.form != PIL or first.source is not before.source or len(resizes) != 1 or first.first_view.method == COPY:
        return None
    tensor = recording.recorded if isinstance(recording.recorded, RecordedTensor) else None
    values = [value.alike(_NO_SOURCE, value.steps, value.calls, None) for value in values]  # It outlives its sample.
    return _Example(values, resizes[0], tensor and tensor._replace(rows=()), recording.names)


def _is_usual(recorded: RecordedImage) -> bool:
    """Whether it is a whole image that is cropped and resized with no special case."""
    source = recorded.source
    pixels = source.height * source.width
    is_whole = recorded.steps == (View.whole(source.height, source.width),)
    return is_whole and pixels <= (Image.MAX_IMAGE_PIXELS or pixels)


def start(recorder: Recorder, transforms: Any, image: Any, run: Callable[[Any, Any], Any]) -> tuple[Any, int]:
    """The image after the first so many steps, which may be none. `run(step, image)` takes a step as it is."""
    if type(transforms) is not list or not transforms or type(transforms[0]) not in draws.RESIZED_CROPS:
        return image, 0
    # A file that is not loaded yet may be damaged, and would raise only after the crop's draws.
    recording = live_image_recording(recorder, image) if image_recording(image) else None
    if recording is None or not recorder.settings.draws.is_on or not _is_usual(before := recording.recorded):
        return image, 0
    # An example holds for images that differ from it only in their pixels, size and calls.
    key = (transforms[0], recording.names, before.alike(_NO_SOURCE, (), (), None))
    known = recorder.recipes
    recipe = known.get(key)
    if isinstance(recipe, Recipe) and recipe.is_current(transforms):
        return recipe.apply(image, before), len(recipe.steps)
    if recipe is not _SEEN_ONCE:
        if recipe is None and len(known) < _MOST_RECIPES:
            known[key] = _SEEN_ONCE
        return image, 0
    steps, generator = _usual_steps(transforms), draws.copy_of_generator()
    known[key] = _NOT_USUAL
    for step in steps:
        image = run(step, image)
    example = _example_of(image, before) if steps and torch.get_default_dtype() == torch.float32 else None
    if example is not None:
        with Unhooked():
            recipe = Recipe(steps, example)
            known[key] = recipe if recipe.agrees(before, generator, recorder.settings.draws) else _NOT_USUAL
    return image, len(steps)
