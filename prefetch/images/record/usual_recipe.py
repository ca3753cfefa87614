"""A quick way through the usual start of a Compose: RandomResizedCrop, perhaps a flip, and then any conversions.

Once a worker no longer decodes, most of its time goes to the Python in these few steps. So in each batch one image goes
through them as they are, and the rest get the same recorded calls with a crop and a flip of their own. These come from
the same draws of torch's generator, and are used only if they have just matched the transforms' own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from ..ops.geometry import pillow_goes_down_first
from ..recorded import PIL, Call, RecordedImage, RecordedTensor
from ..view import COPY, Axis, View, is_oversized
from . import pillow_calls, pillow_images, stand_ins
from .active import Suspended
from .crop_draws import Box, CropDraws, copy_of_generator, crops_alike
from .pillow_images import ImageHandle
from .recorder import Names, Recorder

_CROPS = (v1.RandomResizedCrop, v2.RandomResizedCrop)
_FLIPS = (v1.RandomHorizontalFlip, v2.RandomHorizontalFlip)
_CONVERSIONS = {
    *(v1.ToTensor, v1.PILToTensor, v1.ConvertImageDtype, v1.Normalize),
    *(v2.ToTensor, v2.PILToTensor, v2.ConvertImageDtype, v2.Normalize, v2.ToImage, v2.ToDtype, v2.ToPureTensor),
}
# A dataset that makes a new Compose for each sample gains nothing, and should lose little.
_MOST_RECIPES = 16

# What Recorder.recipes holds where it has no Recipe.
_SEEN_ONCE, _NOT_USUAL = object(), object()


def _is_ordinary(step: Any) -> bool:
    """Whether all that it does follows from settings whose changes can be seen."""
    settings = vars(step)
    if any(callable(value) or (name.endswith("_hooks") and value) for name, value in settings.items()):
        return False
    if type(step) in _CONVERSIONS:
        return not any(isinstance(value, (torch.Tensor, np.ndarray)) for value in settings.values())
    methods = filter(callable, vars(type(step)).values())
    return all(getattr(method, "__module__", "").startswith("torchvision.") for method in methods)


def _usual_steps(transforms: list[Any]) -> list[Any]:
    count = 1 + (len(transforms) > 1 and type(transforms[1]) in _FLIPS)
    steps = [*transforms[:count], *itertools.takewhile(lambda step: type(step) in _CONVERSIONS, transforms[count:])]
    return list(itertools.takewhile(_is_ordinary, steps))


def resized_crop(image: Image.Image, box: Box, resize: Call, flips: bool) -> Image.Image:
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
        crop, after = steps[0], example.values[0]
        self._size, self._method = (after.height, after.width), after.first_view.method
        # torch compares a draw with the chance in the draw's own precision.
        self._chance = float(np.float32(steps[1].p)) if len(steps) > 1 and type(steps[1]) in _FLIPS else None
        self._draws = CropDraws(tuple(crop.scale), tuple(crop.ratio), None)

    def is_current(self, transforms: list[Any]) -> bool:
        """A dataset may change its transforms between any two samples."""
        try:
            return transforms[: len(self.steps)] == self.steps and list(map(vars, self.steps)) == self._settings
        except (RuntimeError, ValueError):  # A setting has become an array.
            return False

    def agrees(self, source: RecordedImage, generator: torch.Generator) -> bool:
        """Whether `generator`, as it was before the example, leads to the example and to the present state."""
        scale, ratio = tuple(self.steps[0].scale), tuple(self.steps[0].ratio)
        view, _ = self._drawn(source, CropDraws(scale, ratio, generator))
        return (
            min(ratio) <= 1 <= max(ratio)  # Otherwise a thin image may be cropped to nothing.
            and all(value.steps == (view,) for value in self._example.values)
            and torch.equal(generator.get_state(), torch.get_rng_state())
            and crops_alike(type(self.steps[0]) is v2.RandomResizedCrop, scale, ratio)
        )

    def _drawn(self, source: RecordedImage, draws: CropDraws) -> tuple[View, Call]:
        rows, columns = source.first_view[:2]
        box = top, left, height, width = draws.box(rows.size, columns.size)
        flips = self._chance is not None and draws.coin() < self._chance
        if (height, width) == self._size:
            view = View(rows.crop(top, height), columns.crop(left, width))
            view = view.with_axes(view.rows, view.columns.flip()) if flips else view
        else:
            down, across = self._size
            rows = Axis(top, 1, height, down, 0, down, 0, 1, down)
            columns = Axis(left, 1, width, across, 0, across, *((across - 1, -1) if flips else (0, 1)), across)
            view = View(rows, columns, self._method, pillow_goes_down_first(height, width, down, across))
        return view, Call(resized_crop, (box, self._example.resize, flips), {})

    def apply(self, image: Image.Image, source: RecordedImage) -> Any:
        view, call = self._drawn(source, self._draws)
        values, _, tensor, names = self._example
        recorded, origin, steps = source, source.origin, (view,)
        for at, value in enumerate(values):
            calls = (*recorded.calls, value.calls[-1] if at else call)
            recorded = RecordedImage._make((origin, *value[1:4], steps, *value[5:-2], calls, recorded))
        if tensor is None:
            return pillow_images.stand_in_for(ImageHandle(recorded, names), image)
        return stand_ins.deferred(tensor._replace(rows=[recorded]), names)


def _copy(value: Any) -> Any:
    return value.copy() if type(value) in (list, dict) else value


def _example_of(result: Any, source: RecordedImage) -> _Example | None:
    handle = stand_ins.handle_of(result) or pillow_images.handle_of(result)
    if handle is None or len(values := handle.images()) != 1:
        return None
    while values[0].form != PIL and values[0].parent is not None:
        values.insert(0, values[0].parent)
    first = values[0]
    resizes = [call for call in first.calls[len(source.calls) :] if call.function.__name__ == "resize"]
    if first.form != PIL or first.origin is not source.origin or len(resizes) != 1 or first.first_view.method == COPY:
        return None
    tensor = handle.recorded if isinstance(handle.recorded, RecordedTensor) else None
    return _Example(values, resizes[0], tensor, handle.names)


def _is_usual(source: RecordedImage) -> bool:
    """Whether it is a whole image that is cropped and resized with no special case."""
    origin = source.origin
    pixels = origin.height * origin.width
    return (
        source.steps == (View.whole(origin.height, origin.width),)
        and pixels <= (Image.MAX_IMAGE_PIXELS or pixels)
        and not (origin.held and is_oversized(pixels, 0))
    )


def start(recorder: Recorder, transforms: Any, image: Any, run: Callable[[Any, Any], Any]) -> tuple[Any, int]:
    """The image after the first so many steps, which may be none. `run(step, image)` takes a step as it is."""
    if type(transforms) is not list or not transforms or type(transforms[0]) not in _CROPS:
        return image, 0
    # A file that is not loaded yet may be damaged, and would raise only after the crop's draws.
    handle = pillow_calls.lazy_handle(recorder, image) if pillow_images.handle_of(image) else None
    if handle is None or not _is_usual(source := handle.recorded):
        return image, 0
    # An example holds for images that differ from it only in their pixels, size and calls.
    key, known = (transforms[0], handle.names, *source[1:4], *source[5:-2]), recorder.recipes
    recipe = known.get(key)
    if isinstance(recipe, Recipe) and recipe.is_current(transforms):
        return recipe.apply(image, source), len(recipe.steps)
    if recipe is not _SEEN_ONCE:
        if recipe is None and len(known) < _MOST_RECIPES:
            known[key] = _SEEN_ONCE
        return image, 0
    steps, generator = _usual_steps(transforms), copy_of_generator()
    known[key] = _NOT_USUAL
    for step in steps:
        image = run(step, image)
    example = _example_of(image, source) if steps and torch.get_default_dtype() == torch.float32 else None
    if example is not None:
        with Suspended():
            recipe = Recipe(steps, example)
            known[key] = recipe if recipe.agrees(source, generator) else _NOT_USUAL
    return image, len(steps)
