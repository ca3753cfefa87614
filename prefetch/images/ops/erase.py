"""RandomErasing: a rectangle of the finished batch is overwritten. Its noise comes from the worker."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..record.stand_ins import recorded_of
from ..recorded import PIL, Erasure, RecordedImage, Unsupported
from .arguments import lowers

# The columns of a table row. VALUES is the offset of float32 values: one a channel, or one a pixel.
IMAGE, TOP, LEFT, HEIGHT, WIDTH, VALUES, PER_PIXEL, COLUMNS = range(8)


@lowers("erase")
def erase(recorded: RecordedImage, i: int, j: int, h: int, w: int, v: torch.Tensor, inplace: bool = False) -> None:
    if recorded.form == PIL:
        raise Unsupported("needs a tensor; put it after ToTensor")
    if not (0 <= i <= i + h <= recorded.height and 0 <= j <= j + w <= recorded.width):
        raise Unsupported("erases outside the image")
    # When version 1 finds no rectangle, it "erases" the whole image with itself.
    if h and w and recorded_of(v) is None:
        shape = (recorded.channels, 1, 1) if v.shape[-2:] == (1, 1) else (recorded.channels, h, w)
        recorded.erasures += (Erasure(i, j, h, w, v.to(recorded.levels.dtype).expand(shape)),)


def reference(batch: torch.Tensor, packed: torch.Tensor, row: Sequence[int]) -> None:
    image, top, left, height, width, offset, per_pixel = row
    shape = (batch.shape[1], height, width) if per_pixel else (batch.shape[1], 1, 1)
    values = packed[offset : offset + 4 * shape[0] * shape[1] * shape[2]].view(torch.float32).view(shape)
    batch[image, :, top : top + height, left : left + width].copy_(values)
