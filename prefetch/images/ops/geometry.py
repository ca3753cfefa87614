"""Lowers crops, flips, transposes, resizes and padding into views, which resample.py's op carries out."""

from __future__ import annotations

import functools
import operator
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as v2

from .._private import resized_output_size
from ..model import view as v
from ..model.closeness import EXACT, ROUNDING
from ..model.recorded import PIL, RecordedImage, Steps, Unsupported
from ..model.unhooked import unhooked
from ..model.view import Axis, View, Window
from . import lookup, resample, torchvision_check
from .arguments import Fill, Interpolation, fill_levels, fill_values, filter_name, is_v2, no_kernel, pair

_PADDINGS = {"constant": v.CONSTANT, "edge": v.EDGE, "reflect": v.REFLECT, "symmetric": v.SYMMETRIC}
_FILTERS = {"bilinear": v.BILINEAR, "bicubic": v.BICUBIC, "lanczos": v.LANCZOS, "box": v.BOX, "hamming": v.HAMMING}
_TORCH_FILTERS = {"bilinear": v.BILINEAR_TORCH, "bicubic": v.BICUBIC_TORCH}
_CHECKED_SIZES = ((31, 97), (52, 19))
_OVERSHOOT = 2.5  # The most that a filter's two passes magnify an error.

# Each of Pillow's transposes, as: swap the axes, then flip the rows, flip the columns.
_TRANSPOSES = {
    Image.Transpose.FLIP_LEFT_RIGHT: (False, False, True),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, True, False),
    Image.Transpose.ROTATE_90: (True, True, False),
    Image.Transpose.ROTATE_180: (False, True, True),
    Image.Transpose.ROTATE_270: (True, False, True),
    Image.Transpose.TRANSPOSE: (True, False, False),
    Image.Transpose.TRANSVERSE: (True, True, True),
}


def _last_view(recorded: RecordedImage, *, unresized: bool = False, unpadded: bool = False) -> tuple[Steps, View]:
    """The steps that stay, and the view that is to take one more change: the last step if it can, else a new one."""
    last = recorded.steps[-1]
    if type(last) is View and not (recorded.erasures or (unresized and last.method) or (unpadded and last.padding)):
        return recorded.steps[:-1], last
    recorded.require_open()
    return recorded.steps, View.whole(last.height, last.width)


def transpose(recorded: RecordedImage, method: int) -> RecordedImage:
    swaps, flips_rows, flips_columns = _TRANSPOSES[Image.Transpose(method)]
    steps, view = _last_view(recorded)
    if swaps:
        view = view._replace(
            rows=view.columns, columns=view.rows, down_first=not view.down_first, transposed=not view.transposed
        )
    rows, columns = (
        view.rows.flip() if flips_rows else view.rows,
        view.columns.flip() if flips_columns else view.columns,
    )
    return recorded.with_steps((*steps, view.with_axes(rows, columns)))


def hflip(recorded: RecordedImage) -> RecordedImage:
    steps, view = _last_view(recorded)
    return recorded.with_steps((*steps, view.with_axes(view.rows, view.columns.flip())))


def vflip(recorded: RecordedImage) -> RecordedImage:
    steps, view = _last_view(recorded)
    return recorded.with_steps((*steps, view.with_axes(view.rows.flip(), view.columns)))


