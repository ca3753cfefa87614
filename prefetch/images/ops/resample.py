"""Crop, resize, flip and pad, with Pillow's arithmetic.

    across[y, x] = clip8(sum over i of input[y, first(x) + i] * weight(x, i))
    output[y, x] = clip8(sum over j of across[first(y) + j, x] * weight(y, j))

Some sizes take the two passes in the other order. Weights are worked out in float64 and rounded
to 22 bits, as Pillow's are. Every image starts with this op, which reads any layout, and
ends with it, which writes the batch.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import _compute_resized_output_size

from .. import view as v
from ..pixels import Pixels, PixelsInMemory, Placed, from_pil, to_pil
from ..recorded import PIL, RecordedImage, Unsupported
from ..view import Axis, View
from .arguments import fill_colour, filter_name, is_v2, lowers, no_kernel
from .convert import CONVERSIONS

WEIGHT_BITS = 22

# The columns of a table row. Each axis has AXIS_COLUMNS of its own, at ROWS_AT and COLUMNS_AT.
SPACE, ORIGIN, CHANNEL, TARGET, LEVELS, METHOD, DOWN_FIRST, PADDING, FILL = range(9)
STRIDE, TAPS, LENGTH, RESIZED, LOW, HIGH, FIRST, STEP, SIZE, AXIS_COLUMNS = range(10)
ROWS_AT = FILL + 3
COLUMNS_AT = ROWS_AT + AXIS_COLUMNS
WIDTH = COLUMNS_AT + AXIS_COLUMNS

_PADDINGS = {"constant": v.CONSTANT, "edge": v.EDGE, "reflect": v.REFLECT, "symmetric": v.SYMMETRIC}
_PILLOW = {v.BILINEAR: Image.Resampling.BILINEAR, v.BICUBIC: Image.Resampling.BICUBIC}

# A window is sent whole unless it has more pixels than both of these allow. Past that the worker
# resizes it, since a batch of camera photos would need gigabytes of locked memory.
_ALWAYS_SENT = 1 << 20
_MOST_SHRINKAGE = 4


def _last_view(recorded: RecordedImage, *, unresized: bool = False, unpadded: bool = False) -> View:
    """The last step if it can take one more change, else a new last step."""
    if recorded.erasures:
        recorded.require_raw()
    last = recorded.steps[-1]
    if isinstance(last, View) and not (unresized and last.method) and not (unpadded and last.padding):
        return last
    fresh = View.whole(last.height, last.width)
    recorded.steps += (fresh,)
    return fresh


def _replace_last(recorded: RecordedImage, view: View) -> None:
    recorded.steps = (*recorded.steps[:-1], view)


@lowers("hflip", "horizontal_flip")
def hflip(recorded: RecordedImage) -> None:
    view = _last_view(recorded)
    _replace_last(recorded, view.with_axes(view.rows, view.columns.flip()))


@lowers("vflip", "vertical_flip")
def vflip(recorded: RecordedImage) -> None:
    view = _last_view(recorded)
    _replace_last(recorded, view.with_axes(view.rows.flip(), view.columns))


@lowers("pad")
def pad(recorded: RecordedImage, padding: int | Sequence[int], fill: Any = 0, padding_mode: str = "constant") -> None:
    sides = [padding] if isinstance(padding, int) else list(padding)
    left, top, right, bottom = sides * (4 // len(sides))
    mode = _PADDINGS[padding_mode]
    if min(sides) < 0 or not all(isinstance(side, int) for side in sides):
        raise Unsupported("has negative or fractional padding; use a crop")
    if mode == v.CONSTANT:
        recorded.require_raw()
    elif mode != v.EDGE and (max(left, right) >= recorded.width or max(top, bottom) >= recorded.height):
        raise Unsupported("mirrors more than the whole image; pad by less")
    colour = fill_colour(recorded, fill if mode == v.CONSTANT else 0)
    view = _last_view(recorded, unpadded=True)
    rows, columns = view.rows.pad(top, bottom), view.columns.pad(left, right)
    _replace_last(recorded, View(rows, columns, view.method, view.down_first, mode, colour))


@lowers("crop")
def crop(recorded: RecordedImage, top: int, left: int, height: int, width: int) -> None:
    if not (type(top) is type(left) is type(height) is type(width) is int):
        if any(int(value) != value for value in (top, left, height, width)):
            raise Unsupported("crops between pixels; return whole numbers from get_params")
        top, left, height, width = int(top), int(left), int(height), int(width)
    if height <= 0 or width <= 0:
        raise Unsupported("crops to nothing")
    beyond = (-left, -top, left + width - recorded.width, top + height - recorded.height)
    if max(beyond) > 0:
        pad(recorded, [max(side, 0) for side in beyond])
        top, left = max(top, 0), max(left, 0)
    view = _last_view(recorded)
    _replace_last(recorded, view.with_axes(view.rows.crop(top, height), view.columns.crop(left, width)))


@lowers("center_crop")
def center_crop(recorded: RecordedImage, output_size: int | Sequence[int]) -> None:
    size = [output_size] if isinstance(output_size, int) else list(output_size)
    height, width = size * (2 // len(size))

    def first(have: int, want: int) -> int:
        return round((have - want) / 2) if want <= have else -((want - have) // 2)

    crop(recorded, first(recorded.height, height), first(recorded.width, width), height, width)


def _method(recorded: RecordedImage, interpolation: Any, antialias: bool | None) -> int:
    name = filter_name(interpolation)
    if name in ("nearest", "nearest-exact"):
        return v.NEAREST_PILLOW if recorded.form == PIL else v.NEAREST_TORCH + (name == "nearest-exact")
    if recorded.form != PIL and not antialias:
        raise Unsupported("has antialias off; pass antialias=True")
    if name == "bilinear":
        return v.BILINEAR
    # In floating point, bicubic overshoots where uint8 clamps, by up to 18 levels.
    if name == "bicubic" and (recorded.form == PIL or (is_v2(recorded) and recorded.is_raw)):
        return v.BICUBIC
    raise no_kernel(interpolation)


@functools.cache
def _is_down_first_at(height: int, width: int) -> bool:
    """Asks the installed Pillow, with an image that it shrinks to 7 x 7."""
    image = Image.frombytes("L", (width, height), random.Random(0).randbytes(height * width))
    return image.resize((7, 7)) != image.resize((7, height)).resize((7, 7))


def pillow_goes_down_first(height: Any, width: Any, new_height: int, new_width: int) -> Any:
    """For ints or arrays."""
    if _is_down_first_at(20, 9):  # Pillow 13.
        return (height > new_height) & (height - new_height > 2 * (width - new_width))
    return (height > new_height) & (height > 100 * width) & _is_down_first_at(901, 9)  # Late Pillow 12.


@lowers("resize")
def resize(
    recorded: RecordedImage,
    size: Any,
    interpolation: Any = "bilinear",
    max_size: int | None = None,
    antialias: bool | None = True,
) -> None:
    before = (recorded.height, recorded.width)
    size = [size] if isinstance(size, int) else size
    if size is not None and len(size) == 2 and max_size is not None:
        raise Unsupported("has both two sides and max_size")
    height, width = _compute_resized_output_size(before, size, max_size, allow_size_none=True)
    if (height, width) == before:
        return
    if min(height, width) < 1:
        raise Unsupported("resizes to nothing")
    method = _method(recorded, interpolation, antialias)
    down_first = recorded.form == PIL and pillow_goes_down_first(*before, height, width)
    view = _last_view(recorded, unresized=True, unpadded=True)
    if before[0] * before[1] > max(_ALWAYS_SENT, _MOST_SHRINKAGE * height * width):
        if len(recorded.steps) > 1:
            raise Unsupported("shrinks a large photo after other steps; put it first")
        if method in _PILLOW and not (isinstance(recorded.origin, Pixels) and recorded.origin.on_device):
            _resize_in_worker(recorded, view, height, width, method, down_first)
            return
    _replace_last(recorded, View(view.rows.resize(height), view.columns.resize(width), method, down_first))


def _resize_in_worker(
    recorded: RecordedImage, view: View, height: int, width: int, method: int, down_first: bool
) -> None:
    window = view.window()
    origin = recorded.origin
    pixels = from_pil(origin, window) if isinstance(origin, Image.Image) else recorded.source().read(window)
    image = to_pil(pixels[:: view.rows.step, :: view.columns.step])
    image = image.resize((image.width, height) if down_first else (width, image.height), _PILLOW[method])
    recorded.origin = PixelsInMemory(image.resize((width, height), _PILLOW[method]))
    recorded.steps = (View.whole(height, width),)
    recorded.calls = tuple(call for call in recorded.calls if call.function.__name__ in CONVERSIONS)


@lowers("resized_crop")
def resized_crop(
    recorded: RecordedImage,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Any,
    interpolation: Any = "bilinear",
    antialias: bool | None = True,
) -> None:
    crop(recorded, top, left, height, width)
    resize(recorded, size, interpolation, None, antialias)


def row(view: View, placed: Placed, target: int, levels: int) -> tuple[int, ...]:
    """`target` is a scratch offset, or the image's place in the batch if `levels` is an offset."""
    rows, columns, method = view.rows, view.columns, view.method
    origin = placed.origin + rows.start * placed.row + columns.start * placed.pixel
    return (
        *(placed.space, origin, placed.channel, target, levels, method, view.down_first, view.padding, *view.fill),
        *(rows.sign * placed.row, rows.taps(method), *rows[2:]),
        *(columns.sign * placed.pixel, columns.taps(method), *columns[2:]),
    )


