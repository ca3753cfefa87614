"""Changes of form and of levels. They cost no pass: the last resample looks the levels up."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from ..recorded import PIL, TENSOR, TV_IMAGE, RecordedImage, Unsupported
from .arguments import lowers

_DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32)


def _map_levels(recorded: RecordedImage, key: Hashable, function: Any) -> None:
    levels = recorded.levels.then(key, function)
    if levels.dtype not in _DTYPES:
        raise Unsupported(f"makes {levels.dtype} pixels; use float32")
    if levels.table.shape != recorded.levels.table.shape:
        raise Unsupported("changes the number of channels; give one mean and one std a channel")
    recorded.levels = levels
    if recorded.erasures:
        recorded.erasures = tuple(part._replace(values=function(part.values.clone())) for part in recorded.erasures)


def _hashable(value: Any) -> Hashable:
    if hasattr(value, "tolist"):
        if len(value.reshape(-1)) > 3:
            raise Unsupported("has a mean or std for each pixel; do it in batch_transform=")
        return value.dtype, _hashable(value.tolist())
    if isinstance(value, (list, tuple)):
        return tuple([item if type(item) is float else _hashable(item) for item in value])
    return value


@lowers("normalize", "convert_image_dtype", "to_dtype")
def pointwise(recorded: RecordedImage, *args: Any, **kwargs: Any) -> None:
    if recorded.form == PIL:
        raise Unsupported("needs a tensor; put ToTensor before it")
    call = recorded.calls[-1]
    _map_levels(recorded, (call.function, _hashable(args), *kwargs, _hashable([*kwargs.values()])), call)


@lowers("pil_to_tensor")
def pil_to_tensor(recorded: RecordedImage) -> None:
    if recorded.form != PIL:
        raise Unsupported("needs a PIL image")
    recorded.form = TENSOR


@lowers("to_tensor")
def to_tensor(recorded: RecordedImage) -> None:
    pil_to_tensor(recorded)
    dtype = torch.get_default_dtype()
    _map_levels(recorded, dtype, lambda levels: levels.to(dtype).div(255))


@lowers("to_image")
def to_image(recorded: RecordedImage) -> None:
    recorded.form = TV_IMAGE


def to_pure_tensor(recorded: RecordedImage, kind: type) -> None:
    recorded.form = TENSOR


CONVERSIONS = {"normalize", "convert_image_dtype", "to_dtype", "pil_to_tensor", "to_tensor", "to_image", "as_subclass"}
