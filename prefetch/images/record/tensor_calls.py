"""Records a call on a tensor by recording it on each of the images that the tensor is made of."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torchvision import tv_tensors

from ..pixels import snapshot
from ..recorded import TENSOR, Call, RecordedImage, RecordedTensor, Unsupported
from .active import Suspended
from .recorder import Lowering, Recorder
from .stand_ins import TensorHandle, deferred, handle_of, lazy_handle, real

_MOST_FRAMES = 256  # A larger stack of real images is probably a whole dataset.


def can_start(value: Any) -> bool:
    """Whether a recording can start from this real tensor."""
    return (
        any(type(value) is kind for kind in (torch.Tensor, tv_tensors.Image, tv_tensors.Video))
        and value.dtype == torch.uint8
        and value.ndim >= 3
        and value.shape[-3] in (1, 3)
        and 0 < math.prod(value.shape[:-3]) <= _MOST_FRAMES
        and min(value.shape[-2:]) > 0
        and value.is_cpu
        and value.layout == torch.strided
    )


def start(recorder: Recorder, value: Any) -> TensorHandle | None:
    """A handle for a copy of a real tensor."""
    if not can_start(value):
        return None
    shape = tuple(value.shape)
    images = value.as_subclass(torch.Tensor)
    images = [images] if len(shape) == 3 else images.reshape(-1, *shape[-3:])
    rows: list[Any] = [RecordedImage.of(snapshot(image), TENSOR, *shape[-3:]) for image in images]
    return TensorHandle(RecordedTensor(shape, torch.uint8, rows, kind=type(value)), recorder.take_unplaced())


def size_of(row: RecordedImage | torch.Tensor) -> tuple[int, ...]:
    return (row.channels, row.height, row.width) if isinstance(row, RecordedImage) else tuple(row.shape)


def row_size(recorded: RecordedTensor) -> tuple[int, ...]:
    """Channels, height and width of each of its images."""
    return size_of(recorded.rows[0])  # type: ignore[arg-type]  # Only Bulk's is no image, and no user sees a Bulk.


def has_channels(recorded: RecordedTensor) -> bool:
    """Whether the third dimension from the end is the images' channels. In a stack of masks it is not."""
    return len(recorded.shape) >= 3 and recorded.shape[-3] == row_size(recorded)[0]


def is_plain(handle: TensorHandle | None) -> bool:
    """Whether it is its images and no more."""
    return handle is not None and not handle.recorded.mixes and isinstance(handle.recorded.rows, list)


def mapped(recorder: Recorder, recorded: RecordedTensor, lowering: Lowering, call: Call) -> RecordedTensor:
    """The tensor after a call that treats each image by itself. Raises Unsupported if it cannot be recorded."""
    if recorded.mixes:
        raise Unsupported("comes after MixUp or CutMix; move it before, or into batch_transform=")
    rows: list[Any] = [
        recorder.lowered(row, lowering, call) if isinstance(row, RecordedImage) else row for row in recorded.rows
    ]
    first = rows[0]
    if len(rows) > 1:
        first = next(row for row in rows if isinstance(row, RecordedImage))
        with Suspended():
            rows = [row if isinstance(row, RecordedImage) else call(row.clone()) for row in rows]
    shape, size = recorded.shape, size_of(first)
    if has_channels(recorded):
        shape = (*shape[:-3], *size)
    elif size[0] == row_size(recorded)[0]:
        shape = (*shape[:-2], *size[1:])
    else:
        raise Unsupported("changes the channels of a tensor that has none")
    if shape != recorded.shape and recorded.channels_last:
        raise Unsupported("comes after the change to channels_last; pass memory_format= to CudaPrefetcher instead")
    return RecordedTensor(shape, first.levels.dtype, rows, (), recorded.kind, recorded.channels_last)


def laid_out(recorded: RecordedTensor, function: Any = torch.Tensor.contiguous) -> RecordedTensor:
    """After a call that may change only its strides. They show in a lone image, which is computed without a stack."""
    row, *others = recorded.rows
    if others or not isinstance(row, RecordedImage):
        return recorded
    return recorded._replace(rows=[row.followed_by(Call(function, (), {}))])


def for_real(function: Any, tensor: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with Suspended():
        return function(real(tensor), *args, **kwargs)


def stack(recorder: Recorder, tensors: Sequence[Any], *, join: bool = False) -> torch.Tensor | None:
    """torch.stack, or with `join` torch.cat, along the first dimension. None if all are real or they differ."""
    handles = [lazy_handle(recorder, tensor) for tensor in tensors]
    first = next((handle.recorded for handle in handles if handle is not None), None)
    if first is None or not isinstance(first.rows, list) or (join and len(first.shape) < 4):
        return None
    size, rows, length = row_size(first), list[Any](), 0
    for tensor, handle in zip(tensors, handles):
        part: Any = tensor if handle is None else handle.recorded
        if handle is None and not (isinstance(part, torch.Tensor) and part.is_cpu and part.layout == torch.strided):
            return None
        if part.dtype != first.dtype or tuple(part.shape[join:]) != first.shape[join:]:
            return None
        if handle is None:
            if part.requires_grad:
                return None
            rows += real(part).as_subclass(torch.Tensor).reshape(-1, *size).clone()
        elif is_plain(handle) and not part.channels_last and row_size(part) == size:
            rows += part.rows
        else:
            return None
        length += part.shape[0] if join else 1
    paths = dict.fromkeys(handle.names for handle in handles if handle is not None)
    names = tuple(dict.fromkeys(name for path in paths for name in path))
    return deferred(laid_out(RecordedTensor((length, *first.shape[join:]), first.dtype, rows)), names)


def collate(recorder: Recorder, original: Any, batch: Any, /, **options: Any) -> Any:
    """default_collate, for tensors."""
    stacked = stack(recorder, batch) if any(map(handle_of, batch)) else None
    if stacked is None:
        stacked = recorder.stack(batch)
    return original(batch, **options) if stacked is None else stacked


def with_pixels(recorder: Recorder, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For torch's few functions that take a tensor's memory without asking its class."""
    return original(*[real(value, "a function that takes its memory") for value in args], **kwargs)


def parameter(recorder: Recorder, original: Any, cls: type, /, data: Any = None, *args: Any, **kwargs: Any) -> Any:
    return original(cls, real(data, "nn.Parameter"), *args, **kwargs)
