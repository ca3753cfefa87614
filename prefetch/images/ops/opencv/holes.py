"""Rectangles of one colour. Unlike an erasure, they come before Normalize and any step may follow them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ...model.recorded import RecordedImage, Unsupported
from ..kernels.common import DATA, HEIGHT, PARAMETERS, WIDTH, Value, images, integer, offset, pack, tile
from ..kernels.lazy import jit
from ..op import PixelOp
from .common import as_bytes

if TYPE_CHECKING:
    import triton.language as tl

_MOST_HOLES = 1024  # Every pixel is compared with every hole.


def fill_holes(recorded: RecordedImage, holes: np.ndarray, colour: Sequence[int]) -> RecordedImage:
    """Each row of `holes` is left, top, right and bottom."""
    if len(holes) > _MOST_HOLES:
        raise Unsupported(f"makes over {_MOST_HOLES:,} holes; make fewer and larger ones")
    return as_bytes(recorded).push("holes", len(holes), *colour, data=holes.astype(np.int32, "C"), gain=1)


def reference(
    image: torch.Tensor, height: int, width: int, count: float, *colour: float, data: torch.Tensor
) -> torch.Tensor:
    left, top, right, bottom = data.view(torch.int32).view(-1, 4).unbind(1)
    y, x = (torch.arange(size, device=image.device)[:, None] for size in (height, width))
    covered = (((y >= top) & (y < bottom))[:, None] & ((x >= left) & (x < right))).any(2, keepdim=True)
    return torch.where(covered, torch.tensor(colour, device=image.device).byte(), image)


@jit
def kernel(packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    width, own = integer(row + WIDTH), row + PARAMETERS
    holes = (packed + offset(row + DATA)).to(tl.pointer_type(tl.int32))
    count, colour = integer(own), pack(integer(own + 1), integer(own + 2), integer(own + 3))
    y, x, live = pixel // width, pixel % width, pixel < integer(row + HEIGHT) * width
    word = tl.load(source + pixel, live, 0)
    number = 0
    while number < count:
        hole = holes + 4 * number
        across = (x >= tl.load(hole)) & (x < tl.load(hole + 2))
        word = tl.where(across & (y >= tl.load(hole + 1)) & (y < tl.load(hole + 3)), colour, word)
        number += 1
    tl.store(target + pixel, word, live)


OP = PixelOp("holes", reference, kernel)
