"""An image that is not computed yet: where its pixels come from, and what was done to them.

A recorded image is a value. Its pixels never change, so it can be kept, shared and extended from
any thread. It says the same thing twice. `steps`, `levels` and `erasures` are for a back end. `calls` are the
library calls that they stand for, which give the stock result if code on the CPU turns out to need the pixels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from .closeness import EXACT, JUMP, Closeness
from .levels import RAW, Levels
from .mixes import Blending, Mix, mix
from .source import ImageSource, SourceBatch
from .unhooked import unhooked
from .view import SUPPORT, VALUE, View, Window

PIL, TENSOR = range(2)

# Takes a recorded image in place of a library function's image, and then that function's own arguments. It gives a new
# recorded image, or raises Unsupported.
Lowering = Callable[..., "RecordedImage"]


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


Steps = tuple[View | Step, ...]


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
    default_dtype: torch.dtype | None = None  # torch's, when the call was recorded.

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __call__(self, image: Any) -> Any:
        if self.default_dtype is None or (present := torch.get_default_dtype()) is self.default_dtype:
            return self.function(image, *self.args, **self.kwargs)
        torch.set_default_dtype(self.default_dtype)
        try:
            return self.function(image, *self.args, **self.kwargs)
        finally:
            torch.set_default_dtype(present)


class Calls(tuple[Call, ...]):
    """The calls that lead to one image. Beside them it notes who needs their result, on which no pixel depends."""

    work = 0.0  # What they take the library, in ledger.py's unit.
    followers = 0  # The calls that were recorded on their result.
    holders: tuple[tuple[Callable[[], Any], int], ...] = ()  # Recordings, weakly, each with the id of its value.

    def takers(self) -> int:
        return self.followers + sum(id(getattr(holder(), "recorded", None)) == value for holder, value in self.holders)


class Blend(NamedTuple):
    """Makes one image of two, as MixUp and CutMix do. Both are exact, and neither is a blend itself."""

    first: RecordedImage
    other: RecordedImage
    how: Blending


class RecordedImage(NamedTuple):
    source: ImageSource
    first_form: int
    form: int
    channels: int
    steps: Steps  # The first is always a View.
    levels: Levels
    erasures: tuple[Erasure, ...] = ()
    names: tuple[str, ...] = ()  # Of the transforms that made the calls.
    closeness: Closeness = EXACT
    floats_from: int | None = None  # The view from which on levels are float32, and so keep their fractions.
    is_mask: bool = False
    calls: tuple[Call, ...] = ()
    parent: RecordedImage | None = None  # The value before the last call, if its pixels are still there.
    blend: Blend | None = None  # If so, the fields for a back end are only those of its first image.

    @staticmethod
    def of(source: ImageSource, form: int) -> RecordedImage:
        """All of it, as a PIL image or as a tensor."""
        channels = source.channels
        return RecordedImage(source, form, form, channels, (View.whole(source.height, source.width),), RAW[channels])

    @property
    def height(self) -> int:
        return self.steps[-1].height

    @property
    def width(self) -> int:
        return self.steps[-1].width

    @property
    def shape(self) -> tuple[int, int, int]:
        last = self.steps[-1]
        return self.channels, last.height, last.width

    @property
    def size(self) -> int:
        """The bytes of the stock result."""
        last = self.steps[-1]
        return self.channels * last.height * last.width * self.levels.dtype.itemsize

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

    def alike(
        self, source: ImageSource, steps: Steps, calls: tuple[Call, ...], parent: RecordedImage | None
    ) -> RecordedImage:
        """As _replace with these four, in a third of the time. It runs several times for each image."""
        return RecordedImage(
            source, self.first_form, self.form, self.channels, steps, self.levels, self.erasures, self.names,
            self.closeness, self.floats_from, self.is_mask, calls, parent, self.blend,
        )  # fmt: skip

    def with_steps(self, steps: Steps) -> RecordedImage:
        return self.alike(self.source, steps, self.calls, self.parent)

    def followed_by(self, call: Call) -> RecordedImage:
        calls = Calls((*self.calls, call))
        if type(self.calls) is Calls:
            calls.work = self.calls.work
            self.calls.followers += 1
        return self.alike(self.source, self.steps, calls, self)

    def lineage(self) -> Iterator[RecordedImage]:
        """Itself, and then its values before each call."""
        image: RecordedImage | None = self
        while image is not None:
            yield image
            image = image.parent

    def lowered(self, lowering: Lowering, call: Call) -> RecordedImage:
        """This image after the call. Raises Unsupported if the lowering cannot express it."""
        try:
            return lowering(self.followed_by(call), *call.args, **call.kwargs)
        except Exception:
            if type(self.calls) is Calls:
                self.calls.followers -= 1
            raise

    def require_open(self) -> None:
        """Erasures and padding with output values come last, so no step can follow them."""
        if self.erasures:
            raise Unsupported("comes after RandomErasing or an assignment to a slice; move it before")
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
        return unhooked(self._replay)

    def _replay(self) -> Any:
        image: Any = self.source.open(self.first_view.window())
        if self.first_form != PIL:
            image = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()
        for call in self.calls:
            image = call(image)
        return image


def windows_of(images: Iterable[RecordedImage]) -> dict[ImageSource, Window]:
    """What the images read of each source."""
    windows: dict[ImageSource, Window] = {}
    for image in images:
        source, window = image.source, image.first_view.window()
        windows[source] = window.union(windows[source]) if source in windows else window
    return windows


def _never_called(image: Any) -> Any:
    raise AssertionError("the images of a WholeBatch have steps, but no calls that could be replayed")


@dataclass(frozen=True)
class WholeBatch(Sequence[RecordedImage]):
    """Images that differ only in their source and their one view, in a batch that no code of the user's will see."""

    first: RecordedImage  # Which was recorded the usual way.
    views: View  # Its numbers are arrays, with an element for each image.
    sources: SourceBatch

    def __len__(self) -> int:
        return len(self.sources.heights)

    def __getitem__(self, index: Any) -> Any:
        return self.first if index == 0 else list(self)[index]

    def __iter__(self) -> Iterator[RecordedImage]:
        like, calls = self.first.alike, (Call(_never_called, (), {}),)
        for source, view in zip(self.sources, self.views.each(len(self))):
            yield like(source, (view,), calls, None)


