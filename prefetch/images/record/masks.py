"""Records what torchvision's version 2 does to a `tv_tensors.Mask`.

Each plane of a mask is a one-channel recorded image. Its levels are places in a palette, and its table of levels is
that palette, so a mask of any integer dtype travels at a byte a pixel. torchvision gives the image and the mask the
same arguments, so they stay aligned whichever of them is recorded.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as v2

from ..levels import RAW, Levels
from ..ops import LOWERINGS
from ..ops.arguments import filter_name
from ..pixels import PixelsInMemory
from ..recorded import TENSOR, Call, RecordedImage, RecordedTensor, Unsupported
from .recorder import Recorder
from .stand_ins import TensorHandle

_RESAMPLING = ("resize", "resized_crop", "rotate", "affine", "perspective")
# torchvision's other functionals pass a mask through, or use tensor operations that a stand-in records anyway.
FUNCTIONALS = frozenset(("horizontal_flip", "vertical_flip", "crop", "center_crop", "pad", *_RESAMPLING))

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


def start(recorder: Recorder, mask: torch.Tensor) -> TensorHandle | None:
    """A handle for a copy of a real mask, or None if it is better left to torchvision."""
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
    planes = map(PixelsInMemory, indexed.reshape(math.prod(shape[:-2]), *shape[-2:], 1))
    model = RecordedImage.of(next(planes), TENSOR, 1, *shape[-2:])._replace(levels=levels, is_mask=True, calls=calls)
    rows = [model, *(model._replace(origin=plane) for plane in planes)]
    return TensorHandle(RecordedTensor(shape, mask.dtype, rows, kind=tv_tensors.Mask), ())


@functools.cache
def _resize_takes_a_filter() -> bool:
    """Later versions resize a mask with nearest-exact if they are asked to."""
    return "interpolation" in inspect.signature(v2.resize_mask).parameters


def lowering(name: str) -> Callable[..., RecordedImage]:
    return functools.partial(_lowered, name)


def _lowered(name: str, recorded: RecordedImage, /, *args: Any, **kwargs: Any) -> RecordedImage:
    if name == "pad" and any(isinstance(fill, (list, tuple)) for fill in (*args[1:2], kwargs.get("fill"))):
        raise Unsupported("fills a mask with several values")
    if name in _RESAMPLING:
        # A mask's kernel has fewer parameters than an image's, so a later positional argument would land on
        # `interpolation`. Python then refuses the call, and it is made for real.
        asked = filter_name(kwargs.get("interpolation"))
        is_exact = asked == "nearest-exact" and name == "resize" and _resize_takes_a_filter()
        kwargs["interpolation"] = "nearest-exact" if is_exact else "nearest"
    return LOWERINGS[name](recorded, *args, **kwargs)


def on_a_plane(functional: Callable[..., Any], kernel: Callable[..., Any]) -> Callable[..., torch.Tensor]:
    """The mask's own kernel, for a recorded image to replay."""

    def call(plane: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        return kernel(plane.as_subclass(tv_tensors.Mask), *args, **kwargs).as_subclass(torch.Tensor)

    call.__name__, call.__module__ = functional.__name__, functional.__module__
    return call
