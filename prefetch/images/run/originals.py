"""No original outlives its need. A recorded image may not keep much more memory alive than the stock result would.

It lets go of what lies outside its window. If that is not enough, its first steps are done now.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torchvision.transforms.functional import pil_to_tensor

from ..model.recorded import PIL, TENSOR, Call, Calls, RecordedImage, Steps, windows_of
from ..model.source import ImageSource
from ..model.view import Window
from ..sources.memory import InMemory, KnownWindow
from .stock import has_kept_start, is_needed_again, stock_pixels, stock_result


class Allowance(NamedTuple):
    times: float  # The bytes of the stock results.
    more: int
    spares_the_devices: bool  # Whether a source that is meant to reach the device as it is may be of any size.

    def of(self, size: int) -> float:
        return self.times * size + self.more


# The stock loader holds each result twice, in its sample and in the batch.
IN_A_BATCH = Allowance(2.5, 32 << 10, True)
# In a shuffle buffer, or in the dataset.
FOR_LONGER = Allowance(1.25, 4 << 10, False)


def too_heavy(images: Sequence[RecordedImage], allowance: Allowance) -> dict[ImageSource, float]:
    """The sources that hold more than is allowed for these images, each with the bytes that are."""
    if all(image.source.held <= allowance.of(image.size) for image in images):
        return {}
    sizes = Counter[ImageSource]()
    for image in {(id(image.source), id(image.calls)): image for image in images}.values():
        sizes[image.source] += image.size
    return {
        source: allowance.of(size)
        for source, size in sizes.items()
        if source.held > allowance.of(size) and not (allowance.spares_the_devices and source.is_for_the_device)
    }


class Lightener:
    """Gives equal values that hold less, for the images of one source."""

    def __init__(self, images: Sequence[RecordedImage], allowed: float) -> None:
        ((source, self._window),) = windows_of(images).items()
        self._allowed = allowed
        self._half_done = {id(image) for image in images if has_kept_start(image)}
        self._starts: dict[int, tuple[object, RecordedImage | None]] = {}
        self._part: ImageSource | None = None
        source.expect(self._window)
        if self._window.height * self._window.width * source.channels <= allowed:
            pixels = source.read(self._window)
            self._part = KnownWindow(source.height, source.width, self._window, pixels.copy("K"))
        # If one has to be computed, its steps are not done a second time for the others.
        self._restarts = self._part is None and all(map(self._way_to, images))

    def __call__(self, image: RecordedImage) -> RecordedImage | None:
        """None if there is no such value, and the image has to be computed."""
        if id(image) in self._half_done:
            return None
        if self._part is not None:
            return _on_part(image, self._part, self._window)
        return self._restarted(image) if self._restarts else None

    def _way_to(self, image: RecordedImage) -> list[RecordedImage]:
        """Its values back to the first small one whose steps no later call has changed, if there is one.

        If others branch off later on, it ends there, so that they share all that is computed.
        """
        way = [image]
        while (earlier := way[-1].parent) is not None and _starts_with(way[-1].steps, earlier.steps):
            way.append(earlier)
        starts = [at for at, earlier in enumerate(way) if self._can_start(earlier)]
        return way[: 1 + next((at for at in starts if is_needed_again(way[at])), starts[-1])] if starts else []

    def _restarted(self, image: RecordedImage) -> RecordedImage | None:
        *way, done = self._way_to(image)
        if id(done.calls) not in self._starts:
            self._starts[id(done.calls)] = done.calls, _computed(done)
        if (start := self._starts[id(done.calls)][1]) is None:
            return None
        result, count = done._replace(**{name: getattr(start, name) for name in _ORIGIN}), len(done.steps)
        before = done
        for later in reversed(way):
            calls = Calls((*start.calls, *later.calls[len(done.calls) :]))
            calls.work = getattr(later.calls, "work", 0) - getattr(done.calls, "work", 0)
            result = later._replace(
                source=start.source,
                first_form=start.first_form,
                steps=result.steps if later.steps is before.steps else (*start.steps, *later.steps[count:]),
                floats_from=None if later.floats_from is None else later.floats_from - count + 1,
                calls=calls,
                parent=result,
            )
            before = later
        return result

    def _can_start(self, image: RecordedImage) -> bool:
        is_bytes = image.is_raw and not (image.in_floats or image.erasures or image.has_value_padding)
        return is_bytes and image.size <= self._allowed


_ORIGIN = ("source", "first_form", "steps", "calls", "parent")


def _starts_with(steps: Steps, start: Steps) -> bool:
    return len(steps) >= len(start) and all(one is other for one, other in zip(steps, start))


def _computed(image: RecordedImage) -> RecordedImage | None:
    """The same image with no work left, or None for a tensor whose strides could not be given again."""
    if image.form == PIL:
        pixels = stock_pixels(image)
        return RecordedImage.of(InMemory(pixels if image.calls else pixels.copy()), PIL)
    tensor = stock_result(image, is_only_read=True).as_subclass(torch.Tensor)
    pixels = np.array(tensor.numpy().transpose(1, 2, 0), order="K")
    if tensor.stride() == (1, image.width * image.channels, image.channels):
        return RecordedImage.of(InMemory(pixels), PIL).followed_by(Call(pil_to_tensor, (), {}))
    is_dense = tensor.stride() == (image.height * image.width, image.width, 1)
    return RecordedImage.of(InMemory(pixels), TENSOR) if is_dense else None


def _on_part(image: RecordedImage, part: ImageSource, window: Window) -> RecordedImage:
    """A later step never reads more of the source than the image before it did, so this can still be extended."""
    parent = image.parent
    is_within = parent is not None and parent.first_view.window().union(window) == window
    return image._replace(source=part, parent=_on_part(parent, part, window) if parent and is_within else None)
