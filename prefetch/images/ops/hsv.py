"""Turning the hue, as Pillow does it and as torchvision does for tensors. colour.py's op calls these."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .kernels.common import VERSION_1, Value, Values, clip, cut_off
from .kernels.lazy import jit

if TYPE_CHECKING:
    import triton.language as tl

TO_LEVELS = 255.999  # What torchvision multiplies by before it cuts a float off to uint8.


def _by_sector(
    sector: torch.Tensor, value: torch.Tensor, p: torch.Tensor, q: torch.Tensor, t: torch.Tensor
) -> torch.Tensor:
    places = torch.stack([sector, (sector + 4) % 6, (sector + 2) % 6], -1).long()
    return torch.stack([value, q, p, p, t, value], -1).gather(-1, places)


def pillow_reference(image: torch.Tensor, turn: int) -> torch.Tensor:
    """Through 8-bit HSV. One step of hue is six levels, so the widths of the floats matter."""
    red, green, blue = image.float().unbind(-1)
    value = torch.maximum(torch.maximum(red, green), blue)
    spread = value - torch.minimum(torch.minimum(red, green), blue)
    r, g, b = (((value - part) / spread.clamp(min=1)).double() for part in (red, green, blue))
    sixths = torch.where(red == value, b - g, torch.where(green == value, 2 + r - b, 4 + g - r)).float()
    # Tensors, since a GPU divides by a plain number through its reciprocal.
    six, full = (torch.full((1,), n, dtype=torch.float64, device=image.device) for n in (6, 255))
    h = ((sixths.double() / six + 1).frac().float().double() * 255).int()
    s = ((spread / value.clamp(min=1)).double() * 255).int()

    position = ((h + turn) % 256).double() * 6 / full
    sector, within = position.int() % 6, position.frac().float()
    fraction = (s.double() / full).float()
    shares = fraction.double(), (fraction * within).double(), fraction.double() * (1 - within.double())
    p, q, t = ((value.double() * (1 - share) + 0.5).int() for share in shares)
    return _by_sector(sector, value.int(), p, q, t).byte()


def tensor_reference(image: torch.Tensor, turn: float, arithmetic: float) -> torch.Tensor:
    """Through HSV in float32, operation for operation, since the result is cut off."""
    is_first = arithmetic == VERSION_1
    six, full = (torch.full((1,), n, dtype=torch.float32, device=image.device) for n in (6, 255))
    red, green, blue = (image / full if is_first else image.float() * (1 / 255)).unbind(-1)
    value = torch.maximum(torch.maximum(red, green), blue)
    spread = value - torch.minimum(torch.minimum(red, green), blue)
    s = spread / torch.where(spread == 0, 1, value)
    r, g, b = ((value - part) / torch.where(spread == 0, 1, spread) for part in (red, green, blue))
    sixths = torch.where(red == value, b - g, torch.where(green == value, 2 + r - b, 4 + g - r))
    position = (((sixths / six if is_first else sixths * (1 / 6)) + 1).frac() + turn) % 1 * 6
    sector, within = position.int() % 6, position.frac()
    shares = 1 - s, 1 - s * within, 1 - s * (1 - within) if is_first else s * within + (1 - s)
    levels = _by_sector(sector, value, *((value * share).clamp(0, 1) for share in shares))
    return (levels * (255 if image.is_floating_point() else TO_LEVELS)).to(image.dtype)


@jit
def _share(part: Value, whole: Value) -> Value:
    return tl.div_rn(part.to(tl.float32), tl.maximum(whole, 1).to(tl.float32)).to(tl.float64)


@jit
def _of_sector(sector: Value, value: Value, p: Value, q: Value, t: Value) -> Value:
    return tl.where(sector == 1, q, tl.where(sector == 4, t, tl.where((sector == 2) | (sector == 3), p, value)))


@jit
def pillow_kernel(red: Value, green: Value, blue: Value, turn: Value) -> Values:
    value = tl.maximum(tl.maximum(red, green), blue)
    spread = value - tl.minimum(tl.minimum(red, green), blue)
    r, g, b = _share(value - red, spread), _share(value - green, spread), _share(value - blue, spread)
    sixths = tl.where(red == value, b - g, tl.where(green == value, 2.0 + r - b, 4.0 + g - r)).to(tl.float32)
    circle = sixths.to(tl.float64) / 6.0 + 1.0
    h = (tl.where(circle >= 1.0, circle - 1.0, circle).to(tl.float32).to(tl.float64) * 255.0).to(tl.int32)
    s = (_share(spread, value) * 255.0).to(tl.int32)

    position = ((h + turn) & 255) * 6
    full = tl.full([1], 255, tl.int32)
    sector, within, fraction = position // 255 % 6, _share(position % 255, full), _share(s, full)
    level = value.to(tl.float64)
    p = (level * (1.0 - fraction) + 0.5).to(tl.int32)
    q = (level * (1.0 - (fraction * within).to(tl.float32).to(tl.float64)) + 0.5).to(tl.int32)
    t = (level * (1.0 - fraction * (1.0 - within)) + 0.5).to(tl.int32)
    return (
        _of_sector(sector, value, p, q, t),
        _of_sector((sector + 4) % 6, value, p, q, t),
        _of_sector((sector + 2) % 6, value, p, q, t),
    )


@jit
def _divided(value: Value, by: tl.constexpr, arithmetic: Value) -> Value:
    """Version 2 multiplies by the reciprocal."""
    return tl.div_rn(value, by) if arithmetic == VERSION_1 else value * (1 / by)


@jit
def tensor_kernel(
    red: Value, green: Value, blue: Value, turn: Value, arithmetic: Value, FLOATS: tl.constexpr
) -> Values:
    red, green = _divided(red.to(tl.float32), 255.0, arithmetic), _divided(green.to(tl.float32), 255.0, arithmetic)
    blue = _divided(blue.to(tl.float32), 255.0, arithmetic)
    value = tl.maximum(tl.maximum(red, green), blue)
    spread = value - tl.minimum(tl.minimum(red, green), blue)
    s, whole = tl.div_rn(spread, tl.where(spread == 0, 1.0, value)), tl.where(spread == 0, 1.0, spread)
    r, g, b = tl.div_rn(value - red, whole), tl.div_rn(value - green, whole), tl.div_rn(value - blue, whole)
    sixths = tl.where(red == value, b - g, tl.where(green == value, 2.0 + r - b, 4.0 + g - r))
    h = _divided(sixths, 6.0, arithmetic) + 1.0
    h = h - tl.floor(h) + turn.to(tl.float32)
    position = (h - tl.floor(h)) * 6.0
    sector, within = position.to(tl.int32) % 6, position - tl.floor(position)
    rising = tl.where(arithmetic == VERSION_1, 1.0 - s * (1.0 - within), s * within + (1.0 - s))
    p, q = clip(value * (1.0 - s), 0.0, 1.0), clip(value * (1.0 - s * within), 0.0, 1.0)
    t, scale = clip(value * rising, 0.0, 1.0), 255.0 if FLOATS else TO_LEVELS
    return (
        cut_off(_of_sector(sector, value, p, q, t) * scale, FLOATS),
        cut_off(_of_sector((sector + 4) % 6, value, p, q, t) * scale, FLOATS),
        cut_off(_of_sector((sector + 2) % 6, value, p, q, t) * scale, FLOATS),
    )
