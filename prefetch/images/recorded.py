"""An image that is not computed yet: where its pixels come from, and what was done to them.

A recorded image is a value. Nothing that it refers to ever changes, so it can be kept, shared and extended from
any thread. It says the same thing twice. `steps`, `levels` and `erasures` are for a back end. `calls` are the
library calls that they stand for, which give the stock result if code on the CPU turns out to need the pixels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .closeness import EXACT, JUMP, Closeness
from .levels import RAW, Levels
from .mixes import mix
from .pixels import Pixels, Placed, Window, snapshot
from .record.active import Suspended
from .sink import Sink
from .view import SUPPORT, VALUE, View

PIL, TENSOR = range(2)


class Unsupported(Exception):
    """The device cannot do this call. The message completes "<transform> ..."."""


class TooInexact(Unsupported):
    """The device could do it, but not within the bounds of closeness.py."""


class Step(NamedTuple):
    """One pass over an image by the op of this name."""

    op: str
    height: int
    width: int
    parameters: tuple[float, ...]
    data: np.ndarray | None = None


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


def stock(function: Callable[[], Any]) -> Any:
    """The function's result, made with no recording."""
    with Suspended():
        return function()


class RecordedImage(NamedTuple):
    origin: Pixels
    first_form: int
    form: int
    channels: int
    steps: tuple[View | Step, ...]  # The first is always a View.
    levels: Levels
    erasures: tuple[Erasure, ...] = ()
    names: tuple[str, ...] = ()  # Of the transforms that made the calls.
    closeness: Closeness = EXACT
    floats_from: int | None = None  # The view from which on levels are float32, and so keep their fractions.
    is_mask: bool = False
    calls: tuple[Call, ...] = ()
    parent: RecordedImage | None = None  # The value before the last call, if its pixels are still there.

    @staticmethod
    def of(origin: Pixels, form: int, channels: int, height: int, width: int) -> RecordedImage:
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
    def exact(self) -> bool:
        """Whether the steps give the stock result bit for bit."""
        return self.closeness == EXACT

    @property
    def in_floats(self) -> bool:
        return self.floats_from is not None

    @property
    def is_raw(self) -> bool:
        return self.levels is RAW[self.channels]

    @property
    def has_value_padding(self) -> bool:
        last = self.steps[-1]
        return type(last) is View and last.padding == VALUE

    def followed_by(self, *calls: Call) -> RecordedImage:
        return RecordedImage(*self[:-2], self.calls + calls, self if len(calls) == 1 else None)

    def with_steps(self, steps: tuple[View | Step, ...]) -> RecordedImage:
        return RecordedImage._make((*self[:4], steps, *self[5:]))

    def lowered(self, lowering: Callable[..., RecordedImage], call: Call) -> RecordedImage:
        """This image after the call. Raises Unsupported if the lowering cannot express it."""
        result = lowering(self.followed_by(call), *call.args, **call.kwargs)
        view = result.first_view
        if result.is_mask or not view.shrinks_a_large_photo:
            return result
        # The worker shrinks it, and knows only whole levels.
        if (result.floats_from == 0 and view.method in SUPPORT) or (
            result.origin.held and result.levels.dtype != torch.uint8
        ):
            raise TooInexact("shrinks a large photo that is already float; put it before ToTensor or ToDtype")
        if not result.origin.held:
            return result
        # Kept until the batch is packed, the decoded photos would take gigabytes.
        small = snapshot(result.replay())
        return RecordedImage.of(small, result.form, small.channels, small.height, small.width)._replace(
            names=self.names
        )

    def require_open(self) -> None:
        """Erasures and padding with output values come last, so no step can follow them."""
        if self.erasures:
            raise Unsupported("comes after RandomErasing; move it before")
        if self.has_value_padding:
            raise Unsupported("comes after padding with a value that no pixel can have; pad last, or before Normalize")

    def after_op(self, own: Closeness, gain: float) -> RecordedImage:
        """See Closeness.then."""
        if gain == JUMP and not self.closeness.only_at_ties:
            raise TooInexact("would magnify the rounding of an earlier step on tensors; do both steps on the PIL image")
        closeness = self.closeness.then(own, gain, in_floats=self.in_floats)
        return self if closeness is self.closeness else self._replace(closeness=closeness)

    def push(
        self,
        op: str,
        *parameters: float,
        size: tuple[int, int] | None = None,
        data: np.ndarray | None = None,
        closeness: Closeness = EXACT,
        gain: float = JUMP,
    ) -> RecordedImage:
        """One more step. It works on levels, so see to it first that they mean what the op needs (ops/lookup.py)."""
        self.require_open()
        height, width = size or (self.height, self.width)
        return self.with_steps((*self.steps, Step(op, height, width, parameters, data))).after_op(closeness, gain)

    def as_floats(self) -> RecordedImage:
        """The same image, with levels that later steps will not round."""
        if self.in_floats:
            return self
        self.require_open()
        steps, last = self.steps, self.steps[-1]
        if type(last) is not View or last.method in SUPPORT:  # That resize has to round.
            steps = (*steps, View.whole(self.height, self.width))
        return self._replace(steps=steps, floats_from=len(steps) - 1)

    def replay(self) -> Any:
        """The image that the stock code would have made."""
        return stock(self._replay)

    def _replay(self) -> Any:
        image: Any = self.origin.open(self.first_view.window())
        if self.first_form != PIL:
            image = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()
        for call in self.calls:
            image = call(image)
        return image


