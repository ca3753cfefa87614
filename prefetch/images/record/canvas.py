"""Records a collate function that pads images to the largest, as detection and segmentation code does:

    batch = images[0].new_full(shape, fill)
    for image, place in zip(images, batch):
        place[..., :height, :width].copy_(image)

The new tensor is a stand-in for blank images. A copy into one of them puts the padded image in its stead, for the
whole family of views at once. The rules here go before those in tensor_shapes.py and tensor_values.py.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..levels import DTYPES, Levels
from ..ops import geometry
from ..pixels import PixelsInMemory
from ..recorded import TENSOR, Call, RecordedImage, RecordedTensor, Unsupported, stock
from ..view import EDGE, Axis, View
from . import masks, tensor_calls, tensor_shapes, tensor_values  # noqa: F401 (their rules must be there first)
from .recorder import Recorder
from .stand_ins import RULES, Deferred, Rule, TensorHandle, deferred, handle_of, lazy_handle
from .tensor_calls import is_plain, size_of

_ONE_PIXEL = PixelsInMemory(np.zeros((1, 1, 1), np.uint8))
_FILLS = {Tensor.new: 0, Tensor.new_empty: 0, Tensor.new_zeros: 0, Tensor.new_ones: 1, Tensor.new_full: None}

Arguments = Sequence[Any]


def _first(*functions: Any) -> Any:
    def register(rule: Rule) -> Rule:
        for function in functions:
            RULES[function] = functools.partial(_either, rule, RULES.get(function))
        return rule

    return register


def _either(first: Rule, second: Rule | None, *call: Any) -> Any:
    result = first(*call)
    return second(*call) if result is None and second is not None else result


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
    blank = RecordedImage(_ONE_PIXEL, TENSOR, TENSOR, channels, (view,), levels, calls=(call,))
    return RecordedTensor(shape, dtype, [blank] * shape[0])


def _is_blank(row: RecordedImage | Tensor) -> bool:
    return isinstance(row, RecordedImage) and row.origin is _ONE_PIXEL and len(row.calls) == 1


def _all_rows(handle: TensorHandle) -> int:
    """How many images it is made of, if all are recorded and nothing else was done to it. Else 0."""
    rows = handle.recorded.rows
    return len(rows) if is_plain(handle) and len(rows) == len(handle.images()) else 0


def _single(recorder: Recorder, tensor: Any) -> TensorHandle | None:
    handle = lazy_handle(recorder, tensor)
    return handle if handle is not None and _all_rows(handle) == 1 else None


@_first(*_FILLS)
def _new(recorder: Recorder, function: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    handle, sizes, value = _single(recorder, args[0]), list(args[1:]), _FILLS[function]
    if handle is None or kwargs.keys() - {"fill_value", "dtype"} or (function is Tensor.new and kwargs):
        return None
    if value is None:
        value = sizes.pop() if len(sizes) == 2 else kwargs.get("fill_value")
    # Tensor.new takes a list as data, not as a size.
    if len(sizes) == 1 and isinstance(sizes[0], torch.Size if function is Tensor.new else (list, tuple)):
        sizes = list(sizes[0])
    like = handle.recorded
    if len(sizes) != len(like.shape) + 1 or not all(type(side) is int and side > 0 for side in sizes):
        return None
    if len(like.shape) > 3 or tuple(sizes[1:-2]) != like.shape[:-2]:
        return None
    blanks = _blanks(tuple(sizes), size_of(handle.images()[0])[0], value, kwargs.get("dtype") or like.dtype)
    return blanks and deferred(blanks)


@_first(Tensor.fill_, Tensor.zero_)
def _fill(recorder: Recorder, function: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    handle = handle_of(args[0])
    if handle is None or kwargs or len(args) != 1 + (function is Tensor.fill_) or not is_plain(handle):
        return None
    old, rows = handle.recorded, handle.images()
    if (
        len(rows) != old.shape[0]
        or old.kind is not Tensor
        or not all(map(_is_blank, rows))
        or not handle.leave_family()
    ):
        return None
    blanks = _blanks(old.shape, rows[0].channels, (*args, 0)[1], old.dtype)
    if blanks is None:
        return None
    handle.recorded = old._replace(rows=blanks.rows)
    return args[0]


class _Spot(NamedTuple):
    """Where a view lies in its family's root."""

    image: int | None
    top: int
    left: int


def _spot(handle: TensorHandle, root: RecordedTensor) -> _Spot | None:
    image, top, left = None, 0, 0
    for call in handle.path:
        index = call.args[0] if call.function is Tensor.__getitem__ else None
        if type(index) is int and image is None:
            image = index % root.shape[0]
        elif type(index) is tuple:  # tensor_shapes.py writes every rectangle as (..., rows, columns).
            top, left = top + index[1].start, left + index[2].start
        else:
            return None
    return _Spot(image, top, left)


