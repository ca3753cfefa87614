"""Records a collate function that copies images into a new tensor, and perhaps pads them to the largest:

    batch = images[0].new_full(shape, fill)  # Or torch.zeros(shape, dtype=...)
    for image, place in zip(images, batch):
        place[..., :height, :width].copy_(image)

The new tensor is a lazy tensor of blank images. A copy into one of them puts the padded image in its stead, in the
new tensor and all its views at once.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...._patching import Original
from ...model.levels import DTYPES, Levels
from ...model.recorded import TENSOR, Call, RecordedImage, RecordedTensor, Row, Unsupported
from ...model.unhooked import unhooked
from ...model.view import EDGE, Axis, View
from ...ops import geometry
from ...sources.memory import InMemory
from ..recorder import Recorder, Rule, active
from .calls import is_plain, start_tensor
from .lazy_tensors import LazyTensor, lazy_tensor, live_tensor_recording, tensor_recording
from .masks import start_mask
from .recordings import Aliases, TensorRecording
from .rules import Arguments, Named

_FILLS: dict[Original, int | None] = {
    Tensor.new: 0,
    Tensor.new_empty: 0,
    Tensor.new_zeros: 0,
    Tensor.new_ones: 1,
    Tensor.new_full: None,
}
_FACTORIES: dict[Original, int | None] = {torch.empty: 0, torch.zeros: 0, torch.ones: 1, torch.full: None}


class _Blank(InMemory):
    def __init__(self) -> None:
        super().__init__(np.zeros((1, 1, 1), np.uint8))


class _Pasted(Sequence[Row]):
    """Rows of which some have been replaced. One more takes no copy of the others, and leaves this value as it is."""

    def __init__(self, rows: Sequence[Row], pasted: dict[int, tuple[int, Row]]) -> None:
        self._rows, self._pasted, self._count = rows, pasted, len(pasted)  # Later values add to the same dict.

    @staticmethod
    def of(rows: Sequence[Row], place: int, row: Row) -> _Pasted:
        if type(rows) is not _Pasted or rows._count < len(rows._pasted) or place in rows._pasted:
            return _Pasted(list(rows), {place: (0, row)})
        rows._pasted[place] = rows._count, row
        return _Pasted(rows._rows, rows._pasted)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        places = range(len(self))[index]
        if isinstance(places, range):
            return [self[place] for place in places]
        turn, row = self._pasted.get(places, (self._count, None))
        return row if turn < self._count else self._rows[places]


def _filled(_: Tensor, size: tuple[int, ...], value: float, dtype: torch.dtype) -> Tensor:
    return torch.full(size, value, dtype=dtype, device="cpu")


@functools.lru_cache(maxsize=16, typed=True)
def _constant(channels: int, value: float, dtype: torch.dtype) -> Levels:
    return Levels(torch.full((channels, 1, 256), value, dtype=dtype, device="cpu"))


def _blanks(shape: tuple[int, ...], channels: int, value: Any, dtype: torch.dtype) -> RecordedTensor | None:
    if type(value) not in (int, float) or not abs(value) <= 1 << 24 or dtype not in DTYPES:
        return None
    try:
        levels = _constant(channels, value, dtype)
    except RuntimeError:  # The value does not fit the dtype, as the real call will say.
        return None
    height, width = shape[-2:]
    view = View(Axis.whole(1).pad(0, height - 1), Axis.whole(1).pad(0, width - 1), padding=EDGE)
    call = Call(_filled, ((channels, height, width), value, dtype), {})
    blank = RecordedImage(_Blank(), TENSOR, TENSOR, channels, (view,), levels, calls=(call,))
    return RecordedTensor(shape, dtype, [blank] * shape[0])


def _is_blank(row: Row) -> bool:
    return isinstance(row, RecordedImage) and type(row.source) is _Blank and len(row.calls) == 1


def _all_rows(recording: TensorRecording) -> int:
    """How many images it is made of, if all are recorded and nothing else was done to it. Else 0."""
    rows = recording.recorded.rows
    return len(rows) if is_plain(recording) and len(rows) == len(recording.images()) else 0


def _single(recorder: Recorder, tensor: Any) -> TensorRecording | None:
    recording = live_tensor_recording(recorder, tensor)
    return recording if recording is not None and _all_rows(recording) == 1 else None


def _new(recorder: Recorder, function: Original, args: Arguments, kwargs: Named) -> Any:
    recording, sizes, value = _single(recorder, args[0]), list(args[1:]), _FILLS[function]
    if recording is None or kwargs.keys() - {"fill_value", "dtype"} or (function is Tensor.new and kwargs):
        return None
    if value is None:
        value = sizes.pop() if len(sizes) == 2 else kwargs.get("fill_value")
    # Tensor.new takes a list as data, not as a size.
    if len(sizes) == 1 and isinstance(sizes[0], torch.Size if function is Tensor.new else (list, tuple)):
        sizes = list(sizes[0])
    like = recording.recorded
    if len(sizes) != len(like.shape) + 1 or not all(type(side) is int and side > 0 for side in sizes):
        return None
    if len(like.shape) > 3 or tuple(sizes[1:-2]) != like.shape[:-2]:
        return None
    blanks = _blanks(tuple(sizes), like.image_shape[0], value, kwargs.get("dtype") or like.dtype)
    return blanks and lazy_tensor(blanks)


class NewBatches(TorchFunctionMode):
    """While it is on, a tensor that is made from nothing is a lazy one, if it could take the samples' images."""

    def __init__(self, recorder: Recorder, images: list[RecordedTensor]) -> None:
        super().__init__()
        self._recorder, self._images = recorder, images

    @staticmethod
    def for_samples_of(recorder: Recorder) -> NewBatches | None:
        tensors = (
            one.recorded
            for one in recorder.living.of_this_batch()
            if type(one) is TensorRecording and one.value is None
        )
        images = {(one.shape[:-2], one.dtype): one for one in tensors if len(one.rows) == 1 and len(one.shape) <= 3}
        return NewBatches(recorder, list(images.values())) if images else None

    def __torch_function__(self, func: Any, types: Any, args: Arguments = (), kwargs: Named | None = None) -> Any:
        kwargs = kwargs or {}
        made = (
            self._blanks(func, list(args), dict(kwargs))
            if func in _FACTORIES and active.value is self._recorder
            else None
        )
        return func(*args, **kwargs) if made is None else lazy_tensor(made)

    def _blanks(self, func: Original, sizes: list[Any], kwargs: Named) -> RecordedTensor | None:
        value, dtype = _FACTORIES[func], kwargs.pop("dtype", None)
        if value is None:
            value = (sizes.pop() if len(sizes) == 2 else kwargs.pop("fill_value", None)) if dtype else None
        sizes = list(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], (list, tuple)) else sizes
        if len(sizes) not in (3, 4) or not all(type(side) is int and side > 0 for side in sizes):
            return None
        device = kwargs.pop("device", None)
        if str(torch.get_default_device() if device is None else device) != "cpu" or kwargs:
            return None
        for image in self._images:
            is_large = all(side >= least for side, least in zip(sizes[-2:], image.shape[-2:]))
            if is_large and (tuple(sizes[1:-2]), dtype or torch.get_default_dtype()) == (image.shape[:-2], image.dtype):
                return _blanks(tuple(sizes), image.image_shape[0], value, image.dtype)
        return None


