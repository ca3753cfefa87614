"""cv2.resize, which does not antialias. Output position x reads the input at

    p = (x + 0.5) * input / output - 0.5, in float32

Linear has 11-bit weights and OpenCV's own shifts, and so its very pixels. Cubic (a = -0.75) is done
in floating point, as in builds with Intel's IPP. Nearest takes floor(x * input / output).
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ...model.closeness import TIES
from ...model.recorded import RecordedImage, Unsupported
from ..kernels.common import (
    HEIGHT,
    PARAMETERS,
    SOURCE_HEIGHT,
    SOURCE_WIDTH,
    WIDTH,
    Value,
    Values,
    clip,
    images,
    integer,
    nearest_even,
    tile,
)
from ..kernels.lazy import jit
from ..op import PixelOp
from .common import CUBIC, LINEAR, NEAREST, as_bytes, cubic_weight, cubic_weights

if TYPE_CHECKING:
    import triton.language as tl

ONE = 2048


def resize(recorded: RecordedImage, height: int, width: int, interpolation: int) -> RecordedImage:
    if (height, width) == (recorded.height, recorded.width):
        return recorded
    if interpolation not in (NEAREST, LINEAR, CUBIC):
        raise Unsupported("has no kernel for its interpolation; use cv2.INTER_LINEAR, INTER_CUBIC or INTER_NEAREST")
    if min(height, width) < 1:
        raise Unsupported("resizes to nothing")
    # OpenCV inverts the ratio, and the last bit decides where nearest lands.
    scales = 1 / (height / recorded.height), 1 / (width / recorded.width)
    size, gain = (height, width), 2 if interpolation == CUBIC else 1
    return as_bytes(recorded).push("opencv_resize", interpolation, *scales, size=size, closeness=TIES, gain=gain)


def _positions(size: int, scale: float, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    position = ((torch.arange(size, dtype=torch.float64, device=device) + 0.5) * scale - 0.5).float()
    return position.floor().long(), position - position.floor()


def reference(
    image: torch.Tensor, height: int, width: int, method: float, scale_y: float, scale_x: float
) -> torch.Tensor:
    rows, columns = image.shape[:2]
    if method == NEAREST:
        y, x = (torch.arange(size, dtype=torch.float64, device=image.device) for size in (height, width))
        return image[(y * scale_y).long().clamp(max=rows - 1)][:, (x * scale_x).long().clamp(max=columns - 1)]
    (top, t_y), (left, t_x) = _positions(height, scale_y, image.device), _positions(width, scale_x, image.device)
    t_y, t_x = t_y[:, None, None], t_x[:, None]
    if method == CUBIC:
        across = sum(image[:, (left + i).clamp(0, columns - 1)] * w for i, w in enumerate(cubic_weights(t_x), -1))
        assert isinstance(across, torch.Tensor)
        total = sum(across[(top + j).clamp(0, rows - 1)] * w for j, w in enumerate(cubic_weights(t_y), -1))
        return torch.as_tensor(total).round().clamp(0, 255).byte()

    def weight(t: torch.Tensor) -> torch.Tensor:
        return (t * ONE).round().int()

    t_x = t_x * ((left >= 0) & (left < columns - 1))[:, None]
    line = image[:, left.clamp(0, columns - 1)] * weight(1 - t_x)
    line = line + image[:, (left + 1).clamp(0, columns - 1)] * weight(t_x) >> 4
    upper = weight(1 - t_y) * line[top.clamp(0, rows - 1)] >> 16
    lower = weight(t_y) * line[(top + 1).clamp(0, rows - 1)] >> 16
    return (upper + lower + 2 >> 2).byte()


@jit
def _position(at: Value, scale: Value) -> Values:
    position = ((at.to(tl.float64) + 0.5) * scale - 0.5).to(tl.float32)
    first = tl.floor(position)
    return first.to(tl.int32), position - first


@jit
def _linear(source: Value, top: Value, left: Value, t_y: Value, t_x: Value, rows: Value, columns: Value) -> Value:
    t_x = tl.where((left >= 0) & (left < columns - 1), t_x, 0.0)
    a0, a1 = nearest_even((1.0 - t_x) * ONE), nearest_even(t_x * ONE)
    b0, b1 = nearest_even((1.0 - t_y) * ONE), nearest_even(t_y * ONE)
    y0, y1 = clip(top, 0, rows - 1) * columns, clip(top + 1, 0, rows - 1) * columns
    x0, x1 = clip(left, 0, columns - 1), clip(left + 1, 0, columns - 1)
    p, q = tl.load(source + (y0 + x0)), tl.load(source + (y0 + x1))
    r, s = tl.load(source + (y1 + x0)), tl.load(source + (y1 + x1))
    word = tl.zeros_like(p)
    for shift in tl.static_range(0, 24, 8):
        upper = (p >> shift & 255) * a0 + (q >> shift & 255) * a1 >> 4
        lower = (r >> shift & 255) * a0 + (s >> shift & 255) * a1 >> 4
        word |= ((b0 * upper >> 16) + (b1 * lower >> 16) + 2 >> 2) << shift
    return word


@jit
def _cubic(source: Value, top: Value, left: Value, t_y: Value, t_x: Value, rows: Value, columns: Value) -> Value:
    red, green, blue = tl.zeros_like(t_x), tl.zeros_like(t_x), tl.zeros_like(t_x)
    for j in range(4):
        line = clip(top + (j - 1), 0, rows - 1) * columns
        r, g, b = tl.zeros_like(t_x), tl.zeros_like(t_x), tl.zeros_like(t_x)
        for i in range(4):
            word, weight = tl.load(source + (line + clip(left + (i - 1), 0, columns - 1))), cubic_weight(t_x, i)
            r += (word & 255).to(tl.float32) * weight
            g += (word >> 8 & 255).to(tl.float32) * weight
            b += (word >> 16 & 255).to(tl.float32) * weight
        share = cubic_weight(t_y, j)
        red, green, blue = red + r * share, green + g * share, blue + b * share
    low = clip(nearest_even(red), 0, 255) | clip(nearest_even(green), 0, 255) << 8
    return low | clip(nearest_even(blue), 0, 255) << 16


@jit
def kernel(packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    width, rows, stride = integer(row + WIDTH), integer(row + SOURCE_HEIGHT), integer(row + SOURCE_WIDTH)
    method, scale_y, scale_x = integer(row + PARAMETERS), tl.load(row + PARAMETERS + 1), tl.load(row + PARAMETERS + 2)
    live = pixel < integer(row + HEIGHT) * width
    y, x = tl.where(live, pixel // width, 0), pixel % width
    if method == NEAREST:
        y = tl.minimum((y.to(tl.float64) * scale_y).to(tl.int32), rows - 1)
        word = tl.load(source + (y * stride + tl.minimum((x.to(tl.float64) * scale_x).to(tl.int32), stride - 1)))
    else:
        top, t_y = _position(y, scale_y)
        left, t_x = _position(x, scale_x)
        if method == LINEAR:
            word = _linear(source, top, left, t_y, t_x, rows, stride)
        else:
            word = _cubic(source, top, left, t_y, t_x, rows, stride)
    tl.store(target + pixel, word, live)


OP = PixelOp("opencv_resize", reference, kernel)