def _seen_from(recorder: Recorder, member: TensorHandle, spot: _Spot, rows: list[Any]) -> RecordedTensor:
    rows, (height, width) = rows if spot.image is None else [rows[spot.image]], member.recorded.shape[-2:]
    if (height, width) != size_of(rows[0])[1:]:
        box = (spot.top, spot.left, height, width)
        index = (..., slice(spot.top, spot.top + height), slice(spot.left, spot.left + width))
        call = Call(Tensor.__getitem__, (index,), {})
        rows = [recorder.lowered(row, lambda image, _: geometry.crop(image, *box), call) for row in rows]
    return member.recorded._replace(rows=rows)


def _copy_of(recorder: Recorder, real: Tensor) -> TensorHandle | None:
    """A sample whose draws left it untouched is still real, and must not hold the others back."""
    if real.shape[:-2] in ((), (1,)):
        return masks.start(recorder, real)
    return tensor_calls.start(recorder, real) if real.ndim == 3 else None


def _paste(recorder: Recorder, place: Any, source: Any) -> bool:
    target = handle_of(place)
    if target is None or target.family is None or not isinstance(source, Tensor):
        return False
    image = _single(recorder, source) if isinstance(source, Deferred) else _copy_of(recorder, source)
    if image is None or image.family is target.family:
        return False
    root, members = target.family.root, target.relatives()
    if not isinstance(root.rows, list) or root.mixes or len(root.rows) != root.shape[0] or len(root.shape) < 3:
        return False
    spots, spot = [_spot(member, root) for member in members], _spot(target, root)
    if spot is None or spot.image is None or None in spots or not _is_blank(root.rows[spot.image]):
        return False
    (row,), blank = image.images(), root.rows[spot.image]
    if (image.recorded.shape, image.recorded.dtype, row.channels) != (place.shape, root.dtype, blank.channels):
        return False
    right, bottom = blank.width - spot.left - row.width, blank.height - spot.top - row.height
    value = blank.levels.table[0, 0, 0].item()
    call = Call(torch.nn.functional.pad, ((spot.left, right, spot.top, bottom),), {"value": value})
    rows = list(root.rows)
    try:
        rows[spot.image] = recorder.lowered(
            row, lambda row, *_, **__: geometry.pad_with_value(row, spot.left, spot.top, right, bottom, value), call
        )
        changed = [
            (member, _seen_from(recorder, member, seen, rows))
            for member, seen in zip(members, spots)
            if seen is not None and seen.image in (None, spot.image)
        ]
    except Unsupported:
        return False
    family = target.family._replace(root=root._replace(rows=rows))
    for member in members:
        member.family = family
    for member, recorded in changed:
        member.recorded, member.names = recorded, tuple(dict.fromkeys((*member.names, *image.names)))
    return True


@_first(Tensor.copy_)
def _copy(recorder: Recorder, function: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    return args[0] if len(args) == 2 and not kwargs and _paste(recorder, *args) else None


@_first(Tensor.__setitem__)
def _assign(recorder: Recorder, function: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    tensor, index, source = args
    parts = index if type(index) is tuple else (index,)
    is_view = all(type(part) in (int, slice) or part is Ellipsis for part in parts)
    handle = handle_of(tensor)
    if handle is None or not is_view or not is_plain(handle) or not any(map(_is_blank, handle.images())):
        return None
    return _paste(recorder, tensor[index], source) or None


@_first(Tensor.__getitem__)
def _index(recorder: Recorder, function: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    tensor, index = args
    handle = handle_of(tensor)
    if handle is None:
        return None
    if type(index) is tuple and len(index) > 1 and type(index[0]) is int and len(tensor.shape) > 2:
        is_rectangle = all(type(part) is slice or part is Ellipsis for part in index[1:])
        return tensor[index[0]][index[1:]] if is_rectangle else None
    return _selected(recorder, tensor, index) if type(index) is Tensor and index.ndim == 1 else None


def _selected(recorder: Recorder, tensor: Tensor, index: Tensor) -> Tensor | None:
    """Some of the instance masks, as SanitizeBoundingBoxes takes them."""
    handle = lazy_handle(recorder, tensor)
    if handle is None or not _all_rows(handle) or index.dtype not in (torch.bool, torch.int64) or not index.is_cpu:
        return None
    recorded, rows = handle.recorded, handle.images()
    # This raises the IndexError by which that transform knows a semantic mask, with no need for the pixels.
    chosen = stock(lambda: torch.arange(recorded.shape[0], device="cpu")[index]).tolist()
    if len(rows) != recorded.shape[0] or len(recorded.shape) < 3 or recorded.channels_last:
        return None
    shape = (len(chosen), *recorded.shape[1:])
    if not math.prod(shape):
        return torch.empty(shape, dtype=recorded.dtype, device="cpu")
    return deferred(RecordedTensor(shape, recorded.dtype, [rows[at] for at in chosen]), handle.names)
