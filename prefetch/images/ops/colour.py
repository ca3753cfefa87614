"""Changes that need only the pixel itself.

torchvision does these with Pillow for PIL images and with its own formulas for tensors. The two
disagree about grey and hue, so a step says which it stands for.
"""

from __future__ import annotations

import torch

from ..levels import RAW
from ..recorded import PIL, RecordedImage, Unsupported
from .arguments import lowers

BRIGHTNESS, SATURATION, HUE, GREY, POSTERIZE, SOLARIZE, SOLARIZE_ADD = range(7)


def _push(recorded: RecordedImage, kind: int, amount: float = 0, limit: float = 0) -> None:
    recorded.push("colour", kind, recorded.form == PIL, amount, limit)


def check_factor(factor: float) -> None:
    if factor < 0:
        raise Unsupported("has a negative factor")


@lowers("adjust_brightness")
def brightness(recorded: RecordedImage, brightness_factor: float) -> None:
    check_factor(brightness_factor)
    _push(recorded, BRIGHTNESS, brightness_factor)


@lowers("adjust_saturation")
def saturation(recorded: RecordedImage, saturation_factor: float) -> None:
    check_factor(saturation_factor)
    if recorded.channels == 3:
        _push(recorded, SATURATION, saturation_factor)


@lowers("adjust_hue")
def hue(recorded: RecordedImage, hue_factor: float) -> None:
    if abs(hue_factor) > 0.5:
        raise Unsupported("turns the hue by more than half")
    if recorded.channels == 3:
        _push(recorded, HUE, int(hue_factor * 255) % 256 if recorded.form == PIL else hue_factor % 1)


@lowers("rgb_to_grayscale")
def grayscale(recorded: RecordedImage, num_output_channels: int = 1) -> None:
    recorded.require_raw()
    if num_output_channels not in RAW:
        raise Unsupported("has neither 1 nor 3 output channels")
    if recorded.channels == 3:
        _push(recorded, GREY)
    recorded.channels, recorded.levels = num_output_channels, RAW[num_output_channels]


@lowers("posterize")
def posterize(recorded: RecordedImage, bits: int) -> None:
    if not isinstance(bits, int) or not 1 <= bits <= 8:
        raise Unsupported("keeps a number of bits outside 1 to 8")
    _push(recorded, POSTERIZE, 256 - (256 >> bits))


@lowers("solarize")
def solarize(recorded: RecordedImage, threshold: float) -> None:
    if recorded.form != PIL and not 0 <= threshold <= 255:
        raise Unsupported("has a threshold outside 0 to 255")
    _push(recorded, SOLARIZE, 0, threshold)


@lowers("invert")
def invert(recorded: RecordedImage) -> None:
    solarize(recorded, 0)


def solarize_add(recorded: RecordedImage, add: int, thresh: int = 128) -> None:
    check_factor(add)
    _push(recorded, SOLARIZE_ADD, add, thresh)


def grey(image: torch.Tensor, pillow: float) -> torch.Tensor:
    red, green, blue = image.int().split(1, -1)
    if pillow:
        return (red * 19595 + green * 38470 + blue * 7471 + 32768) >> 16
    return (red * 0.2989 + green * 0.587 + blue * 0.114).int()


def blend(base: torch.Tensor | float, image: torch.Tensor, factor: float) -> torch.Tensor:
    """base + factor * (image - base), in float32 and cut off, as Pillow does it."""
    return ((image.float() - base) * factor + base).clamp(0, 255).to(torch.uint8)


def _turn_hue_pillow(image: torch.Tensor, turn: int) -> torch.Tensor:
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


def _turn_hue_tensor(image: torch.Tensor, turn: float) -> torch.Tensor:
    red, green, blue = image.float().unbind(-1)
    value = torch.maximum(torch.maximum(red, green), blue)
    spread = value - torch.minimum(torch.minimum(red, green), blue)
    lead = torch.where(green == value, blue - red + 2 * spread, red - green + 4 * spread)
    sixths = torch.where(red == value, green - blue, lead) / spread.clamp(min=1) + 6 * turn
    places = torch.stack([(sixths + offset) % 6 for offset in (5, 3, 1)], -1)
    result = value[..., None] - spread[..., None] * torch.minimum(places, 4 - places).clamp(0, 1)
    return (result * (255.999 / 255)).byte()


def reference(
    image: torch.Tensor, height: int, width: int, kind: float, pillow: float, amount: float, limit: float
) -> torch.Tensor:
    if kind == BRIGHTNESS:
        return blend(0.0, image, amount)
    if kind == SATURATION:
        return blend(grey(image, pillow), image, amount)
    if kind == HUE:
        return _turn_hue_pillow(image, int(amount)) if pillow else _turn_hue_tensor(image, amount)
    if kind == GREY:
        return grey(image, pillow).byte().expand(-1, -1, 3)
    if kind == POSTERIZE:
        return image & int(amount)
    below = image.double() < limit
    if kind == SOLARIZE:
        return torch.where(below, image, 255 - image)
    return torch.where(below, (image.int() + int(amount)).clamp(max=255).byte(), image)
