"""Starts a recording from a real mask.

Each plane of a mask is a one-channel recorded image. Its levels are places in a palette, and its table of levels is
that palette, so a mask of any integer dtype travels at a byte a pixel.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import torch
from torchvision import tv_tensors

from ...model.levels import RAW, Levels
from ...model.recorded import TENSOR, Call, RecordedImage, RecordedTensor
from ...sources.memory import InMemory
from ..recorder import Recorder
from .recordings import TensorRecording

_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32)
_LARGEST = 1 << 24  # torchvision resamples masks as float32, which changes larger values.


@functools.cache
def _counting(dtype: torch.dtype, used: int) -> Levels:
    return RAW[1] if dtype == torch.uint8 else Levels(RAW[1].table.to(dtype), used)


def _indexed(mask: torch.Tensor) -> tuple[np.ndarray, Levels] | None:
    """A copy of the mask as levels, and their values. None if no palette can hold them."""
    values = mask.numpy()
    if values.dtype in (np.uint8, np.bool_):
        return values.astype(np.uint8), _counting(mask.dtype, 256)
    if values.dtype.kind == "i":
        levels, low, high = values.astype(np.uint8), values.min(), values.max()
        if low >= 0 and high <= 255:
            return levels, _counting(mask.dtype, 255 + (high == 255))  # A spare level can hold a fill such as -100.
    # A mask has long runs of one value, and sorting their starts is much quicker than sorting it all.
    flat = values.reshape(-1)
    bits = flat.view(np.int32) if values.dtype == np.float32 else flat  # Which tell 0.0 from -0.0.
    starts = np.flatnonzero(np.concatenate([[True], bits[1:] != bits[:-1]]))
    palette, places = np.unique(bits[starts], return_inverse=True)
    palette = palette.view(values.dtype)
    if len(palette) > 256 or not (palette.min() >= -_LARGEST and palette.max() <= _LARGEST):
        return None
    table = torch.from_numpy(np.resize(palette, (1, 1, 256)))
    levels = np.repeat(places.astype(np.uint8), np.diff(starts, append=len(flat)))
    return levels.reshape(values.shape), Levels(table, len(palette))


def start_mask(recorder: Recorder, mask: torch.Tensor) -> TensorRecording | None:
    """A recording for a copy of a real mask, or None if it is better left to torchvision."""
    if mask.dtype not in _DTYPES or mask.ndim < 2 or not mask.numel():
        return None
    if mask.requires_grad or not mask.is_cpu or mask.layout != torch.strided:
        return None
    shape = tuple(mask.shape)
    found = _indexed(mask.as_subclass(torch.Tensor))
    if found is None:
        return None
    indexed, levels = found
    calls = () if levels is RAW[1] else (Call(levels.look_up, (), {}),)
    planes = map(InMemory, indexed.reshape(math.prod(shape[:-2]), *shape[-2:], 1))
    model = RecordedImage.of(next(planes), TENSOR)._replace(levels=levels, is_mask=True, calls=calls)
    rows = [model, *(model._replace(source=plane) for plane in planes)]
    return TensorRecording(RecordedTensor(shape, mask.dtype, rows, kind=tv_tensors.Mask), ())
