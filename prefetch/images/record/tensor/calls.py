"""Records a call on a tensor by recording it on each of the images that the tensor is made of."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torchvision import tv_tensors

from ...._patching import Original
from ...._stock_code import StockCode
from ...model.recorded import TENSOR, Call, Lowering, RecordedImage, RecordedTensor, Row, Unsupported
from ...model.unhooked import Unhooked
from ...sources.memory import snapshot
from ..recorder import AFTER_MIXING, Recorder
from .lazy_tensors import lazy_tensor, live_tensor_recording, real, tensor_recording
from .recordings import TensorRecording

_STACK = StockCode((torch, "stack"))
_MOST_FRAMES = 256  # A larger stack of real images is probably a whole dataset.


def can_start_tensor(value: Any) -> bool:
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


def start_tensor(recorder: Recorder, value: Any) -> TensorRecording | None:
    """A recording for a copy of a real tensor."""
    if not can_start_tensor(value):
        return None
    shape = tuple(value.shape)
    images = value.as_subclass(torch.Tensor)
    images = [images] if len(shape) == 3 else images.reshape(-1, *shape[-3:])
    rows: list[Row] = [RecordedImage.of(snapshot(image), TENSOR) for image in images]
    return TensorRecording(RecordedTensor(shape, torch.uint8, rows, kind=type(value)), recorder.notes.take_unplaced())


def has_channels(recorded: RecordedTensor) -> bool:
    """Whether the third dimension from the end is the images' channels. In a stack of masks it is not."""
    return len(recorded.shape) >= 3 and recorded.shape[-3] == recorded.image_shape[0]


def is_plain(recording: TensorRecording | None) -> bool:
    """Whether it is its images and no more."""
    return recording is not None and not recording.recorded.mixes


def mapped(recorder: Recorder, recorded: RecordedTensor, lowering: Lowering, call: Call) -> RecordedTensor:
    """The tensor after a call that treats each image by itself. Raises Unsupported if it cannot be recorded."""
    if recorded.mixes:
        raise Unsupported(AFTER_MIXING)
    rows: list[Row] = [
        recorder.lowered(row, lowering, call) if isinstance(row, RecordedImage) else row for row in recorded.rows
    ]
    first = next(row for row in rows if isinstance(row, RecordedImage))
    if len(rows) > 1:
        with Unhooked():
            rows = [row if isinstance(row, RecordedImage) else call(row.clone()) for row in rows]
    shape, size = recorded.shape, first.shape
    if has_channels(recorded):
        shape = (*shape[:-3], *size)
    elif size[0] == recorded.image_shape[0]:
        shape = (*shape[:-2], *size[1:])
    else:
        raise Unsupported("changes the channels of a tensor that has none")
    if shape != recorded.shape and recorded.channels_last:
        raise Unsupported("comes after the change to channels_last; pass memory_format= to CudaPrefetcher instead")
    return RecordedTensor(shape, first.levels.dtype, rows, (), recorded.kind, recorded.channels_last)


def laid_out(recorded: RecordedTensor, function: Original = torch.Tensor.contiguous) -> RecordedTensor:
    """After a call that may change only its strides. They show in a lone image, which is computed without a stack."""
    row, *others = recorded.rows
    if others or not isinstance(row, RecordedImage):
        return recorded
    return recorded._replace(rows=[row.followed_by(Call(function, (), {}))])


def for_real(function: Original, tensor: torch.Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with Unhooked():
        return function(real(tensor), *args, **kwargs)


def stack(recorder: Recorder, tensors: Sequence[Any], *, join: bool = False) -> torch.Tensor | None:
    """torch.stack, or with `join` torch.cat, along the first dimension. None if all are real or they differ."""
    for tensor in tensors:  # One that is computed here takes its aliases with it, earlier ones too.
        live_tensor_recording(recorder, tensor)
    recordings = [*map(tensor_recording, tensors)]
    first = next((recording.recorded for recording in recordings if recording is not None), None)
    if first is None or (join and len(first.shape) < 4):
        return None
    size, rows, length = first.image_shape, list[Row](), 0
    for tensor, recording in zip(tensors, recordings):
        part: Any = tensor if recording is None else recording.recorded
        if recording is None and not (isinstance(part, torch.Tensor) and part.is_cpu and part.layout == torch.strided):
            return None
        if part.dtype != first.dtype or tuple(part.shape[join:]) != first.shape[join:]:
            return None
        if recording is None:
            if part.requires_grad:
                return None
            rows += real(part).as_subclass(torch.Tensor).reshape(-1, *size).clone()
        elif is_plain(recording) and not part.channels_last and part.image_shape == size:
            rows += part.rows
        else:
            return None
        length += part.shape[0] if join else 1
    paths = dict.fromkeys(recording.names for recording in recordings if recording is not None)
    names = tuple(dict.fromkeys(name for path in paths for name in path))
    return lazy_tensor(laid_out(RecordedTensor((length, *first.shape[join:]), first.dtype, rows)), names)


def collate(recorder: Recorder, original: Original, batch: Any, /, **options: Any) -> Any:
    """default_collate, for tensors."""
    if _STACK.replaced():
        return original(batch, **options)
    stacked = stack(recorder, batch) if any(map(tensor_recording, batch)) else None
    if stacked is None:
        stacked = recorder.batch.stack(batch)
    return original(batch, **options) if stacked is None else stacked


def with_pixels(recorder: Recorder, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """For torch's few functions that take a tensor's memory without asking its class."""
    return original(*[real(value, "a function that takes its memory") for value in args], **kwargs)


def parameter(recorder: Recorder, original: Original, cls: type, /, data: Any = None, *args: Any, **kwargs: Any) -> Any:
    return original(cls, real(data, "nn.Parameter"), *args, **kwargs)