def windows_of(images: Sequence[RecordedImage]) -> dict[Pixels, Window]:
    """What the images read of each origin."""
    windows: dict[Pixels, Window] = {}
    for image in images:
        origin, window = image.origin, image.first_view.window()
        windows[origin] = window.union(windows[origin]) if origin in windows else window
    return windows


def trimmed(images: Sequence[RecordedImage]) -> list[RecordedImage]:
    """Equal values that hold only the pixels that they read, so that a batch of large photos stays small.

    A later step never reads more of the origin than the image before it did, so these can still be extended.
    """
    windows = windows_of([image for image in images if image.origin.held])
    parts = {origin: part for origin, window in windows.items() if (part := origin.part(window)) is not origin}
    return [
        image._replace(origin=parts[image.origin], parent=None) if image.origin in parts else image for image in images
    ]


class Bulk(NamedTuple):
    """All the rows of a tensor at once, for a batch that no code of the user's will see."""

    levels: Levels
    in_floats: bool
    place: Callable[[Sink], tuple[View, Placed]]  # Their numbers are arrays, with an element an image.


class RecordedTensor(NamedTuple):
    """A tensor that is made of images back to back: one image, a stack, a clip, or the planes of a mask."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: Sequence[RecordedImage | torch.Tensor] | Bulk  # All of one shape, channels x height x width.
    mixes: tuple[tuple[Any, ...], ...] = ()  # See mixes.py.
    kind: type[torch.Tensor] = torch.Tensor
    channels_last: bool = False
    names: tuple[str, ...] = ()  # Of transforms that worked on the whole tensor.

    @property
    def images(self) -> list[RecordedImage]:
        return [row for row in self.rows if isinstance(row, RecordedImage)]

    def replay(self) -> torch.Tensor:
        """The tensor that the stock code would have made."""

        def make() -> torch.Tensor:
            assert not isinstance(self.rows, Bulk)
            rows: list[Any] = [row.replay() if isinstance(row, RecordedImage) else row for row in self.rows]
            tensor = torch.stack([row.as_subclass(torch.Tensor) for row in rows]).contiguous().view(self.shape)
            if self.channels_last:
                tensor = tensor.movedim(-3, -1).contiguous().movedim(-1, -3)
            mix(tensor, self.mixes)
            return tensor if self.kind is torch.Tensor else tensor.as_subclass(self.kind)

        return stock(make)
