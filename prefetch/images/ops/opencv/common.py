"""What OpenCV's ops share: its codes, its rounding, its borders and its cubic filter.

The codes are spelled out since OpenCV is optional.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ...model.recorded import RecordedImage, Unsupported
from .. import lookup
from ..kernels.common import Value, clip
from ..kernels.lazy import jit

if TYPE_CHECKING:
    import triton.language as tl

NEAREST, LINEAR, CUBIC = range(3)
CONSTANT, REPLICATE, REFLECT, WRAP, REFLECT_101 = range(5)


def as_bytes(recorded: RecordedImage) -> RecordedImage:
    """The same image, with levels that are its pixels. OpenCV's arithmetic for floats is another."""
    if recorded.levels.dtype != torch.uint8:
        raise Unsupported("works on float pixels here; move it before Normalize or ToFloat")
    return lookup.for_colour(recorded)


def fill_colour(recorded: RecordedImage, fill: Any) -> tuple[int, ...]:
    """albumentations repeats a float for each channel, while OpenCV takes an int for the first channel alone."""
    values = [fill] * 3 if isinstance(fill, float) else [fill] if isinstance(fill, int) else list(fill)
    if len(values) > 4 or any(value != int(value) or not 0 <= value <= 255 for value in values):
        raise Unsupported(f"has fill={fill}; give whole numbers from 0 to 255")
    if recorded.channels == 1:
        return (int(values[0]),) * 3
    if len(values) == 1 and values[0]:
        raise Unsupported(f"has fill={fill}, which OpenCV's functions read in different ways; give one value a channel")
    return tuple(int(value) for value in [*values, 0, 0][:3])


def folded(position: torch.Tensor, size: int, border: float) -> torch.Tensor:
    """The pixel that a position outside the image stands for. With a constant border, the nearest."""
    if border in (CONSTANT, REPLICATE):
        return position.clamp(0, size - 1)
    if border == WRAP:
        return position % size
    period = 2 * size if border == REFLECT else max(2 * size - 2, 1)
    position = position % period
    return torch.where(position < size, position, period - position - int(border == REFLECT))


@jit
def fold(position: Value, size: Value, border: Value) -> Value:
    result = clip(position, 0, size - 1)
    if border > REPLICATE:
        period = tl.where(border == WRAP, size, tl.where(border == REFLECT, 2 * size, tl.maximum(2 * size - 2, 1)))
        result = position % period
        result = tl.where(result < 0, result + period, result)
        result = tl.where(result < size, result, period - result - (border == REFLECT).to(tl.int32))
    return result


def cubic_weights(t: torch.Tensor) -> list[torch.Tensor]:
    """For the pixels at -1, 0, 1 and 2."""

    def inner(x: torch.Tensor) -> torch.Tensor:
        return (1.25 * x - 2.25) * x * x + 1.0

    def outer(x: torch.Tensor) -> torch.Tensor:
        return ((-0.75 * x + 3.75) * x - 6.0) * x + 3.0

    return [outer(t + 1.0), inner(t), inner(1.0 - t), outer(2.0 - t)]


@jit
def cubic_weight(t: Value, tap: Value) -> Value:
    x = tl.abs(t + (1 - tap))
    return tl.where((tap == 0) | (tap == 3), ((-0.75 * x + 3.75) * x - 6.0) * x + 3.0, (1.25 * x - 2.25) * x * x + 1.0)
