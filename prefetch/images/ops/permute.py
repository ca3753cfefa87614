"""Puts the three channels in another order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..kernels.common import HEIGHT, PARAMETERS, WIDTH, Value, images, integer, pack, tile
from ..kernels.lazy import jit
from ..recorded import RecordedImage, Unsupported
from .arguments import lowers
from .op import PixelOp

if TYPE_CHECKING:
    import triton.language as tl


@lowers("permute_channels")
def permute(recorded: RecordedImage, permutation: Sequence[int]) -> RecordedImage:
    order = [int(channel) for channel in permutation]
    if len(order) != recorded.channels or not all(0 <= channel < recorded.channels for channel in order):
        raise Unsupported("names channels that the image does not have")
    if order == list(range(recorded.channels)):
        return recorded
    levels = recorded.levels.then(("permute", *order), lambda table: table[order])
    return recorded.push("permute", *order, gain=1)._replace(levels=levels)


def reference(image: torch.Tensor, height: int, width: int, *order: float) -> torch.Tensor:
    return torch.stack([image[..., int(channel)] for channel in order], -1)


@jit
def kernel(packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    live = pixel < integer(row + HEIGHT) * integer(row + WIDTH)
    word = tl.load(source + pixel, live, 0)
    red = word >> 8 * integer(row + PARAMETERS) & 255
    green = word >> 8 * integer(row + PARAMETERS + 1) & 255
    blue = word >> 8 * integer(row + PARAMETERS + 2) & 255
    tl.store(target + pixel, pack(red, green, blue), live)


PixelOp("permute", reference, kernel)
