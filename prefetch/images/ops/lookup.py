"""Replaces each level by another, through a table of 256 a channel.

Elementwise functions cost no pass while they come last (see convert.py). When an op that mixes pixels or
channels follows one, this op applies it first. A float tensor also gets levels with fractions then, since 256 may be
far too few: a mask of zeros and ones uses only two of them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from ..model.levels import RAW
from ..model.recorded import RecordedImage, TooInexact, Unsupported
from .kernels.common import (
    DATA,
    HEIGHT,
    WIDTH,
    Value,
    images,
    integer,
    interpolated,
    load_pixel,
    offset,
    store_pixel,
    tile,
)
from .kernels.lazy import jit
from .op import PixelOp

if TYPE_CHECKING:
    import triton.language as tl

HALF_PRECISION = "works on pixels of half precision; cast them last, or pass dtype= to CudaPrefetcher"


def _push(recorded: RecordedImage, table: np.ndarray, gain: float) -> RecordedImage:
    """convert.py has seen to any jump in the table."""
    return recorded.push("lookup", data=np.broadcast_to(table.reshape(-1, 256), (3, 256)).copy(), gain=gain)


def for_colour(recorded: RecordedImage) -> RecordedImage:
    """The same image, with levels that are its uint8 values or 255 times its float ones."""
    levels, raw = recorded.levels, RAW[recorded.channels]
    if levels is raw:
        return recorded
    if levels.dtype == torch.uint8:
        return _push(recorded, levels.values.astype(np.uint8), levels.slope)._replace(levels=raw)
    if levels.dtype in (torch.float16, torch.bfloat16):
        raise TooInexact(HALF_PRECISION)
    if levels.is_unit:
        return recorded.as_floats()
    if levels.dtype not in (torch.float32, torch.float64) or not 0 <= levels.values.min() <= levels.values.max() <= 1:
        raise Unsupported("works on pixels that are neither uint8 nor float32 from 0 to 1; move it before Normalize")
    unit = raw.then(levels.dtype, lambda table: table.to(levels.dtype).div(255))
    table = (levels.values * 255).astype(np.float32)
    return _push(recorded.as_floats(), table, 255 * levels.slope)._replace(levels=unit)


def for_mixing(recorded: RecordedImage) -> RecordedImage:
    """The same image, with levels whose weighted mean has the weighted mean of their values."""
    return recorded.as_floats() if recorded.levels.is_linear else for_colour(recorded)


def looked_up(tables: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    """Both have a row for each channel. A level with a fraction gets a value between its neighbours'."""
    whole = levels.long().clamp(0, 255)
    low = tables.gather(1, whole)
    if not levels.is_floating_point():
        return low
    return low + (levels - whole) * (tables.gather(1, (whole + 1).clamp(max=255)) - low)


def reference(image: torch.Tensor, height: int, width: int, *, data: torch.Tensor) -> torch.Tensor:
    return looked_up(data.view(image.dtype).view(3, 256), image.reshape(-1, 3).T).T.reshape(height, width, 3)


@jit
def _look_up(tables: Value, first: Value, level: Value, FLOATS: tl.constexpr) -> Value:
    if FLOATS:
        level = interpolated(tables.to(tl.pointer_type(tl.float32)) + first, level)
    else:
        level = tl.load(tables + first + level).to(tl.int32)
    return level


@jit
def kernel(
    packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr, FLOATS: tl.constexpr
) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    live = pixel < integer(row + HEIGHT) * integer(row + WIDTH)
    tables = packed + offset(row + DATA)
    red, green, blue = load_pixel(source, pixel, live, FLOATS)
    red, green = _look_up(tables, 0, red, FLOATS), _look_up(tables, 256, green, FLOATS)
    store_pixel(target, pixel, red, green, _look_up(tables, 512, blue, FLOATS), live, FLOATS)


OP = PixelOp("lookup", reference, kernel, takes_floats=True)