def _taps(axis: Axis, method: int, padding: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each output position: the input positions, their weights, and whether it is fill."""
    count = axis.high - axis.low
    u = axis.origin + axis.step * np.arange(axis.size) - axis.low
    filled = ((u < 0) | (u >= count)) & (padding == v.CONSTANT)
    if padding in (v.REFLECT, v.SYMMETRIC):
        repeated = padding == v.SYMMETRIC
        u = np.where(u < 0, -u - repeated, np.where(u >= count, 2 * count - 2 + repeated - u, u))
    u = u.clip(0, count - 1) + axis.low

    scale = axis.length / axis.resized
    if axis.length == axis.resized or method not in _PILLOW:
        if method == v.NEAREST_PILLOW:  # It adds the scale up, and the errors decide ties.
            u = np.cumsum([scale * 0.5] + [scale] * axis.resized)[u]
        elif method in (v.NEAREST_TORCH, v.NEAREST_EXACT):
            u = (u + 0.5 * (method == v.NEAREST_EXACT)).astype(np.float32) * np.float32(scale)
        positions = np.minimum(u.astype(np.int64), axis.length - 1)[:, None]
        return positions, np.full(positions.shape, 1 << WEIGHT_BITS), filled

    stretch = max(scale, 1.0)
    centre = (u[:, None] + 0.5) * scale
    positions = np.maximum((centre - method * stretch + 0.5).astype(np.int64), 0) + np.arange(axis.taps(method))
    end = np.minimum((centre + method * stretch + 0.5).astype(np.int64), axis.length)
    x = np.abs((positions - centre + 0.5) * (1.0 / stretch))
    if method == v.BILINEAR:
        weights = np.maximum(1.0 - x, 0.0)
    else:
        outer = np.where(x < 2.0, (((x - 5) * x + 8) * x - 4) * -0.5, 0.0)
        weights = np.where(x < 1.0, (1.5 * x - 2.5) * x * x + 1, outer)
    weights[positions >= end] = 0.0
    weights /= np.cumsum(weights, axis=1)[:, -1:]
    weights = (weights * (1 << WEIGHT_BITS) + np.copysign(0.5, weights)).astype(np.int64)
    return np.minimum(positions, end - 1), weights, filled


def _mix_rows(image: torch.Tensor, positions: np.ndarray, weights: np.ndarray) -> torch.Tensor:
    index = torch.from_numpy(np.ascontiguousarray(positions.T)).to(image.device)
    if len(index) == 1:
        return image.index_select(0, index[0])
    factors = torch.from_numpy(weights.T.astype(np.int32)).to(image.device)[..., None, None]
    image = image.to(torch.int32, memory_format=torch.contiguous_format)
    total = image.index_select(0, index[0]).mul_(factors[0]).add_(1 << WEIGHT_BITS - 1)
    for tap in range(1, len(index)):
        total.addcmul_(image.index_select(0, index[tap]), factors[tap])
    return total.bitwise_right_shift_(WEIGHT_BITS).clamp_(0, 255)


def reference(memory: torch.Tensor, row: Sequence[int]) -> torch.Tensor:
    """One table row's image, as height x width x 3, from the bytes of its space."""
    offset, shape, strides, taps = row[ORIGIN], [], [], []
    for at in (ROWS_AT, COLUMNS_AT):
        stride = row[at + STRIDE]
        axis = Axis(0, 1, *row[at + LENGTH : at + AXIS_COLUMNS])
        positions, weights, filled = _taps(axis, row[METHOD], row[PADDING])
        positions = positions * (1 if stride > 0 else -1)
        lowest = int(positions.min())
        offset += lowest * abs(stride)
        shape.append(int(positions.max()) - lowest + 1)
        strides.append(abs(stride))
        taps.append((positions - lowest, weights, filled))
    image = memory.as_strided((*shape, 3), (*strides, row[CHANNEL]), memory.storage_offset() + offset)
    if row[DOWN_FIRST]:
        image = _mix_rows(_mix_rows(image, *taps[0][:2]).transpose(0, 1), *taps[1][:2]).transpose(0, 1)
    else:
        image = _mix_rows(_mix_rows(image.transpose(0, 1), *taps[1][:2]).transpose(0, 1), *taps[0][:2])
    image = image.to(torch.uint8)
    if row[PADDING] != v.CONSTANT:
        return image
    outside = torch.from_numpy(taps[0][2][:, None, None] | taps[1][2][:, None]).to(image.device)
    return torch.where(outside, torch.tensor(row[FILL : FILL + 3], dtype=torch.uint8, device=image.device), image)
