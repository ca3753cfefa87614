"""cv2.sepFilter2D with the same weights along both axes, in float32, with the border mirrored."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from ...model.closeness import TIES
from ...model.recorded import RecordedImage, Unsupported
from ..kernels.common import (
    DATA,
    HEIGHT,
    PARAMETERS,
    WIDTH,
    Value,
    images,
    integer,
    mirrored,
    nearest_even,
    offset,
    pack,
    tile,
    unpack,
)
from ..kernels.lazy import jit
from ..op import PixelOp
from .common import REFLECT_101, as_bytes, folded

if TYPE_CHECKING:
    import triton.language as tl

# The kernel reads the whole square for each pixel, and OpenCV only two lines.
_MOST_WEIGHTS = 63


def blur(recorded: RecordedImage, weights: np.ndarray) -> RecordedImage:
    """The weights are positive, odd in number, and add up to one."""
    if len(weights) > _MOST_WEIGHTS:
        raise Unsupported(f"has a kernel over {_MOST_WEIGHTS} pixels wide; lower blur_limit or sigma_limit")
    if len(weights) // 2 >= min(recorded.height, recorded.width):
        raise Unsupported("has a kernel wider than the image")
    return as_bytes(recorded).push("opencv_blur", len(weights), data=weights.astype(np.float32), closeness=TIES, gain=1)


def reference(image: torch.Tensor, height: int, width: int, count: float, *, data: torch.Tensor) -> torch.Tensor:
    weights = data.view(torch.float32)

    def down(image: torch.Tensor) -> torch.Tensor:
        first = torch.arange(len(image), device=image.device) - len(weights) // 2
        total = torch.zeros_like(image)
        for tap, weight in enumerate(weights):
            total += weight * image[folded(first + tap, len(image), REFLECT_101)]
        return total

    return down(down(image.float().transpose(0, 1)).transpose(0, 1)).round().byte()


@jit
def kernel(packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    height, width, count = integer(row + HEIGHT), integer(row + WIDTH), integer(row + PARAMETERS)
    weights = (packed + offset(row + DATA)).to(tl.pointer_type(tl.float32))
    live = pixel < height * width
    top, left = tl.where(live, pixel // width, 0) - count // 2, pixel % width - count // 2

    zero = tl.zeros([BLOCK], tl.float32)
    red, green, blue = zero, zero, zero
    j = 0
    while j < count:
        line = mirrored(top + j, height) * width
        reds, greens, blues = zero, zero, zero
        i = 0
        while i < count:
            r, g, b = unpack(tl.load(source + (line + mirrored(left + i, width))))
            weight = tl.load(weights + i)
            reds += weight * r.to(tl.float32)
            greens += weight * g.to(tl.float32)
            blues += weight * b.to(tl.float32)
            i += 1
        share = tl.load(weights + j)
        red, green, blue = red + share * reds, green + share * greens, blue + share * blues
        j += 1
    tl.store(target + pixel, pack(nearest_even(red), nearest_even(green), nearest_even(blue)), live)


OP = PixelOp("opencv_blur", reference, kernel)
