"""The register of lowerings, and the torchvision arguments that several of them read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ..recorded import RecordedImage, Unsupported

Lowering = TypeVar("Lowering", bound=Callable[..., None])

# By the name of the torchvision function. A lowering takes a recorded image in place of the image, then
# that function's own arguments, and changes the recorded image or raises Unsupported.
LOWERINGS: dict[str, Callable[..., None]] = {}

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def is_v2(recorded: RecordedImage) -> bool:
    return ".v2." in recorded.calls[-1].function.__module__


def filter_name(interpolation: Any) -> str:
    value = getattr(interpolation, "value", interpolation)
    return _PILLOW_FILTERS.get(value, value)


def no_kernel(interpolation: Any) -> Unsupported:
    return Unsupported(f"has no kernel for {filter_name(interpolation)} interpolation here; use bilinear")


def fill_colour(recorded: RecordedImage, fill: Any) -> tuple[int, ...]:
    values = list(fill) if isinstance(fill, (list, tuple)) else [fill or 0]
    if len(values) not in (1, recorded.channels) or any(v != int(v) or not 0 <= v <= 255 for v in values):
        raise Unsupported(f"has fill={fill}; give whole numbers from 0 to 255, one or one a channel")
    return tuple(int(value) for value in values) * (3 // len(values))