# One image of a tensor: recorded, or real.
Row = RecordedImage | torch.Tensor


class RecordedTensor(NamedTuple):
    """A tensor that is made of images back to back: one image, a stack, a clip, or the planes of a mask."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: Sequence[Row]  # All of one shape, channels x height x width. A recording that is computed has none.
    mixes: tuple[Mix, ...] = ()
    kind: type[torch.Tensor] = torch.Tensor
    channels_last: bool = False
    names: tuple[str, ...] = ()  # Of transforms that worked on the whole tensor.

    @property
    def images(self) -> list[RecordedImage]:
        return [row for row in self.rows if isinstance(row, RecordedImage)]

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The channels, height and width of each row."""
        row, (height, width) = self.rows[0], self.shape[-2:]
        return row.channels if isinstance(row, RecordedImage) else row.numel() // (height * width), height, width

    def replay(self) -> torch.Tensor:
        """The tensor that the stock code would have made."""

        def make() -> torch.Tensor:
            rows = [row.replay() if isinstance(row, RecordedImage) else row for row in self.rows]
            tensor = torch.stack([row.as_subclass(torch.Tensor) for row in rows]).contiguous().view(self.shape)
            if self.channels_last:
                tensor = tensor.movedim(-3, -1).contiguous().movedim(-1, -3)
            mix(tensor, self.mixes)
            return tensor if self.kind is torch.Tensor else tensor.as_subclass(self.kind)

        return unhooked(make)
