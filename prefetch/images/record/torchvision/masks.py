"""What version 2's functionals do to a plane of a `tv_tensors.Mask`.

torchvision gives the image and the mask the same arguments, so they stay aligned whichever of them is recorded.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as v2

from ...model.recorded import Lowering, RecordedImage, Unsupported
from ...ops.arguments import filter_name
from .lowerings import LOWERINGS

_RESAMPLING = ("resize", "resized_crop", "rotate", "affine", "perspective")
# torchvision's other functionals pass a mask through, or use tensor operations that a lazy tensor records anyway.
FUNCTIONALS = frozenset(("horizontal_flip", "vertical_flip", "crop", "center_crop", "pad", *_RESAMPLING))


@functools.cache
def _resize_takes_a_filter() -> bool:
    """Later versions resize a mask with nearest-exact if they are asked to."""
    return "interpolation" in inspect.signature(v2.resize_mask).parameters


def lowering(name: str) -> Lowering:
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


@functools.lru_cache(64)
def on_a_plane(functional: Callable[..., Any], kernel: Callable[..., Any]) -> Callable[..., torch.Tensor]:
    """The mask's own kernel, for a recorded image to replay."""

    def call(plane: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        return kernel(plane.as_subclass(tv_tensors.Mask), *args, **kwargs).as_subclass(torch.Tensor)

    call.__name__, call.__module__ = functional.__name__, functional.__module__
    return call
