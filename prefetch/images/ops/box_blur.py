"""Pillow's BoxBlur, and its GaussianBlur, which is three box blurs. The border is repeated. One pass is

    output[x] = (inner * (input[x - r] + ... + input[x + r]) + outer * (input[x - r - 1] + input[x + r + 1])) / 2^24

rounded to a level. All passes along the rows come first, then all down the columns.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import ImageFilter

from ..model.launch import Launch, Memory, Target
from ..model.recorded import RecordedImage, Unsupported
from . import lookup
from .kernels.common import HEIGHT, PARAMETERS, WIDTH, Value, clip, images, integer, offset, pack, tile, unpack
from .kernels.lazy import jit
from .op import BLOCK_PIXELS, PixelOp

if TYPE_CHECKING:
    import triton.language as tl

BITS = 24
HALF = 1 << BITS - 1
PASSES = 3
_LARGEST_RADIUS = 256  # The kernel's time grows with it, and Pillow's does not.


def _box_radius(sigma: np.float32) -> np.float32:
    """The fractional radius whose three passes have this deviation (Gwosdek and others, 2011), in Pillow's floats."""
    variance = sigma * sigma / np.float32(PASSES)
    whole = np.float32((float(np.float32(math.sqrt(12.0 * float(variance) + 1.0))) - 1.0) // 2)
    one, three, six = map(np.float32, (1, 3, 6))
    above = (whole + whole + one) * (whole * (whole + one) - three * variance)
    return whole + above / (six * (variance - (whole + one) * (whole + one)))


def _weights(radius: np.float32) -> tuple[int, int, int]:
    inner = int(np.float32(1 << BITS) / (radius + radius + np.float32(1)))
    return int(radius), inner, ((1 << BITS) - (2 * int(radius) + 1) * inner) // 2


def pillow_filter(recorded: RecordedImage, filter: Any) -> RecordedImage:
    if filter is ImageFilter.GaussianBlur:
        filter = filter()
    if type(filter) not in (ImageFilter.GaussianBlur, ImageFilter.BoxBlur):
        raise Unsupported("has no kernel for this filter; of Pillow's, GaussianBlur and BoxBlur have one")
    x, y = (filter.radius,) * 2 if isinstance(filter.radius, (int, float)) else filter.radius
    if not (0 <= x <= _LARGEST_RADIUS and 0 <= y <= _LARGEST_RADIUS):
        raise Unsupported(f"has a radius outside 0 to {_LARGEST_RADIUS}")
    passes, across, down = 1, np.float32(x), np.float32(y)
    if type(filter) is ImageFilter.GaussianBlur:
        passes, across, down = PASSES, _box_radius(across), _box_radius(down)
    return lookup.for_colour(recorded).push("box_blur", passes, *_weights(across), *_weights(down), gain=1)


def _blur_rows(image: torch.Tensor, passes: int, radius: int, inner: int, outer: int) -> torch.Tensor:
    size, span = len(image), 2 * radius + 1
    positions = torch.arange(-radius - 1, size + radius + 1, device=image.device).clamp(0, size - 1)
    for _ in range(passes):
        padded = image.index_select(0, positions)
        sums = padded.cumsum(0)
        total = inner * (sums[span : span + size] - sums[:size]) + outer * (padded[:size] + padded[span + 1 :])
        image = (total + HALF) >> BITS
    return image


def reference(image: torch.Tensor, height: int, width: int, *parameters: float) -> torch.Tensor:
    passes, *weights = map(int, parameters)
    across = _blur_rows(image.long().transpose(0, 1), passes, *weights[:3])
    return _blur_rows(across.transpose(0, 1), passes, *weights[3:]).byte()


@jit
def _mean(near: Value, far: Value, inner: Value, outer: Value) -> Value:
    return ((near.to(tl.int64) * inner + far.to(tl.int64) * outer + HALF) >> BITS).to(tl.int32)


@jit
def kernel(
    packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, turn: Value, BLOCK: tl.constexpr
) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    if turn % 2 == 1:
        source, target = target, source
    height, width = integer(row + HEIGHT), integer(row + WIDTH)
    live = pixel < height * width
    word = tl.load(source + pixel, live, 0)
    if (turn < 2 * PASSES) & (turn % PASSES < integer(row + PARAMETERS)):
        down = turn >= PASSES
        weights = row + PARAMETERS + 1 + 3 * (turn // PASSES)
        radius, inner, outer = integer(weights), offset(weights + 1), offset(weights + 2)
        stride, last = tl.where(down, width, 1), tl.where(down, height, width) - 1
        place = tl.where(down, pixel // width, pixel % width)
        line = source + (pixel - place * stride)
        red = tl.zeros([BLOCK], tl.int32)
        green, blue = red, red
        shift = -radius
        while shift <= radius:
            r, g, b = unpack(tl.load(line + clip(place + shift, 0, last) * stride, live, 0))
            red, green, blue = red + r, green + g, blue + b
            shift += 1
        r0, g0, b0 = unpack(tl.load(line + clip(place - radius - 1, 0, last) * stride, live, 0))
        r1, g1, b1 = unpack(tl.load(line + clip(place + radius + 1, 0, last) * stride, live, 0))
        red = _mean(red, r0 + r1, inner, outer)
        word = pack(red, _mean(green, g0 + g1, inner, outer), _mean(blue, b0 + b1, inner, outer))
    tl.store(target + pixel, word, live)


class _BoxBlur(PixelOp):
    def run_kernel(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        """The passes go back and forth between the two images. The seventh only copies, to end in the right one."""
        for turn in range(2 * PASSES + 1):
            arguments = (memory.packed, launch.table, memory.scratch, launch.tiles, launch.columns, turn, BLOCK_PIXELS)
            kernel.launch((launch.programs,), *arguments)


OP = _BoxBlur("box_blur", reference, kernel)
