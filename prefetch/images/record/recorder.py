"""Takes an image through a Compose, recording for as long as it can.

Known transforms extend a recorded image. Anything else first has the recorded image computed, by the very calls
that the stock loader would have made, and recording starts again from its result. What reaches
the device is therefore the longest known tail of each sample's own path.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from ..._torch_private import tree_flatten, tree_unflatten
from ...monitor.stats import CPU, HELD, BatchStats
from ..pixels import Pixels, snapshot
from ..recorded import PIL, TENSOR, TV_IMAGE, RecordedImage, trimmed
from . import known
from .stand_ins import LazyImage, recorded_of, stand_in

_TRAVELS_WITH_OTHERS = (
    "masks, boxes, keypoints or other tensors travel with the image and must stay aligned with it; "
    "there is no edit for that yet"
)


def is_image(value: Any) -> bool:
    """Whether a recorded image can start from this."""
    if isinstance(value, Image.Image):
        return value.mode in ("RGB", "L") and min(value.size) > 0
    return (
        type(value) in (torch.Tensor, tv_tensors.Image)
        and value.dtype == torch.uint8
        and value.ndim == 3
        and value.shape[0] in (1, 3)
        and value.numel() > 0
        and value.device.type == "cpu"
    )


def _why_not_an_image(value: Any) -> str:
    if isinstance(value, Image.Image):
        return f'the image has mode {value.mode}; call .convert("RGB") on it first'
    if isinstance(value, np.ndarray):
        return "the image is a NumPy array; put ToPILImage first"
    if isinstance(value, torch.Tensor):
        return f"its input is a {value.dtype} tensor of {value.ndim} dimensions; give it a PIL or uint8 image"
    return f"its input is a {type(value).__name__}; give it a PIL or uint8 image"


def _same_pixels(one: Pixels, other: Pixels) -> bool:
    return np.array_equal(one.read(one.whole), other.read(other.whole))


class Recorder:
    def __init__(self, *, off: str, keep_pil: bool) -> None:
        """`off` is why nothing is to be recorded, or "". With `keep_pil`, `augment=` follows."""
        self.stats = BatchStats()
        self.off = off
        self._keep_pil = keep_pil
        self._depth = 0
        self._pending: list[str] = []  # The transforms in the recorded image that is being recorded.
        self._blame = ""  # Why the last recorded image was given up.
        self._copies: dict[int, Pixels] = {}  # Of this sample's images, by their id.
        self._finished: list[Any] = []

    def enter(self, transform: Any, original: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        """A hooked call: `original(transform, *inputs)`, recorded."""
        stats = self.stats
        started, itemised = time.perf_counter(), stats.itemised()
        self._depth += 1
        try:
            if self.off:
                return self._leave_on_cpu(transform, original, inputs, CPU, self.off)
            if len(inputs) == 1 and isinstance(inputs[0], (Image.Image, torch.Tensor, np.ndarray)):
                return self._record(transform, inputs[0])
            return self._record_among_others(transform, original, inputs)
        finally:
            self._depth -= 1
            if self._depth == 0:
                self._pending.clear()
                self._blame = ""
                stats.transform += time.perf_counter() - started - (stats.itemised() - itemised)

    def _leave_on_cpu(
        self, transform: Any, original: Callable[..., Any], inputs: tuple[Any, ...], where: str, reason: str
    ) -> Any:
        for child in getattr(transform, "transforms", [transform]):
            self.stats.place(_name(child), where, reason)
        off, self.off = self.off, reason
        try:
            return original(transform, *inputs)
        finally:
            self.off = off

    def _record_among_others(self, transform: Any, original: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        """Version 2 takes whole samples, such as (image, label)."""
        leaves, layout = tree_flatten(inputs if len(inputs) > 1 else inputs[0])
        arrays = [at for at, leaf in enumerate(leaves) if isinstance(leaf, (Image.Image, torch.Tensor, np.ndarray))]
        if not arrays and len(inputs) == 1:  # A path, say, which the first transform opens.
            return self._record(transform, inputs[0])
        if len(arrays) != 1:
            return self._leave_on_cpu(transform, original, inputs, HELD, _TRAVELS_WITH_OTHERS)
        if not isinstance(transform, torch.nn.Module) or not known.is_wholly_known(transform):
            reason = "a transform that the device does not know takes the whole sample; pass the image alone"
            return self._leave_on_cpu(transform, original, inputs, HELD, reason)
        leaves[arrays[0]] = self._record(transform, leaves[arrays[0]])
        return tree_unflatten(leaves, layout)

    def _record(self, transform: Any, image: Any) -> Any:
        if hasattr(transform, "transforms"):
            image = known.compose(transform, image)
        else:
            image = self._drive(transform, known.driver_of_hooked(transform), image)
        recorded = recorded_of(image)
        if recorded is None:
            self._flush(self._blame)
            return image
        if recorded.form == PIL and recorded.calls and not self._keep_pil:
            if self._depth > 1:
                return self._compute(image, "its Compose is called by other code and ends in a PIL image")
            return self._compute(image, "the Compose ends in a PIL image; end it with ToTensor")
        return self._finish(recorded)

    def run(self, transform: Any, image: Any) -> Any:
        """`transform(image)`, recorded if it can be."""
        driver = known.driver_of(transform)
        if not isinstance(driver, str):
            if not known.is_container(driver):
                return self._drive(transform, driver, image)
            if driver is not known.compose:
                self._note(_name(transform))
            return driver(transform, image)
        name = _name(transform)
        self.stats.transforms.setdefault(name, set())
        self._blame = f"{name} {driver}"
        result = transform(self._compute(image, self._blame))
        # A preset class that only passes the image to a Compose of its own did no work itself.
        if not any(recorded_of(part) for part in (result if isinstance(result, (list, tuple)) else [result])):
            self.stats.place(name, CPU, f"{name} {driver}")
        return result

    def _note(self, name: str) -> None:
        self._pending.append(name)
        if name not in self.stats.transforms:
            self.stats.transforms[name] = set()

    def _drive(self, transform: Any, driver: known.Driver, image: Any) -> Any:
        self._note(_name(transform))
        if recorded_of(image) is None:
            if isinstance(image, torch.Tensor) and hasattr(image, "compute"):
                image = image.compute()
            if not is_image(image):
                self._flush(self._blame or _why_not_an_image(image))
                return driver(transform, image)
            image = self._start(image)
        result = driver(transform, image)
        if self._pending and recorded_of(result) is None:
            self._blame = f"{_name(transform)} reads the pixels itself; move it first"
            self._flush(self._blame)
        return result

    def give_up(self, image: Any, reason: str) -> Any:
        """The real image, since the transform that is running cannot be recorded."""
        if self._pending:
            self._blame = f"{self._pending[-1]} {reason}"
        return self._compute(image, self._blame)

    def _compute(self, image: Any, reason: str) -> Any:
        recorded = recorded_of(image)
        if recorded is not None:
            self._pending += recorded.names
        self._flush(reason)
        if recorded is None or (
            type(image) is LazyImage and not recorded.calls and isinstance(recorded.origin, Pixels)
        ):
            return image
        return recorded.replay()

    def _flush(self, reason: str) -> None:
        for name in self._pending:
            self.stats.place(name, HELD, reason)
        self._pending.clear()

    def _finish(self, recorded: RecordedImage) -> Any:
        image = stand_in(recorded._replace(names=(*recorded.names, *self._pending)), self.stats)
        self._pending.clear()
        self._finished.append(image)
        return image

    def _start(self, value: Any) -> Any:
        # Several views of one image share a copy, unless the image changed between them.
        source, earlier = snapshot(value), self._copies.get(id(value))
        if earlier is not None and _same_pixels(earlier, source):
            source = earlier
        self._copies[id(value)] = source
        form = PIL if isinstance(value, Image.Image) else TENSOR if type(value) is torch.Tensor else TV_IMAGE
        return stand_in(RecordedImage.of(source, form, source.channels, source.height, source.width))

    def end_sample(self) -> None:
        """Let go of pixels that no view reads, so that a batch of large photos stays small."""
        images = [image for image in self._finished if recorded_of(image) is not None]
        for image, recorded in zip(images, trimmed([image.recorded for image in images])):
            image.recorded = recorded
        self._finished.clear()
        self._copies.clear()


def _name(transform: Any) -> str:
    return getattr(transform, "__name__", type(transform).__name__)