def _fill(recorder: Recorder, function: Original, args: Arguments, kwargs: Named) -> Any:
    recording = tensor_recording(args[0])
    if recording is None or kwargs or len(args) != 1 + (function is Tensor.fill_) or not is_plain(recording):
        return None
    old, rows = recording.recorded, recording.images()
    if (
        len(rows) != old.shape[0]
        or old.kind is not Tensor
        or not all(map(_is_blank, rows))
        or not recording.stop_sharing()
    ):
        return None
    blanks = _blanks(old.shape, rows[0].channels, (*args, 0)[1], old.dtype)
    if blanks is None:
        return None
    recording.recorded = old._replace(rows=blanks.rows)
    return args[0]


class _Spot(NamedTuple):
    """Where a view lies in its aliases' root."""

    image: int | None
    top: int
    left: int


def _spot(recording: TensorRecording, root: RecordedTensor) -> _Spot | None:
    image, top, left = None, 0, 0
    for call in recording.path:
        index = call.args[0] if call.function is Tensor.__getitem__ else None
        if type(index) is int and image is None:
            image = index % root.shape[0]
        elif type(index) is tuple:  # shapes.py writes every rectangle as (..., rows, columns).
            top, left = top + index[1].start, left + index[2].start
        else:
            return None
    return _Spot(image, top, left)


