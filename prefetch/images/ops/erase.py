"""RandomErasing: a rectangle of the finished image is overwritten. Its noise comes from the worker."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from ..model.launch import Launch, Memory, Target
from ..model.levels import carrier
from ..model.payload import Payload
from ..model.recorded import PIL, Erasure, RecordedImage, Unsupported
from .kernels.common import Value, integer, offset, output_values, store_output, tile
from .kernels.lazy import jit
from .op import BLOCK_PIXELS, Op

if TYPE_CHECKING:
    import triton.language as tl

# The columns of a table row. VALUES is the offset of output values: one a channel, or one a pixel.
IMAGE, IMAGE_HEIGHT, IMAGE_WIDTH, TOP, LEFT, HEIGHT, WIDTH, VALUES, PER_PIXEL, COLUMNS = range(10)


def erase(
    recorded: RecordedImage, i: int, j: int, h: int, w: int, v: torch.Tensor, inplace: bool = False
) -> RecordedImage:
    if recorded.form == PIL:
        raise Unsupported("needs a tensor; put it after ToTensor")
    if not (0 <= i <= i + h <= recorded.height and 0 <= j <= j + w <= recorded.width):
        raise Unsupported("erases outside the image")
    if not (h and w):
        return recorded
    values = torch.as_tensor(v, device="cpu").to(recorded.levels.dtype, copy=True)
    shape = (recorded.channels, h, w) if values.shape[-2:].numel() > 1 else (recorded.channels, 1, 1)
    return recorded._replace(erasures=(*recorded.erasures, Erasure(i, j, h, w, values.expand(shape))))


def row(recorded: RecordedImage, erasure: Erasure, image: int, payload: Payload) -> tuple[int, ...]:
    values = erasure.values.to(carrier(erasure.values.dtype)).numpy()
    return (
        image,
        recorded.height,
        recorded.width,
        erasure.top,
        erasure.left,
        erasure.height,
        erasure.width,
        payload.put(values),
        values[0].size > 1,
    )


@jit
def kernel(
    packed: Value,
    table: Value,
    flat: Value,
    tiles: Value,
    CHANNELS: tl.constexpr,
    PLANAR: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, pixel = tile(packed, table, tiles, COLUMNS, BLOCK)
    height, width, across = integer(row + IMAGE_HEIGHT), integer(row + IMAGE_WIDTH), integer(row + WIDTH)
    area = integer(row + HEIGHT) * across
    place = (integer(row + TOP) + pixel // across) * width + integer(row + LEFT) + pixel % across
    image, values = flat + offset(row + IMAGE), output_values(packed, row + VALUES, WIDE)
    per_pixel = integer(row + PER_PIXEL) != 0
    for channel in tl.static_range(CHANNELS):
        value = tl.load(values + tl.where(per_pixel, channel * area + pixel, channel), pixel < area)
        at = channel * height * width + place if PLANAR else place * CHANNELS + channel
        store_output(image + at, value, pixel < area)


class _Erase(Op):
    sides = (HEIGHT, WIDTH)

    def run_reference(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        assert target is not None
        for *image, top, left, height, width, at, per_pixel in launch.read(memory).astype(np.int64).tolist():
            shape = torch.Size((target.channels, height, width) if per_pixel else (target.channels, 1, 1))
            values = memory.packed[at : at + shape.numel() * target.carrier.itemsize].view(target.carrier)
            target.image(*image)[:, top : top + height, left : left + width].copy_(values.view(shape))

    def run_kernel(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        assert target is not None
        style = (target.channels, target.planar, target.carrier == torch.float64, BLOCK_PIXELS)
        kernel.launch((launch.programs,), memory.packed, launch.table, target.flat, launch.tiles, *style)


OP = _Erase("erase")
