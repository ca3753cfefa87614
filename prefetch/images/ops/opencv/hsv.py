"""cv2.cvtColor to 8-bit HSV, a table of 256 values for each of the three, and cvtColor back.

On the way back, OpenCV's vector code cuts levels off, and the scalar code that finishes each row rounds them.
That moves a third of all values by a level, so the installed OpenCV is asked where one hands over to the other.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING

import numpy as np
import torch

from ...model.closeness import TIES
from ...model.recorded import RecordedImage
from ..kernels.common import (
    DATA,
    HEIGHT,
    PARAMETERS,
    WIDTH,
    Value,
    images,
    integer,
    nearest_even,
    offset,
    pack,
    tile,
    unpack,
)
from ..kernels.lazy import jit
from ..op import PixelOp
from .common import as_bytes

if TYPE_CHECKING:
    import triton.language as tl

# Which of (value, low, falling, rising) red, green and blue are, in each sixth of the hue circle.
_SECTORS = ((0, 3, 1), (2, 0, 1), (1, 0, 3), (1, 2, 0), (3, 1, 0), (0, 1, 2))
PER_HUE, PER_LEVEL = float(np.float32(6 / 180)), float(np.float32(1 / 255))


def map_hsv(recorded: RecordedImage, tables: np.ndarray) -> RecordedImage:
    """`tables` is 3 x 256 uint8, with hues below 180."""
    lanes = _vector_lanes()
    cut_off = lanes and recorded.width // lanes * lanes
    return as_bytes(recorded).push("opencv_hsv", cut_off, data=tables, closeness=TIES)


@functools.cache
def _vector_lanes() -> int:
    """0 if OpenCV always rounds."""
    cv2 = sys.modules["cv2"]
    # The lowest channel of this colour is 121.6. A row of 511 leaves lanes - 1 pixels to the scalar code.
    row = cv2.cvtColor(np.full((1, 511, 3), (0, 100, 200), np.uint8), cv2.COLOR_HSV2RGB)[0, :, 2]
    cut_off = int(np.count_nonzero(row == 121))
    return cut_off and 512 - cut_off


def reference(image: torch.Tensor, height: int, width: int, cut_off: float, *, data: torch.Tensor) -> torch.Tensor:
    red, green, blue = image.long().unbind(2)
    value = image.amax(2).long()
    spread = value - image.amin(2)
    saturation = spread * ((255 << 12) / value.clamp(min=1).double()).round().long() + 2048 >> 12
    hue = torch.where(value == green, blue - red + 2 * spread, red - green + 4 * spread)
    hue = torch.where(value == red, green - blue, hue)
    hue = hue * ((30 << 12) / spread.clamp(min=1).double()).round().long() + 2048 >> 12
    tables = data.float()
    h = tables[hue + 180 * (hue < 0)] * PER_HUE
    s, v = tables[256 + saturation] * PER_LEVEL, tables[512 + value] * PER_LEVEL

    def faded(share: torch.Tensor) -> torch.Tensor:
        return v * (1.0 - s.double() * share.double()).float()  # One fused multiply-add.

    part = h - h.floor()
    levels = torch.stack([v, v * (1.0 - s), faded(part), faded(1.0 - part)], 2) * 255.0
    levels = levels.gather(2, torch.tensor(_SECTORS, device=image.device)[h.long() % 6])
    is_cut = torch.arange(width, device=image.device)[:, None] < cut_off
    return torch.where(is_cut, levels, levels.round()).byte()


@jit
def _reciprocal(top: Value, bottom: Value) -> Value:
    """top / bottom, rounded. No quotient of these is a tie."""
    bottom = tl.maximum(bottom, 1)
    return (2 * top + bottom) // (2 * bottom)


@jit
def _level(level: Value, is_cut: Value) -> Value:
    return tl.where(is_cut, (level * 255.0).to(tl.int32), nearest_even(level * 255.0))


@jit
def kernel(packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    width, tables = integer(row + WIDTH), packed + offset(row + DATA)
    live = pixel < integer(row + HEIGHT) * width
    red, green, blue = unpack(tl.load(source + pixel, live, 0))
    value = tl.maximum(tl.maximum(red, green), blue)
    spread = value - tl.minimum(tl.minimum(red, green), blue)
    saturation = spread * _reciprocal(255 * 4096, value) + 2048 >> 12
    hue = tl.where(value == green, blue - red + 2 * spread, red - green + 4 * spread)
    hue = tl.where(value == red, green - blue, hue) * _reciprocal(30 * 4096, spread) + 2048 >> 12

    h = tl.load(tables + tl.where(hue < 0, hue + 180, hue)).to(tl.float32) * PER_HUE
    s = tl.load(tables + 256 + saturation).to(tl.float32) * PER_LEVEL
    v = tl.load(tables + 512 + value).to(tl.float32) * PER_LEVEL
    sector, part = h.to(tl.int32) % 6, h - tl.floor(h)
    share = tl.where(sector % 2 == 1, part, 1.0 - part)
    is_cut = pixel % width < integer(row + PARAMETERS)
    high, low = _level(v, is_cut), _level(v * (1.0 - s), is_cut)
    between = _level(v * (1.0 - s.to(tl.float64) * share.to(tl.float64)).to(tl.float32), is_cut)
    red = tl.where((sector == 0) | (sector == 5), high, tl.where((sector == 1) | (sector == 4), between, low))
    green = tl.where((sector == 1) | (sector == 2), high, tl.where((sector == 0) | (sector == 3), between, low))
    blue = tl.where((sector == 3) | (sector == 4), high, tl.where((sector == 2) | (sector == 5), between, low))
    tl.store(target + pixel, pack(red, green, blue), live)


OP = PixelOp("opencv_hsv", reference, kernel)
