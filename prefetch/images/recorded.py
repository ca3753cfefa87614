"""An image that is not computed yet: a source, and what was done to it.

A recorded image says the same thing twice. `steps`, `levels` and `erasures` are for the device. `calls`
are the torchvision calls that they stand for, which give the stock result if code on the CPU
turns out to need the pixels.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from .levels import RAW, Levels
from .pixels import Pixels, PixelsInMemory
from .view import View

PIL, TENSOR, TV_IMAGE = range(3)


class Unsupported(Exception):
    """The device cannot do this call. The message completes "<transform> ..."."""


class Step(NamedTuple):
    """One pass over an image by the kernel or reference called `op`."""

    op: str
    height: int
    width: int
    parameters: tuple[float, ...]


class Erasure(NamedTuple):
    top: int
    left: int
    height: int
    width: int
    values: torch.Tensor  # channels x 1 x 1, or channels x height x width


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, image: Any) -> Any:
        return self.function(image, *self.args, **self.kwargs)


@dataclass(slots=True)
class RecordedImage:
    # The user's own image until the Compose ends. After that their code may change it.
    origin: Pixels | Image.Image | torch.Tensor
    first_form: int
    form: int
    channels: int
    steps: tuple[View | Step, ...]  # The first is always a View.
    levels: Levels
    erasures: tuple[Erasure, ...] = ()
    calls: tuple[Call, ...] = ()
    names: tuple[str, ...] = ()  # Of the transforms that made the calls.

    @staticmethod
    def of(origin: Any, form: int, channels: int, height: int, width: int) -> RecordedImage:
        return RecordedImage(origin, form, form, channels, (View.whole(height, width),), RAW[channels])

    @property
    def height(self) -> int:
        return self.steps[-1].height

    @property
    def width(self) -> int:
        return self.steps[-1].width

    @property
    def first_view(self) -> View:
        return self.steps[0]  # type: ignore[return-value]

    @property
    def is_raw(self) -> bool:
        return self.levels is RAW[self.channels]

    def followed_by(self, *calls: Call) -> RecordedImage:
        return RecordedImage(
            self.origin,
            self.first_form,
            self.form,
            self.channels,
            self.steps,
            self.levels,
            self.erasures,
            self.calls + calls,
            self.names,
        )

    def _replace(self, **changes: Any) -> RecordedImage:
        return replace(self, **changes)

    def lowered(self, lowering: Callable[..., Any], call: Call) -> RecordedImage:
        recorded = self.followed_by(call)
        return lowering(recorded, *call.args, **call.kwargs) or recorded

    def require_raw(self) -> None:
        if self.erasures:
            raise Unsupported("comes after RandomErasing; move it before")
        if not self.is_raw:
            raise Unsupported("works on float pixels here; move it before ToTensor or ToDtype")

    def push(self, op: str, *parameters: float, size: tuple[int, int] | None = None) -> None:
        self.require_raw()
        height, width = size or (self.height, self.width)
        self.steps += (Step(op, height, width, parameters),)

    def source(self) -> Pixels:
        """The origin, as a copy if it is still the user's."""
        if isinstance(self.origin, Pixels):
            return self.origin
        if isinstance(self.origin, Image.Image):
            return PixelsInMemory(self.origin.copy())
        return PixelsInMemory(self.origin.numpy().transpose(1, 2, 0).copy(order="K"))

    def replay(self) -> Any:
        """The image that torchvision would have made."""
        image: Any = self.origin
        if isinstance(image, Pixels):
            image = image.open(self.first_view.window())
            if self.first_form != PIL:
                image = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()
            if self.first_form == TV_IMAGE:
                image = tv_tensors.Image(image)
        for call in self.calls:
            image = call(image)
        return image


def trimmed(images: list[RecordedImage]) -> list[RecordedImage]:
    return images
