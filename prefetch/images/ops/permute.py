"""Puts the three channels in another order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..model.recorded import RecordedImage, Unsupported
from .kernels.common import HEIGHT, PARAMETERS, WIDTH, Value, images, integer, load_pixel, store_pixel, tile
from .kernels.lazy import jit
from .op import PixelOp

if TYPE_CHECKING:
    import triton.language as tl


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
def _channel(red: Value, green: Value, blue: Value, cell: Value) -> Value:
    number = integer(cell)
    return tl.where(number == 0, red, tl.where(number == 1, green, blue))


@jit
def kernel(
    packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr, FLOATS: tl.constexpr
) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    live, order = pixel < integer(row + HEIGHT) * integer(row + WIDTH), row + PARAMETERS
    r, g, b = load_pixel(source, pixel, live, FLOATS)
    red, green, blue = _channel(r, g, b, order), _channel(r, g, b, order + 1), _channel(r, g, b, order + 2)
    store_pixel(target, pixel, red, green, blue, live, FLOATS)


OP = PixelOp("permute", reference, kernel, takes_floats=True)
