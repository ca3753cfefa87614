"""Changes that first measure the whole image: contrast, autocontrast and equalize."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torchvision.transforms.v2 import functional as v2

from ..model.closeness import ROUNDING
from ..model.launch import Launch, Memory, Target
from ..model.recorded import RecordedImage, Unsupported
from . import convert, lookup
from .arguments import is_v2
from .colour import CHECKED_FACTOR, blend_gain, blended, closeness_of, greyed, prepared
from .kernels.common import (
    DATA,
    HEIGHT,
    PARAMETERS,
    PILLOW,
    VERSION_1,
    WIDTH,
    Value,
    Values,
    blend,
    cut_off,
    grey,
    images,
    integer,
    load_pixel,
    offset,
    pack,
    table_row,
    unpack,
)
from .kernels.lazy import jit
from .op import BLOCK_PIXELS, PixelOp

if TYPE_CHECKING:
    import triton.language as tl

CONTRAST, AUTOCONTRAST, EQUALIZE = range(3)

_SUMMED_EXACTLY = (1 << 24) // 255  # Pixels. torch adds up more than these with rounding, in an order of its own.
_ROOM = np.zeros(256, np.int32)  # In which the kernel keeps what each level of one image becomes.


def contrast(recorded: RecordedImage, contrast_factor: float) -> RecordedImage:
    gain = blend_gain(contrast_factor)
    recorded, arithmetic = prepared(recorded)
    own = closeness_of(recorded, (CHECKED_FACTOR,), reference, CONTRAST, arithmetic, False, CHECKED_FACTOR)
    if arithmetic != PILLOW and recorded.height * recorded.width > _SUMMED_EXACTLY:
        own = ROUNDING
    return recorded.push(
        "tone", CONTRAST, arithmetic, recorded.channels == 1, contrast_factor, data=_ROOM, closeness=own, gain=gain
    )


def autocontrast(recorded: RecordedImage) -> RecordedImage:
    recorded, arithmetic = prepared(recorded)
    own = closeness_of(recorded, (), reference, AUTOCONTRAST, arithmetic, False, 0)
    return recorded.push("tone", AUTOCONTRAST, arithmetic, recorded.channels == 1, 0, data=_ROOM, closeness=own)


def equalize(recorded: RecordedImage) -> RecordedImage:
    dtype = recorded.levels.dtype
    if dtype != torch.uint8 and not is_v2(recorded):
        raise Unsupported("takes only uint8 pixels")
    recorded = lookup.for_colour(_scaled_to(recorded, torch.uint8))
    # All three count in the same way. Version 2 takes any other dtype to uint8 and back.
    return _scaled_to(recorded.push("tone", EQUALIZE, PILLOW, recorded.channels == 1, 0, data=_ROOM), dtype)


def _scaled_to(recorded: RecordedImage, dtype: torch.dtype) -> RecordedImage:
    if recorded.levels.dtype == dtype:
        return recorded
    return convert.elementwise(recorded, ("scaled", dtype), lambda table: v2.to_dtype(table, dtype, scale=True))


def _stretched(image: torch.Tensor, arithmetic: float) -> torch.Tensor:
    levels = image.double() if arithmetic == PILLOW else image.float()
    low, spread = levels.amin((0, 1)), levels.amax((0, 1)) - levels.amin((0, 1))
    if arithmetic == PILLOW:
        scale = torch.full_like(spread, 255) / spread
        stretched = levels * scale - low * scale
    elif arithmetic == VERSION_1:
        stretched = (levels - low) * (torch.ones_like(spread) / spread * 255)
    else:
        stretched = (levels - low) / (spread * (1 / 255))
    return torch.where(spread > 0, stretched, levels).clamp(0, 255).to(image.dtype)


def reference(
    image: torch.Tensor,
    height: int,
    width: int,
    kind: float,
    arithmetic: float,
    one_channel: float,
    factor: float,
    data: torch.Tensor | None = None,
) -> torch.Tensor:
    if kind == CONTRAST:
        mean = (image[..., :1] if one_channel else greyed(image, arithmetic)).double().mean()
        return blended((mean + 0.5).floor() if arithmetic == PILLOW else mean, image, factor, arithmetic)
    if kind == AUTOCONTRAST:
        return _stretched(image, arithmetic)
    pixels, levels = image.reshape(-1, 3).long(), torch.arange(256, device=image.device)[:, None]
    counts = pixels.new_zeros(256, 3).scatter_add_(0, pixels, torch.ones_like(pixels))
    step = (len(pixels) - counts.gather(0, pixels.amax(0)[None])) // 255
    table = torch.where(step > 0, (counts.cumsum(0) - counts + step // 2) // step.clamp(min=1), levels)
    return table.clamp(0, 255).byte().gather(0, pixels).view(height, width, 3)


@jit
def _mean(row: Value, source: Value, area: Value, BLOCK: tl.constexpr, FLOATS: tl.constexpr) -> Value:
    arithmetic, one_channel = integer(row + PARAMETERS + 1), integer(row + PARAMETERS + 2) != 0
    sums = tl.zeros([BLOCK], tl.float64 if FLOATS else tl.int32)
    start = 0
    while start < area:
        pixel = start + tl.arange(0, BLOCK)
        red, green, blue = load_pixel(source, pixel, pixel < area, FLOATS)
        sums += tl.where(one_channel, red, grey(red, green, blue, arithmetic, FLOATS))
        start += BLOCK
    mean = tl.sum(sums.to(tl.float64)) / area.to(tl.float64)
    return tl.where(arithmetic == PILLOW, tl.floor(mean + 0.5), mean)


@jit
def _range(source: Value, area: Value, channel: Value, BLOCK: tl.constexpr, FLOATS: tl.constexpr) -> Values:
    lows, highs = tl.full([BLOCK], 255, tl.float32), tl.zeros([BLOCK], tl.float32)
    start = 0
    while start < area:
        pixel = tl.minimum(start + tl.arange(0, BLOCK), area - 1)
        if FLOATS:
            level = tl.load(source + (3 * pixel + channel)).to(tl.float32, bitcast=True)
        else:
            level = (tl.load(source + pixel) >> 8 * channel & 255).to(tl.float32)
        lows, highs = tl.minimum(lows, level), tl.maximum(highs, level)
        start += BLOCK
    return tl.min(lows), tl.max(highs) - tl.min(lows)


@jit
def _stretch(level: Value, low: Value, spread: Value, arithmetic: Value, FLOATS: tl.constexpr) -> Value:
    level = level.to(tl.float32)
    if arithmetic == PILLOW:
        scale = 255.0 / tl.maximum(spread, 1.0).to(tl.float64)
        stretched = tl.floor(level.to(tl.float64) * scale - low.to(tl.float64) * scale).to(tl.float32)
    elif arithmetic == VERSION_1:
        stretched = (level - low) * (tl.div_rn(1.0, spread) * 255.0)
    else:
        stretched = tl.div_rn(level - low, spread * (1 / 255))
    return cut_off(tl.where(spread > 0, stretched, level), FLOATS)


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
def float_kernel(packed: Value, table: Value, scratch: Value, columns: Value, BLOCK: tl.constexpr) -> None:
    row = table_row(packed, table, tl.program_id(0), columns)
    source, target = images(scratch, row)
    area = integer(row + HEIGHT) * integer(row + WIDTH)
    kind, arithmetic = integer(row + PARAMETERS), integer(row + PARAMETERS + 1)
    factor, mean = tl.load(row + PARAMETERS + 3), tl.zeros([], tl.float64)
    if kind == CONTRAST:
        mean = _mean(row, source, area, BLOCK, True)
    for channel in range(3):
        low, spread = 0.0, 0.0
        if kind == AUTOCONTRAST:
            low, spread = _range(source, area, channel, BLOCK, True)
        start = 0
        while start < area:
            pixel = start + tl.arange(0, BLOCK)
            level = tl.load(source + (3 * pixel + channel), pixel < area, 0).to(tl.float32, bitcast=True)
            if kind == CONTRAST:
                level = blend(mean, level, factor, arithmetic, True)
            else:
                level = _stretch(level, low, spread, arithmetic, True)
            tl.store(target + (3 * pixel + channel), level.to(tl.int32, bitcast=True), pixel < area)
            start += BLOCK


@jit
def kernel(packed: Value, table: Value, scratch: Value, columns: Value, BLOCK: tl.constexpr) -> None:
    row = table_row(packed, table, tl.program_id(0), columns)
    source, target = images(scratch, row)
    area = integer(row + HEIGHT) * integer(row + WIDTH)
    kind, arithmetic = integer(row + PARAMETERS), integer(row + PARAMETERS + 1)

    # What each level becomes, for the three channels in one word.
    if kind == CONTRAST:
        mean = _mean(row, source, area, BLOCK, False)
        level = blend(mean, tl.arange(0, 256), tl.load(row + PARAMETERS + 3), arithmetic, False)
        mapping = pack(level, level, level)
    else:
        mapping = tl.zeros([256], tl.int32)
        shift = 0
        while shift < 24:
            if kind == AUTOCONTRAST:
                low, spread = _range(source, area, shift // 8, BLOCK, False)
                mapping |= _stretch(tl.arange(0, 256), low, spread, arithmetic, False) << shift
            else:
                mapping |= _equalized(source, area, shift, BLOCK) << shift
            shift += 8

    # Older Tritons cannot index a tensor, so the look-up goes through memory.
    words = (packed + offset(row + DATA)).to(tl.pointer_type(tl.int32))
    tl.store(words + tl.arange(0, 256), mapping)
    tl.debug_barrier()

    start = 0
    while start < area:
        pixel = start + tl.arange(0, BLOCK)
        red, green, blue = unpack(tl.load(source + pixel, pixel < area, 0))
        word = tl.load(words + red) & 0xFF | tl.load(words + green) & 0xFF00
        tl.store(target + pixel, word | tl.load(words + blue) & 0xFF0000, pixel < area)
        start += BLOCK


class _Tone(PixelOp):
    def programs(self, table: np.ndarray) -> np.ndarray:
        """One takes a whole image, once to measure it and once to change it."""
        return np.ones(len(table), np.int64)

    def run_kernel(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        arguments = (memory.packed, launch.table, memory.scratch, launch.columns, 8 * BLOCK_PIXELS)
        (float_kernel if launch.in_floats else kernel).launch((launch.programs,), *arguments, num_warps=16)


OP = _Tone("tone", reference, kernel, takes_floats=True)
