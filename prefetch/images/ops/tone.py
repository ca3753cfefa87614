"""Changes that first measure the whole image: contrast, autocontrast and equalize."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..backends.protocol import Launch, Memory, Target
from ..kernels.common import (
    FLOAT,
    HEIGHT,
    PARAMETERS,
    PILLOW,
    WIDTH,
    Value,
    blend,
    clip,
    grey,
    images,
    integer,
    pack,
    rounding,
    table_row,
    unpack,
)
from ..kernels.lazy import jit
from ..recorded import RecordedImage, Unsupported
from .arguments import is_v2, lowers
from .colour import blend_gain, blended, greyed, prepared
from .op import BLOCK_PIXELS, PixelOp

if TYPE_CHECKING:
    import triton.language as tl

CONTRAST, AUTOCONTRAST, EQUALIZE = range(3)


@lowers("adjust_contrast")
def contrast(recorded: RecordedImage, contrast_factor: float) -> RecordedImage:
    gain = blend_gain(contrast_factor)
    recorded, arithmetic = prepared(recorded)
    parameters = (CONTRAST, arithmetic, recorded.channels == 1, contrast_factor)
    return recorded.push("tone", *parameters, exact=arithmetic == PILLOW, gain=gain)


@lowers("autocontrast")
def autocontrast(recorded: RecordedImage) -> RecordedImage:
    recorded, arithmetic = prepared(recorded)
    return recorded.push("tone", AUTOCONTRAST, arithmetic, recorded.channels == 1, 0, exact=arithmetic == PILLOW)


@lowers("equalize")
def equalize(recorded: RecordedImage) -> RecordedImage:
    recorded, arithmetic = prepared(recorded)
    if arithmetic == FLOAT and not is_v2(recorded):
        raise Unsupported("takes only uint8 pixels")
    return recorded.push("tone", EQUALIZE, arithmetic, recorded.channels == 1, 0, exact=arithmetic == PILLOW)


def reference(
    image: torch.Tensor, height: int, width: int, kind: float, arithmetic: float, one_channel: float, factor: float
) -> torch.Tensor:
    if kind == CONTRAST:
        # Pillow's weights add up to one, so they leave a grey image as it is.
        mean = greyed(image, PILLOW if one_channel else arithmetic).double().mean()
        return blended(((mean + 0.5).floor() if arithmetic == PILLOW else mean).float(), image, factor, arithmetic)

    pixels = image.reshape(-1, 3).long()
    levels = torch.arange(256, device=image.device)[:, None]
    low, high = pixels.amin(0), pixels.amax(0)
    if kind == AUTOCONTRAST:
        spread = (high - low).clamp(min=1).double()
        scale = torch.full_like(spread, 255) / spread
        table = torch.where(high > low, (levels * scale - low * scale + 0.5 * (arithmetic == FLOAT)).long(), levels)
    else:
        counts = pixels.new_zeros(256, 3).scatter_add_(0, pixels, torch.ones_like(pixels))
        step = (len(pixels) - counts.gather(0, high[None])) // 255
        table = torch.where(step > 0, (counts.cumsum(0) - counts + step // 2) // step.clamp(min=1), levels)
    return table.clamp(0, 255).byte().gather(0, pixels).view(height, width, 3)


@jit
def _mean(source: Value, area: Value, arithmetic: Value, BLOCK: tl.constexpr) -> Value:
    sums = tl.zeros([BLOCK], tl.int32)
    start = 0
    while start < area:
        pixel = start + tl.arange(0, BLOCK)
        red, green, blue = unpack(tl.load(source + pixel, pixel < area, 0))
        sums += grey(red, green, blue, arithmetic)
        start += BLOCK
    return tl.sum(sums.to(tl.int64)).to(tl.float64) / area.to(tl.float64)


@jit
def _stretched(source: Value, area: Value, shift: Value, arithmetic: Value, BLOCK: tl.constexpr) -> Value:
    lows, highs = tl.full([BLOCK], 255, tl.int32), tl.zeros([BLOCK], tl.int32)
    start = 0
    while start < area:
        level = tl.load(source + tl.minimum(start + tl.arange(0, BLOCK), area - 1)) >> shift & 255
        lows, highs = tl.minimum(lows, level), tl.maximum(highs, level)
        start += BLOCK
    low, high, levels = tl.min(lows), tl.max(highs), tl.arange(0, 256)
    scale = 255.0 / tl.maximum(high - low, 1).to(tl.float64)
    stretched = (levels.to(tl.float64) * scale - low.to(tl.float64) * scale + rounding(arithmetic)).to(tl.int32)
    return tl.where(high > low, clip(stretched, 0, 255), levels)


@jit
def _equalized(source: Value, area: Value, shift: Value, BLOCK: tl.constexpr) -> Value:
    counts, levels = tl.zeros([256], tl.int32), tl.arange(0, 256)
    start = 0
    while start < area:
        pixel = start + tl.arange(0, BLOCK)
        counts += tl.histogram(tl.load(source + pixel, pixel < area, 0) >> shift & 255, 256).to(tl.int32)
        start += BLOCK
    counts -= tl.where(levels == 0, start - area, 0)  # The last block's overhang read as zeros.
    high = tl.max(tl.where(counts > 0, levels, 0))
    step = tl.sum(tl.where(levels < high, counts, 0)) // 255
    equalized = (tl.cumsum(counts, 0) - counts + step // 2) // tl.maximum(step, 1)
    return tl.where(step > 0, tl.minimum(equalized, 255), levels).to(tl.int32)


@jit
def kernel(packed: Value, table: Value, scratch: Value, columns: Value, BLOCK: tl.constexpr) -> None:
    row = table_row(packed, table, tl.program_id(0), columns)
    source, target = images(scratch, row)
    area = integer(row + HEIGHT) * integer(row + WIDTH)
    kind, arithmetic = integer(row + PARAMETERS), integer(row + PARAMETERS + 1)

    # What each level becomes, for the three channels in one word.
    if kind == CONTRAST:
        mean = _mean(source, area, tl.where(integer(row + PARAMETERS + 2) != 0, PILLOW, arithmetic), BLOCK)
        mean = tl.where(arithmetic == PILLOW, tl.floor(mean + 0.5), mean)
        level = blend(mean.to(tl.float32), tl.arange(0, 256), tl.load(row + PARAMETERS + 3).to(tl.float32), arithmetic)
        mapping = pack(level, level, level)
    else:
        mapping = tl.zeros([256], tl.int32)
        shift = 0
        while shift < 24:
            if kind == AUTOCONTRAST:
                mapping |= _stretched(source, area, shift, arithmetic, BLOCK) << shift
            else:
                mapping |= _equalized(source, area, shift, BLOCK) << shift
            shift += 8

    start = 0
    while start < area:
        pixel = start + tl.arange(0, BLOCK)
        red, green, blue = unpack(tl.load(source + pixel, pixel < area, 0))
        word = tl.gather(mapping, red, 0) & 0xFF | tl.gather(mapping, green, 0) & 0xFF00
        tl.store(target + pixel, word | tl.gather(mapping, blue, 0) & 0xFF0000, pixel < area)
        start += BLOCK


class _Tone(PixelOp):
    def run_kernel(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        """One program takes a whole image, once to measure it and once to change it."""
        arguments = (memory.packed, launch.table, memory.scratch, launch.columns, 8 * BLOCK_PIXELS)
        kernel.launch((launch.rows,), *arguments, num_warps=16)


_Tone("tone", reference, kernel)