class _Layout:
    """The views of one tensor, by the image that they show. Under None are those of all images."""

    def __init__(self) -> None:
        self._views: dict[int | None, list[tuple[weakref.ref[TensorRecording], _Spot | None]]] = defaultdict(list)
        self._count = 0

    def showing(self, image: int, aliases: Aliases) -> list[tuple[TensorRecording, _Spot | None]]:
        for reference in aliases.members[self._count :]:
            if (member := reference()) is not None:
                spot = _spot(member, aliases.recorded)
                self._views[None if spot is None else spot.image].append((reference, spot))
        self._count = len(aliases.members)
        self._views[None] = [view for view in self._views[None] if view[0]() is not None]
        views = (*self._views[None], *self._views[image])
        return [(member, spot) for reference, spot in views if (member := reference()) is not None]


def _seen_from(recorder: Recorder, member: TensorRecording, spot: _Spot, rows: Sequence[Any]) -> RecordedTensor:
    rows, (height, width) = rows if spot.image is None else [rows[spot.image]], member.recorded.shape[-2:]
    if (height, width) != (rows[0].height, rows[0].width):
        box = (spot.top, spot.left, height, width)
        index = (..., slice(spot.top, spot.top + height), slice(spot.left, spot.left + width))
        call = Call(Tensor.__getitem__, (index,), {})
        rows = [recorder.lowered(row, lambda image, _: geometry.crop(image, *box), call) for row in rows]
    return member.recorded._replace(rows=rows)


def _copy_of(recorder: Recorder, real: Tensor) -> TensorRecording | None:
    """A sample whose draws left it untouched is still real, and must not hold the others back."""
    if real.shape[:-2] in ((), (1,)):
        return start_mask(recorder, real)
    return start_tensor(recorder, real) if real.ndim == 3 else None


def _padded(
    recorder: Recorder, row: RecordedImage, left: int, top: int, right: int, bottom: int, value: Any
) -> RecordedImage:
    if not (left or top or right or bottom):
        return row.followed_by(Call(Tensor.contiguous, (), {}))
    call = Call(torch.nn.functional.pad, ((left, right, top, bottom),), {"value": value})
    return recorder.lowered(
        row, lambda row, *_, **__: geometry.pad_with_value(row, left, top, right, bottom, value), call
    )


def _paste(recorder: Recorder, place: Any, source: Any, *, over_zeros: bool = False) -> bool:
    target = tensor_recording(place)
    if target is None or target.aliases is None or not isinstance(source, Tensor):
        return False
    image = _single(recorder, source) if isinstance(source, LazyTensor) else _copy_of(recorder, source)
    if image is None or target.aliases is None or image.aliases is target.aliases:  # It may just have been computed.
        return False
    aliases, root = target.aliases, target.aliases.recorded
    if root.mixes or len(root.rows) != root.shape[0] or len(root.shape) < 3:
        return False
    spot = _spot(target, root)
    if spot is None or spot.image is None or not _is_blank(root.rows[spot.image]):
        return False
    aliases.layout = aliases.layout or _Layout()
    members = aliases.layout.showing(spot.image, aliases)
    if any(seen is None for _, seen in members):
        return False
    (row,), blank = image.images(), cast(RecordedImage, root.rows[spot.image])
    if (image.recorded.shape, image.recorded.dtype, row.channels) != (place.shape, root.dtype, blank.channels):
        return False
    right, bottom = blank.width - spot.left - row.width, blank.height - spot.top - row.height
    value = blank.levels.table[0, 0, 0].item()
    if over_zeros and (value or root.dtype.is_floating_point or root.dtype == torch.bool):  # Floats have -0.0.
        return False
    try:
        rows = _Pasted.of(root.rows, spot.image, _padded(recorder, row, spot.left, spot.top, right, bottom, value))
        changed = [(member, _seen_from(recorder, member, seen, rows)) for member, seen in members]
    except Unsupported:
        return False
    aliases.recorded = root._replace(rows=rows)
    for member, recorded in changed:
        member.recorded, member.names = recorded, tuple(dict.fromkeys((*member.names, *image.names)))
    return True


