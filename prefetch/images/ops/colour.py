"""Changes that need only the pixel itself.

torchvision does these with Pillow for PIL images, and each of its versions has formulas of its own for tensors. They
round differently, and disagree about grey and hue, so a step says whose arithmetic it stands for.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..model.closeness import EXACT, JUMP, Closeness
from ..model.levels import RAW
from ..model.recorded import PIL, RecordedImage, Unsupported
from . import convert, lookup, torchvision_check
from .arguments import is_v1
from .hsv import pillow_kernel, pillow_reference, tensor_kernel, tensor_reference
from .kernels.common import (
    HEIGHT,
    PARAMETERS,
    PILLOW,
    VERSION_1,
    VERSION_2,
    WIDTH,
    Value,
    blend,
    grey,
    images,
    integer,
    load_pixel,
    store_pixel,
    tile,
)
from .kernels.lazy import jit
from .op import PixelOp

if TYPE_CHECKING:
    import triton.language as tl

BRIGHTNESS, SATURATION, HUE, GREY, POSTERIZE, SOLARIZE = range(6)

CHECKED_FACTOR = 0.3
_HUE_GAIN = 4  # For tensors. Pillow's goes through 8-bit HSV, where one level can change everything.


def prepared(recorded: RecordedImage) -> tuple[RecordedImage, int]:
    """The image with levels that run from black to white, and the arithmetic that the stock op has for it."""
    recorded = lookup.for_colour(recorded)
    return recorded, PILLOW if recorded.form == PIL else VERSION_1 if is_v1(recorded) else VERSION_2


def closeness_of(
    recorded: RecordedImage, args: tuple[Any, ...], reference: Callable[..., torch.Tensor], *parameters: float
) -> Closeness:
    """Of a prepared image's last call, judged by what it and the op's reference make of these sample arguments."""
    if recorded.form == PIL or recorded.in_floats:
        return EXACT  # Floats are accounted for as the step is pushed.
    return torchvision_check.closeness(recorded.calls[-1].function, args, reference, *parameters)


def blend_gain(factor: float) -> float:
    if not 0 <= factor < math.inf:
        raise Unsupported("has a negative factor")
    return factor + abs(1 - factor)


def _push(recorded: RecordedImage, kind: int, amount: float = 0, limit: float = 0, gain: float = JUMP) -> RecordedImage:
    recorded, arithmetic = prepared(recorded)
    args = (3,) if kind == GREY else (CHECKED_FACTOR,)
    own = EXACT if kind >= POSTERIZE else closeness_of(recorded, args, reference, kind, arithmetic, CHECKED_FACTOR, 0)
    return recorded.push("colour", kind, arithmetic, amount, limit, closeness=own, gain=gain)


def brightness(recorded: RecordedImage, brightness_factor: float) -> RecordedImage:
    is_whole = isinstance(brightness_factor, numbers.Integral) and brightness_factor > 1
    if is_whole and recorded.form != PIL and recorded.levels.dtype == torch.uint8 and not is_v1(recorded):
        return convert.pointwise(recorded)  # Version 2 then multiplies in uint8, which wraps round.
    return _push(recorded, BRIGHTNESS, brightness_factor, gain=blend_gain(brightness_factor))


def saturation(recorded: RecordedImage, saturation_factor: float) -> RecordedImage:
    gain = blend_gain(saturation_factor)
    return _push(recorded, SATURATION, saturation_factor, gain=gain) if recorded.channels == 3 else recorded


def hue(recorded: RecordedImage, hue_factor: float) -> RecordedImage:
    if not abs(hue_factor) <= 0.5:
        raise Unsupported("turns the hue by more than half")
    if recorded.channels == 1:
        return recorded
    if recorded.form == PIL:
        return _push(recorded, HUE, int(hue_factor * 255) % 256)
    return _push(recorded, HUE, hue_factor, gain=_HUE_GAIN)


def grayscale(recorded: RecordedImage, num_output_channels: int = 1) -> RecordedImage:
    if num_output_channels not in RAW:
        raise Unsupported("has neither 1 nor 3 output channels")
    if recorded.channels == 1 and recorded.form != PIL and is_v1(recorded):
        return recorded  # It leaves a grey tensor as it is, however many channels are asked for.
    if recorded.channels == 3:
        recorded = _push(recorded, GREY, gain=1)
        recorded = recorded._replace(channels=1, levels=recorded.levels.then("first channel", lambda table: table[:1]))
    return convert.grayscale_to_rgb(recorded) if num_output_channels == 3 else recorded


def posterize(recorded: RecordedImage, bits: int) -> RecordedImage:
    if recorded.levels.dtype != torch.uint8:
        return convert.pointwise(recorded, bits)
    if not isinstance(bits, int) or not 1 <= bits <= 8:
        raise Unsupported("keeps a number of bits outside 1 to 8")
    return recorded if bits == 8 else _push(recorded, POSTERIZE, 256 - (256 >> bits))


def solarize(recorded: RecordedImage, threshold: float) -> RecordedImage:
    if recorded.levels.dtype != torch.uint8:
        return convert.pointwise(recorded, threshold)
    if recorded.form != PIL and not 0 <= threshold <= 255:
        raise Unsupported("has a threshold outside 0 to 255")
    limit = min(max(threshold, 0), 256)
    # torch compares in float32.
    return _push(recorded, SOLARIZE, 0, limit if recorded.form == PIL else float(np.float32(limit)))


def invert(recorded: RecordedImage) -> RecordedImage:
    if recorded.levels.dtype != torch.uint8:
        return convert.pointwise(recorded)
    return _push(recorded, SOLARIZE, gain=1)


def fused(one: torch.Tensor, other: float, addend: torch.Tensor) -> torch.Tensor:
    """one * other + addend in float32, rounded once."""
    return (one.double() * float(np.float32(other)) + addend.double()).float()


def greyed(image: torch.Tensor, arithmetic: float) -> torch.Tensor:
    if arithmetic == PILLOW:
        red, green, blue = image.int().split(1, -1)
        return ((red * 19595 + green * 38470 + blue * 7471 + 32768) >> 16).byte()
    red, green, blue = image.float().split(1, -1)
    if arithmetic == VERSION_1:
        return (red * 0.2989 + green * 0.587 + blue * 0.114).to(image.dtype)
    return fused(blue, 0.114, fused(green, 0.587, red * 0.2989)).to(image.dtype)


def blended(base: torch.Tensor, image: torch.Tensor, factor: float, arithmetic: float) -> torch.Tensor:
    """base + factor * (image - base), in float32."""
    base, levels = base.float(), image.float()
    if arithmetic == PILLOW:
        result = (levels - base) * factor + base
    elif arithmetic == VERSION_1:
        result = levels * factor + base * (1 - factor)
    else:
        result = fused(base, 1 - factor, levels * factor)
    return result.clamp(0, 255).to(image.dtype)


def reference(
    image: torch.Tensor, height: int, width: int, kind: float, arithmetic: float, amount: float, limit: float
) -> torch.Tensor:
    if kind == BRIGHTNESS:
        return blended(image.new_zeros(1), image, amount, arithmetic)
    if kind == SATURATION:
        return blended(greyed(image, arithmetic), image, amount, arithmetic)
    if kind == HUE:
        return (
            pillow_reference(image, int(amount))
            if arithmetic == PILLOW
            else tensor_reference(image, amount, arithmetic)
        )
    if kind == GREY:
        return greyed(image, arithmetic).expand(-1, -1, 3)
    if kind == POSTERIZE:
        return image & int(amount)
    return torch.where(image.double() < limit, image, 255 - image)


@jit
def _solarize(level: Value, limit: Value) -> Value:
    return tl.where(level < limit, level, 255 - level)


@jit
def kernel(
    packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr, FLOATS: tl.constexpr
) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    live = pixel < integer(row + HEIGHT) * integer(row + WIDTH)
    kind, arithmetic, amount = integer(row + PARAMETERS), integer(row + PARAMETERS + 1), tl.load(row + PARAMETERS + 2)
    red, green, blue = load_pixel(source, pixel, live, FLOATS)
    if kind <= SATURATION:
        base = tl.where(kind == BRIGHTNESS, 0, grey(red, green, blue, arithmetic, FLOATS))
        red = blend(base, red, amount, arithmetic, FLOATS)
        green = blend(base, green, amount, arithmetic, FLOATS)
        blue = blend(base, blue, amount, arithmetic, FLOATS)
    elif kind == HUE:
        if True if FLOATS else arithmetic != PILLOW:
            red, green, blue = tensor_kernel(red, green, blue, amount, arithmetic, FLOATS)
        else:
            red, green, blue = pillow_kernel(red, green, blue, amount.to(tl.int32))
    elif True if FLOATS else kind == GREY:
        red = grey(red, green, blue, arithmetic, FLOATS)
        green, blue = red, red
    elif kind == POSTERIZE:
        kept = amount.to(tl.int32)
        red, green, blue = red & kept, green & kept, blue & kept
    else:
        limit = tl.ceil(tl.load(row + PARAMETERS + 3)).to(tl.int32)
        red, green, blue = _solarize(red, limit), _solarize(green, limit), _solarize(blue, limit)
    store_pixel(target, pixel, red, green, blue, live, FLOATS)


OP = PixelOp("colour", reference, kernel, takes_floats=True)
