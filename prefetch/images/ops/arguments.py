"""The arguments that several lowerings read."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from PIL import ImageColor
from torchvision.transforms import InterpolationMode

from ..model.levels import LARGEST_INTEGER
from ..model.recorded import RecordedImage, Unsupported

# As torchvision or Pillow takes them.
Interpolation: TypeAlias = InterpolationMode | str | int
Fill = float | list[float] | tuple[float, ...] | None

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}


def is_v2(recorded: RecordedImage) -> bool:
    return ".v2." in getattr(recorded.calls[-1].function, "__module__", "")


def is_v1(recorded: RecordedImage) -> bool:
    return getattr(recorded.calls[-1].function, "__module__", "") == "torchvision.transforms.functional"


def pair(value: Any) -> tuple[Any, Any]:
    """From one number, or a list of one or two."""
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    first, second = values * 2 if len(values) == 1 else values
    return first, second


def filter_name(interpolation: Interpolation) -> str:
    value: Any = getattr(interpolation, "value", interpolation)
    return _PILLOW_FILTERS.get(value, value)


def no_kernel(interpolation: Interpolation) -> Unsupported:
    return Unsupported(f"has no kernel for {filter_name(interpolation)} interpolation here; use bilinear")


def pillow_fill(recorded: RecordedImage, colour: Any) -> Any:
    """A colour as Pillow takes it, as torchvision takes it."""
    if isinstance(colour, str):
        return ImageColor.getcolor(colour, "RGB" if recorded.channels == 3 else "L")
    if isinstance(colour, int) and recorded.channels == 3:  # Pillow reads one number as 0xBBGGRR.
        return colour & 255, colour >> 8 & 255, colour >> 16 & 255
    if colour is None or isinstance(colour, int):
        return colour
    if not isinstance(colour, tuple) or len(colour) != recorded.channels or not all(type(v) is int for v in colour):
        raise Unsupported(f"has fillcolor={colour}; give a tuple of whole numbers, one a channel")
    return colour


def fill_values(recorded: RecordedImage, fill: Fill) -> list[float]:
    """One output value a channel."""
    values = list(fill) if isinstance(fill, (list, tuple)) else [fill or 0]
    if len(values) not in (1, recorded.channels):
        raise Unsupported(f"has fill={fill}; give one number, or one a channel")
    dtype = recorded.levels.dtype
    if dtype.is_floating_point:
        if any(values):
            values = torch.tensor(values, dtype=dtype, device="cpu").tolist()
    else:
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if any(v != int(v) or not low <= v <= high or abs(v) > LARGEST_INTEGER for v in values):
            raise Unsupported(f"has fill={fill}; give whole numbers from {low} to {high}")
    return values * (recorded.channels // len(values))


def fill_levels(recorded: RecordedImage, fill: Fill) -> tuple[RecordedImage, tuple[int, ...]] | None:
    """The three levels that give this fill, with the image whose levels they are. None if there are none."""
    values = fill_values(recorded, fill)
    if recorded.is_raw:
        return recorded, tuple(map(int, values)) * (3 // recorded.channels)
    found = recorded.levels.with_values(values)
    return found and (recorded._replace(levels=found[0]), found[1] * (3 // recorded.channels))
