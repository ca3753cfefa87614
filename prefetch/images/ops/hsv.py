"""Turning the hue, as Pillow does it and as torchvision does for tensors. colour.py's op calls these."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..kernels.common import FLOAT, Value, Values, clip
from ..kernels.lazy import jit

if TYPE_CHECKING:
    import triton.language as tl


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
    choices = torch.stack([value.int(), q, p, p, t, value.int()], -1)
    return choices.gather(-1, torch.stack([sector, (sector + 4) % 6, (sector + 2) % 6], -1).long()).byte()


def tensor_reference(image: torch.Tensor, turn: float, arithmetic: float) -> torch.Tensor:
    red, green, blue = image.float().unbind(-1)
    value = torch.maximum(torch.maximum(red, green), blue)
    spread = value - torch.minimum(torch.minimum(red, green), blue)
    lead = torch.where(green == value, blue - red + 2 * spread, red - green + 4 * spread)
    sixths = torch.where(red == value, green - blue, lead) / spread.clamp(min=1) + 6 * turn
    places = torch.stack([(sixths + offset) % 6 for offset in (5, 3, 1)], -1)
    result = value[..., None] - spread[..., None] * torch.minimum(places, 4 - places).clamp(0, 1)
    return (result + 0.5 if arithmetic == FLOAT else result * (255.999 / 255)).byte()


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
def _on_wheel(place: Value, value: Value, spread: Value, arithmetic: Value) -> Value:
    place -= 6.0 * tl.floor(place / 6.0)
    level = value.to(tl.float32) - spread.to(tl.float32) * clip(tl.minimum(place, 4.0 - place), 0.0, 1.0)
    return tl.where(arithmetic == FLOAT, level + 0.5, level * (255.999 / 255)).to(tl.int32)


@jit
def tensor_kernel(red: Value, green: Value, blue: Value, turn: Value, arithmetic: Value) -> Values:
    value = tl.maximum(tl.maximum(red, green), blue)
    spread = value - tl.minimum(tl.minimum(red, green), blue)
    lead = tl.where(green == value, blue - red + 2 * spread, red - green + 4 * spread)
    sixths = _share(tl.where(red == value, green - blue, lead), spread).to(tl.float32) + (6.0 * turn).to(tl.float32)
    return (
        _on_wheel(sixths + 5.0, value, spread, arithmetic),
        _on_wheel(sixths + 3.0, value, spread, arithmetic),
        _on_wheel(sixths + 1.0, value, spread, arithmetic),
    )
