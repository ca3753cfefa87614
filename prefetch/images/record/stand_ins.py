"""Stand-ins for images that are not computed yet.

Each knows its size and type. Code that asks for more gets the real pixels, computed then and
there on the CPU, so a stand-in can make a loader slower but never wrong.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torchvision import tv_tensors

from ... import _torch_private as private
from ...monitor.stats import HELD, BatchStats
from ..recorded import PIL, TV_IMAGE, Call, RecordedImage

_PIL_STATE = frozenset(vars(Image.Image()))
_METADATA = {
    torch.Tensor.dim,
    torch.Tensor.size,
    torch.Tensor.numel,
    torch.Tensor.is_floating_point,
    torch.is_floating_point,
    torch.Tensor.__len__,
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_nested", "requires_grad")
    ),
}


class LazyImage(Image.Image):
    """Turns into a plain PIL image when anything but its size or mode is read."""

    def __init__(self, recorded: RecordedImage) -> None:
        self.recorded = recorded
        self._mode = "RGB" if recorded.channels == 3 else "L"
        self._size = (recorded.width, recorded.height)

    def __getattr__(self, name: str) -> Any:
        if name not in _PIL_STATE:
            raise AttributeError(name)
        return getattr(self.compute(), name)

    def compute(self) -> Image.Image:
        real = self.recorded.replay()
        if id(real) == id(self.recorded.origin):  # The user's own image.
            real = real.copy()
        del self.recorded
        self.__dict__ = {**vars(real), **vars(self)}
        self.__class__ = Image.Image  # type: ignore[assignment]
        return self

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
        if mode == self.mode and not args and not kwargs:
            return LazyImage(self.recorded)
        return self.compute().convert(mode, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return self.compute() == other

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)


class Deferred(torch.Tensor):
    value: torch.Tensor | None = None
    stats: BatchStats | None = None

    def recorded_images(self) -> list[RecordedImage]:
        raise NotImplementedError

    def _make(self) -> torch.Tensor:
        raise NotImplementedError

    def compute(self, cause: str = "") -> torch.Tensor:
        if self.value is None:
            self.value = self._make()
            if self.stats is not None and cause:
                for name in {name for recorded in self.recorded_images() for name in recorded.names}:
                    self.stats.place(name, HELD, cause)
        return self.value

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], Deferred) and args[0].value is None:
            if func in _METADATA:
                with private.without_subclass_functions():
                    return func(*args, **kwargs)
            if func is torch.Tensor.float and args[0].dtype == torch.float32 and not kwargs:
                return args[0]
            if func is torch.Tensor.contiguous and not kwargs:
                return args[0]
        elif func is torch.stack and args and args[1:] in ((), (0,)) and kwargs in ({}, {"dim": 0}):
            batch = stack(args[0])
            if batch is not None:
                return batch
        return _call_on_pixels(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _call_on_pixels(func, args, kwargs or {})

    # These three never reach __torch_function__.
    def as_subclass(self, cls: Any) -> Any:
        return self.compute(_touched("as_subclass")).as_subclass(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute(_touched("pickle")).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.compute(_touched("deepcopy")).clone()


def _touched(name: str) -> str:
    return (
        f"the dataset or collate_fn reads the pixels after the transform (with {name}); "
        "move that step into the Compose or into batch_transform="
    )


def _call_on_pixels(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    cause = _touched(getattr(func, "__name__", str(func)))
    args, kwargs = private.tree_map_only(Deferred, lambda tensor: tensor.compute(cause), (args, kwargs))
    # A stand-in inside a container that the walk above does not know is caught again at dispatch.
    if not any(isinstance(arg, torch.Tensor) for arg in private.tree_flatten((args, kwargs))[0]):
        with private.without_subclass_functions():
            return func(*args, **kwargs)
    return func(*args, **kwargs)


class DeferredImage(Deferred):
    recorded: RecordedImage | None = None

    def recorded_images(self) -> list[RecordedImage]:
        return [self.recorded] if self.recorded else []

    def _make(self) -> torch.Tensor:
        if self.recorded is not None:
            return self.recorded.replay()
        # tv_tensors.wrap(result, like=stand_in) dresses real pixels in the stand-in's class.
        with private.without_subclass_functions(), private.without_subclass_dispatch():
            return torch.Tensor.as_subclass(self, tv_tensors.Image)


class DeferredTvImage(DeferredImage, tv_tensors.Image):
    # torchvision's own versions of these skip __torch_function__, and would miss a change in place.
    shape = torch.Tensor.shape
    ndim = torch.Tensor.ndim


class DeferredBatch(Deferred):
    rows: list[RecordedImage | torch.Tensor]
    # MixUp and CutMix: what to do on the CPU, and the same for the device.
    mixes: tuple[tuple[Call, tuple[Any, ...]], ...] = ()
    # In place of rows, for a batch that no code of the user's will see: sink -> program.
    compile: Any = None

    def recorded_images(self) -> list[RecordedImage]:
        return [row for row in self.rows if isinstance(row, RecordedImage)]

    def _make(self) -> torch.Tensor:
        images = torch.stack([row.replay() if isinstance(row, RecordedImage) else row for row in self.rows])
        for call, _ in self.mixes:
            images = call(images)
        return images

    def mixed(self, call: Call, mix: tuple[Any, ...]) -> DeferredBatch:
        batch = _batch(self.rows, tuple(self.shape[1:]), self.dtype, self.stats)
        batch.mixes = (*self.mixes, (call, mix))
        return batch


def stand_in(recorded: RecordedImage, stats: BatchStats | None = None) -> Any:
    if recorded.form == PIL:
        return LazyImage(recorded)
    kind = DeferredTvImage if recorded.form == TV_IMAGE else DeferredImage
    shape = (recorded.channels, recorded.height, recorded.width)
    image = private.tensor_without_data(kind, shape, dtype=recorded.levels.dtype, device="cpu")
    image.recorded, image.stats = recorded, stats
    return image


def recorded_of(image: Any) -> RecordedImage | None:
    """The recorded image behind a stand-in that nobody has computed, and so nobody has changed."""
    if type(image) is LazyImage or (isinstance(image, DeferredImage) and image.value is None):
        return image.recorded
    return None


def _batch(rows: list[Any], shape: tuple[int, ...], dtype: torch.dtype, stats: BatchStats | None) -> DeferredBatch:
    batch = private.tensor_without_data(DeferredBatch, (len(rows), *shape), dtype=dtype, device="cpu")
    batch.rows, batch.stats = rows, stats
    return batch


def compiled_batch(shape: tuple[int, ...], dtype: torch.dtype, compile: Any) -> DeferredBatch:
    batch = private.tensor_without_data(DeferredBatch, shape, dtype=dtype, device="cpu")
    batch.rows, batch.compile = [], compile
    return batch


def stack(images: Sequence[Any]) -> DeferredBatch | None:
    """torch.stack without computing, or None if the images are all real or not all alike."""
    rows: list[Any] = []
    kinds = set()
    stats = None
    for image in images:
        if not isinstance(image, torch.Tensor):
            return None
        recorded = recorded_of(image)
        if recorded is None:
            if image.requires_grad or image.device.type != "cpu":
                return None
            rows.append(image.as_subclass(torch.Tensor).clone())
            kinds.add((tuple(image.shape), image.dtype))
        else:
            rows.append(recorded)
            kinds.add(((recorded.channels, recorded.height, recorded.width), recorded.levels.dtype))
            stats = image.stats  # type: ignore[attr-defined]
    if len(kinds) != 1 or not any(isinstance(row, RecordedImage) for row in rows):
        return None
    return _batch(rows, *kinds.pop(), stats)