def pad(
    recorded: RecordedImage, padding: int | Sequence[int], fill: Fill = 0, padding_mode: str = "constant"
) -> RecordedImage:
    sides = [padding] if isinstance(padding, int) else list(padding)
    left, top, right, bottom = sides * (4 // len(sides))
    mode = _PADDINGS[padding_mode]
    if min(sides) < 0 or not all(isinstance(side, int) for side in sides):
        raise Unsupported("has negative or fractional padding; use a crop")
    if mode == v.CONSTANT:
        return pad_with_value(recorded, left, top, right, bottom, fill)
    if mode != v.EDGE and (max(left, right) >= recorded.width or max(top, bottom) >= recorded.height):
        raise Unsupported("mirrors more than the whole image; pad by less")
    return _padded(recorded, left, top, right, bottom, mode, (0, 0, 0))


def pad_with_value(recorded: RecordedImage, left: int, top: int, right: int, bottom: int, value: Fill) -> RecordedImage:
    if min(left, top, right, bottom) < 0:
        raise Unsupported("has negative padding; use a crop")
    filled = None if recorded.has_value_padding else fill_levels(recorded, value)
    if filled is not None:
        return _padded(filled[0], left, top, right, bottom, v.CONSTANT, filled[1])
    values = tuple(fill_values(recorded, value)) * (3 // recorded.channels)
    return _padded(recorded, left, top, right, bottom, v.VALUE, values)


def _padded(
    recorded: RecordedImage, left: int, top: int, right: int, bottom: int, mode: int, fill: tuple[float, ...]
) -> RecordedImage:
    if not (left or top or right or bottom):
        return recorded
    steps, view = _last_view(recorded)
    rows, columns = view.rows.pad(top, bottom), view.columns.pad(left, right)
    is_more_of_the_same = mode in (v.CONSTANT, v.VALUE) and (view.padding, view.fill) == (mode, fill)
    if view.padding and not (is_more_of_the_same and rows.low < rows.high and columns.low < columns.high):
        steps, view = _last_view(recorded, unpadded=True)
        rows, columns = view.rows.pad(top, bottom), view.columns.pad(left, right)
    return recorded.with_steps((*steps, View(rows, columns, view.method, view.down_first, mode, fill, view.transposed)))


def crop(recorded: RecordedImage, top: int, left: int, height: int, width: int) -> RecordedImage:
    if not (type(top) is type(left) is type(height) is type(width) is int):
        if any(int(value) != value for value in (top, left, height, width)):
            raise Unsupported("crops between pixels; give it whole numbers")
        top, left, height, width = int(top), int(left), int(height), int(width)
    if height <= 0 or width <= 0:
        raise Unsupported("crops to nothing")
    beyond = (-left, -top, left + width - recorded.width, top + height - recorded.height)
    if max(beyond) > 0:
        # torchvision's tensor code gives such a crop other sizes than were asked for.
        if recorded.form != PIL and not (-height < top < recorded.height and -width < left < recorded.width):
            raise Unsupported("crops wholly outside the image")
        recorded = pad(recorded, [max(side, 0) for side in beyond])
        top, left = max(top, 0), max(left, 0)
    steps, view = _last_view(recorded)
    return recorded.with_steps((*steps, view.with_axes(view.rows.crop(top, height), view.columns.crop(left, width))))


def pillow_crop(recorded: RecordedImage, box: Sequence[float] | None = None) -> RecordedImage:
    if box is None:
        return recorded
    left, top, right, bottom = (int(round(side)) for side in box)  # noqa: RUF046 (NumPy's floats may round to floats)
    if (bottom - top) * (right - left) > (Image.MAX_IMAGE_PIXELS or float("inf")):
        raise Unsupported("is over Pillow's limit on pixels")
    return crop(recorded, top, left, bottom - top, right - left)


def center_crop(recorded: RecordedImage, output_size: int | Sequence[int]) -> RecordedImage:
    height, width = pair(output_size)

    def first(have: int, want: int) -> int:
        return round((have - want) / 2) if want <= have else -((want - have) // 2)

    return crop(recorded, first(recorded.height, height), first(recorded.width, width), height, width)


def _method(recorded: RecordedImage, interpolation: Interpolation, antialias: bool | None) -> int:
    name = filter_name(interpolation)
    if name in ("nearest", "nearest-exact"):
        return v.NEAREST_PILLOW if recorded.form == PIL else v.NEAREST_TORCH + (name == "nearest-exact")
    if recorded.form != PIL and not antialias:
        raise Unsupported("has antialias off; pass antialias=True")
    if recorded.form == PIL and name in _FILTERS:
        return _FILTERS[name]
    if name in _TORCH_FILTERS and is_v2(recorded) and recorded.levels.dtype == torch.uint8:
        method = _TORCH_FILTERS[name]
        is_torchs = all(
            torchvision_check.closeness(v2.resize, (size, InterpolationMode(name)), _resize_to, size, method) == EXACT
            for size in _CHECKED_SIZES
        )
        return method if is_torchs else _FILTERS[name]
    # In floating point, bicubic overshoots where uint8 clamps, by up to 18 levels.
    if name == "bilinear":
        return v.BILINEAR_IN_FLOATS if recorded.levels.dtype == torch.uint8 else v.BILINEAR
    raise no_kernel(interpolation)


def _resize_to(image: torch.Tensor, height: int, width: int, size: tuple[int, int], method: int) -> torch.Tensor:
    view = View(Axis.whole(height).resize(size[0]), Axis.whole(width).resize(size[1]), method)
    return resample.of_pixels(image, Window(0, 0, height, width), view)


@functools.cache
def _is_down_first_at(height: int, width: int) -> bool:
    """Asks the installed Pillow, with an image that it shrinks to 7 x 7."""
    image = Image.frombytes("L", (width, height), random.Random(0).randbytes(height * width))
    return unhooked(lambda: image.resize((7, 7)) != image.resize((7, height)).resize((7, 7)))


def pillow_goes_down_first(height: Any, width: Any, new_height: int, new_width: int) -> Any:
    """For ints or arrays."""
    if _is_down_first_at(20, 9):  # Pillow 13.
        return (height > new_height) & (height - new_height > 2 * (width - new_width))
    return (height > new_height) & (height > 100 * width) & _is_down_first_at(901, 9)  # Late Pillow 12.


def _resized(
    recorded: RecordedImage,
    height: int,
    width: int,
    method: int,
    down: tuple[float, ...] = (),
    across: tuple[float, ...] = (),
) -> RecordedImage:
    """`down` and `across` are the start and length of Pillow's box, if it has one along that axis."""
    if min(height, width) < 1:
        raise Unsupported("resizes to nothing")
    if method in v.SUPPORT:
        if width == 1 and recorded.form != PIL:  # torch then gives every row the first one's value.
            raise Unsupported("resizes a tensor to a width of one pixel")
        recorded = lookup.for_mixing(recorded)
        is_exact = recorded.form == PIL or method in _TORCH_FILTERS.values()
        recorded = recorded.after_op(EXACT if is_exact else ROUNDING, 1 if v.SUPPORT[method] <= 1 else _OVERSHOOT)
    steps, view = _last_view(recorded, unresized=True, unpadded=True)
    down_first = recorded.form == PIL and pillow_goes_down_first(view.height, view.width, height, width)
    rows, columns = view.rows.resize(height, *down), view.columns.resize(width, *across)
    return recorded.with_steps((*steps, View(rows, columns, method, down_first, transposed=view.transposed)))


def resize(
    recorded: RecordedImage,
    size: Any,
    interpolation: Interpolation = "bilinear",
    max_size: int | None = None,
    antialias: bool | None = True,
) -> RecordedImage:
    before = (recorded.height, recorded.width)
    size = [size] if isinstance(size, int) else size
    if size is not None and len(size) == 2 and max_size is not None:
        raise Unsupported("has both two sides and max_size")
    height, width = map(operator.index, resized_output_size(before, size, max_size, allow_size_none=True))
    if (height, width) == before:
        return recorded
    return _resized(recorded, height, width, _method(recorded, interpolation, antialias))


def _box(first: float, last: float, length: int) -> tuple[float, ...]:
    first32, last32 = np.float32(first), np.float32(last)  # As Pillow holds them.
    if not 0 <= first32 < last32 <= length:
        raise Unsupported("has a box that is empty or reaches outside the image")
    return () if (first32, last32) == (0, length) else (float(first32), float(last32 - first32))


def pillow_resize(
    recorded: RecordedImage,
    size: Sequence[int],
    resample: int | None = None,
    box: Sequence[float] | None = None,
    reducing_gap: float | None = None,
) -> RecordedImage:
    width, height = map(operator.index, size)
    method = _method(recorded, "bicubic" if resample is None else operator.index(resample), True)
    left, top, right, bottom = (0, 0, recorded.width, recorded.height) if box is None else box
    if reducing_gap is not None and (
        reducing_gap < 1 or max((right - left) / width, (bottom - top) / height) / reducing_gap >= 2
    ):
        raise Unsupported("first reduces the image by whole factors; pass reducing_gap=None")
    if box is None:
        is_same = (height, width) == (recorded.height, recorded.width)
        return recorded if is_same else _resized(recorded, height, width, method)
    down, across = _box(top, bottom, recorded.height), _box(left, right, recorded.width)
    return _resized(recorded, height, width, method, down, across)


def resized_crop(
    recorded: RecordedImage,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Any,
    interpolation: Interpolation = "bilinear",
    antialias: bool | None = True,
) -> RecordedImage:
    return resize(crop(recorded, top, left, height, width), size, interpolation, None, antialias)