def _copy(recorder: Recorder, function: Original, args: Arguments, kwargs: Named) -> Any:
    return args[0] if len(args) == 2 and not kwargs and _paste(recorder, *args) else None


def _add(recorder: Recorder, function: Original, args: Arguments, kwargs: Named) -> Any:
    is_image = len(args) == 2 and not kwargs and isinstance(args[1], Tensor) and args[1].shape == args[0].shape
    return args[0] if is_image and _paste(recorder, *args, over_zeros=True) else None


def _is_already(recording: TensorRecording, index: Any, source: Any) -> bool:
    """As at the end of `batch[n] += image`."""
    view = tensor_recording(source) if type(index) is int else None
    if view is None or view.aliases is None or view.aliases is not recording.aliases:
        return False
    return len(view.path) == 1 and not recording.path and view.path[0] == Call(Tensor.__getitem__, (index,), {})


def _assign(recorder: Recorder, function: Original, args: Arguments, kwargs: Named) -> Any:
    tensor, index, source = args
    parts = index if type(index) is tuple else (index,)
    is_view = all(type(part) in (int, slice) or part is Ellipsis for part in parts)
    recording = tensor_recording(tensor)
    if recording is None or not is_view or not is_plain(recording):
        return None
    if _is_already(recording, index, source):
        return True
    if type(recording.recorded.rows) is not _Pasted and not any(map(_is_blank, recording.recorded.rows)):
        return None
    return _paste(recorder, tensor[index], source) or None


def _index(recorder: Recorder, function: Original, args: Arguments, kwargs: Named) -> Any:
    tensor, index = args
    recording = tensor_recording(tensor)
    if recording is None:
        return None
    if type(index) is tuple and len(index) > 1 and type(index[0]) is int and len(tensor.shape) > 2:
        is_rectangle = all(type(part) is slice or part is Ellipsis for part in index[1:])
        return tensor[index[0]][index[1:]] if is_rectangle else None
    return _selected(recorder, tensor, index) if type(index) is Tensor and index.ndim == 1 else None


def _selected(recorder: Recorder, tensor: Tensor, index: Tensor) -> Tensor | None:
    """Some of the instance masks, as SanitizeBoundingBoxes takes them."""
    recording = live_tensor_recording(recorder, tensor)
    if (
        recording is None
        or not _all_rows(recording)
        or index.dtype not in (torch.bool, torch.int64)
        or not index.is_cpu
    ):
        return None
    recorded, rows = recording.recorded, recording.images()
    # This raises the IndexError by which that transform knows a semantic mask, with no need for the pixels.
    chosen = unhooked(lambda: torch.arange(recorded.shape[0], device="cpu")[index]).tolist()
    if len(rows) != recorded.shape[0] or len(recorded.shape) < 3 or recorded.channels_last:
        return None
    shape = (len(chosen), *recorded.shape[1:])
    if not math.prod(shape):
        return torch.empty(shape, dtype=recorded.dtype, device="cpu")
    return lazy_tensor(RecordedTensor(shape, recorded.dtype, [rows[at] for at in chosen]), recording.names)


RULES: dict[Original, Rule] = {
    **dict.fromkeys(_FILLS, _new),
    Tensor.fill_: _fill,
    Tensor.zero_: _fill,
    Tensor.copy_: _copy,
    Tensor.add_: _add,
    Tensor.__iadd__: _add,
    Tensor.__setitem__: _assign,
    Tensor.__getitem__: _index,
}
