"""Replaces each level by another, through a table of 256 a channel.

Elementwise functions cost no pass while they come last (see convert.py). When an op that mixes pixels or
channels follows one, this op applies it first.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from ..kernels.common import DATA, HEIGHT, WIDTH, Value, images, integer, offset, pack, tile, unpack
from ..kernels.lazy import jit
from ..levels import RAW
from ..recorded import RecordedImage, Unsupported
from .op import PixelOp

if TYPE_CHECKING:
    import triton.language as tl


def _push(recorded: RecordedImage, table: np.ndarray, exact: bool) -> RecordedImage:
    data = np.broadcast_to(table.astype(np.uint8).reshape(-1, 256), (3, 256)).copy()
    return recorded.push("lookup", data=data, exact=exact)


def for_colour(recorded: RecordedImage) -> RecordedImage:
    """The same image, with levels that are its uint8 values or 255 times its float ones."""
    levels, raw = recorded.levels, RAW[recorded.channels]
    if levels is raw or levels.is_unit:
        return recorded
    if levels.dtype == torch.uint8:
        return _push(recorded, levels.values, True)._replace(levels=raw)
    if levels.dtype not in (torch.float32, torch.float64) or not 0 <= levels.values.min() <= levels.values.max() <= 1:
        raise Unsupported("works on pixels that are neither uint8 nor float32 from 0 to 1; move it before Normalize")
    unit = raw.then(levels.dtype, lambda table: table.to(levels.dtype).div(255))
    return _push(recorded, np.rint(levels.values * 255), False)._replace(levels=unit)


def for_mixing(recorded: RecordedImage) -> RecordedImage:
    """The same image, with levels whose weighted mean has the weighted mean of their values."""
    return recorded if recorded.levels.is_linear else for_colour(recorded)


def reference(image: torch.Tensor, height: int, width: int, *, data: torch.Tensor) -> torch.Tensor:
    return data.view(3, 256).T.gather(0, image.reshape(-1, 3).long()).view(height, width, 3)


@jit
def kernel(packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    live = pixel < integer(row + HEIGHT) * integer(row + WIDTH)
    levels = packed + offset(row + DATA)
    red, green, blue = unpack(tl.load(source + pixel, live, 0))
    red, green, blue = tl.load(levels + red), tl.load(levels + 256 + green), tl.load(levels + 512 + blue)
    tl.store(target + pixel, pack(red.to(tl.int32), green.to(tl.int32), blue.to(tl.int32)), live)


PixelOp("lookup", reference, kernel)
