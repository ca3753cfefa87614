"""Lowers rotations, affine maps and perspective to the matrix of homography.py."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from .._private import inverse_affine_matrix, perspective_coefficients
from ..model.closeness import EXACT, NEIGHBOURS, OUTLIERS, ROUNDING
from ..model.recorded import PIL, RecordedImage, TooInexact, Unsupported
from . import geometry, lookup
from .arguments import Fill, Interpolation, fill_levels, filter_name, no_kernel, pair, pillow_fill
from .homography import BICUBIC, BILINEAR, FADE_TO_BLACK, FADE_TO_FILL, NEAREST

_FIXED_POINT_LIMIT = 32768  # Pillow uses floats for positions past this.
_TRIED_PLACES = np.random.default_rng(0).random((2, 1024))  # As shares of the width and the height.
_QUARTER_TURNS = {90: Image.Transpose.ROTATE_90, 180: Image.Transpose.ROTATE_180, 270: Image.Transpose.ROTATE_270}


def _as_fixed_point(matrix: Sequence[float]) -> list[float]:
    """The matrix that gives, in float64, the very positions of Pillow's 16.16 arithmetic."""
    result = []
    for a, b, c in (matrix[:3], matrix[3:]):
        a16, b16, c16 = (math.floor(value * 65536 + 0.5) / 65536 for value in (a, b, c + a * 0.5 + b * 0.5))
        result += [a16, b16, c16 - a16 * 0.5 - b16 * 0.5]
    return result


def _pillow_nearest(matrix: Sequence[float], height: int, width: int) -> tuple[Sequence[float], bool]:
    """The affine matrix to use, and whether it is sure to pick Pillow's pixels."""
    a, b, c, d, e, f = matrix
    if b or d:
        reach = max(abs(a) * width + abs(b) * height + abs(c), abs(d) * width + abs(e) * height + abs(f))
        return (_as_fixed_point(matrix), True) if reach < _FIXED_POINT_LIMIT else (matrix, False)
    # With no shear Pillow adds the scale up pixel by pixel, and its rounding errors decide ties.
    for scale, shift, size in ((a, c, width), (e, f, height)):
        added = np.cumsum([shift + scale * 0.5] + [scale] * (size - 1))
        if not np.array_equal(np.floor(added), np.floor(scale * (np.arange(size) + 0.5) + shift)):
            raise Unsupported("lands exactly between pixels; use bilinear interpolation")
    return matrix, True


def _has_many_ties(matrix: Sequence[float], height: int, width: int) -> bool:
    """Whether it often lands on the edge between two pixels, as a scale of a half does everywhere.

    torchvision finds positions in float32, so its rounding errors decide those.
    """
    a, b, c, d, e, f, g, h = (*matrix, 0, 0)[:8]
    centres = np.floor(_TRIED_PLACES * ((width,), (height,))) + 0.5
    positions = np.array(((a, b), (d, e), (g, h))) @ centres + ((c,), (f,), (1,))
    with np.errstate(all="ignore"):
        positions = positions[:2] / positions[2]
        ties = np.abs(positions - positions.round()) < (height + width) * 2.0**-25
    return np.count_nonzero(ties) > OUTLIERS / 2 * centres.shape[1]


def push(
    recorded: RecordedImage,
    matrix: Sequence[float],
    interpolation: Interpolation,
    fill: Fill,
    size: tuple[int, int] | None = None,
) -> RecordedImage:
    name, is_pil = filter_name(interpolation), recorded.form == PIL
    height, width = size or (recorded.height, recorded.width)
    if min(height, width) < 1 or not all(map(math.isfinite, matrix)):
        raise Unsupported("warps to nothing")
    if recorded.levels.dtype in (torch.float16, torch.bfloat16):  # torchvision then finds the positions in that, too.
        raise TooInexact(lookup.HALF_PRECISION)
    exact = is_pil
    if name == "nearest":
        method = NEAREST
        if is_pil and len(matrix) == 6:
            matrix, exact = _pillow_nearest(matrix, height, width)
        if not exact and _has_many_ties(matrix, height, width):
            way_out = "give it the mask as a PIL image" if recorded.is_mask else "use bilinear interpolation"
            raise TooInexact(f"often lands exactly between pixels; {way_out}")
    elif name == "bilinear":
        method = BILINEAR if is_pil else FADE_TO_BLACK if fill is None else FADE_TO_FILL
    elif name == "bicubic" and is_pil:
        method = BICUBIC
    else:
        raise no_kernel(interpolation)
    if method != NEAREST or recorded.levels.dtype == torch.uint8:
        recorded = lookup.for_mixing(recorded)
    filled = fill_levels(recorded, fill)
    # The border fades to level 0 on its way to the fill, which is the stock fade only if that level is black.
    if filled is None or (method >= FADE_TO_BLACK and recorded.levels.values[::256].any()):
        raise Unsupported("fills with a value that no pixel can have here; put it before ToTensor and Normalize")
    recorded, colour = filled
    own = EXACT if exact else NEIGHBOURS if method == NEAREST else ROUNDING
    gain = 2 if method == BICUBIC else 1
    return recorded.push("warp", method, *colour, *(*matrix, 0, 0)[:8], size=size, closeness=own, gain=gain)


def affine(
    recorded: RecordedImage,
    angle: float,
    translate: Sequence[float],
    scale: float,
    shear: float | Sequence[float],
    interpolation: Interpolation = "nearest",
    fill: Fill = None,
    center: Sequence[float] | None = None,
) -> RecordedImage:
    if scale <= 0:
        raise Unsupported("has a scale that is not positive")
    shears = pair(shear) if isinstance(shear, (list, tuple)) else (shear, 0.0)
    if center is None:
        center = (recorded.width * 0.5, recorded.height * 0.5)
    return push(recorded, inverse_affine_matrix(center, angle, translate, scale, shears), interpolation, fill)


def rotate(
    recorded: RecordedImage,
    angle: float,
    interpolation: Interpolation = "nearest",
    expand: bool = False,
    center: Sequence[float] | None = None,
    fill: Fill = None,
) -> RecordedImage:
    height, width, angle = recorded.height, recorded.width, angle % 360.0
    if recorded.form == PIL and not center:
        if angle == 0:
            return recorded
        if angle in _QUARTER_TURNS and (angle == 180 or expand or height == width):
            return geometry.transpose(recorded, _QUARTER_TURNS[int(angle)])
    if expand and recorded.form != PIL:
        raise Unsupported("expands a tensor; put it before the conversion from PIL")
    radians = -math.radians(angle)
    cos, sin = round(math.cos(radians), 15), round(math.sin(radians), 15)
    x, y = center or (width / 2, height / 2)
    c, f = cos * -x + sin * -y + x, -sin * -x + cos * -y + y
    if expand:
        corners = ((0, 0), (width, 0), (0, height), (width, height))
        xs = [cos * x + sin * y + c for x, y in corners]
        ys = [-sin * x + cos * y + f for x, y in corners]
        width, height = (math.ceil(max(side)) - math.floor(min(side)) for side in (xs, ys))
        x, y = (recorded.width - width) / 2, (recorded.height - height) / 2
        c, f = cos * x + sin * y + c, -sin * x + cos * y + f
    return push(recorded, (cos, sin, c, -sin, cos, f), interpolation, fill, (height, width))


def perspective(
    recorded: RecordedImage,
    startpoints: Any,
    endpoints: Any,
    interpolation: Interpolation = "bilinear",
    fill: Fill = None,
    coefficients: Sequence[float] | None = None,
) -> RecordedImage:
    return push(recorded, coefficients or perspective_coefficients(startpoints, endpoints), interpolation, fill)


def pillow_transform(
    recorded: RecordedImage,
    size: Sequence[int],
    method: Any,
    data: Any = None,
    resample: int = 0,
    fill: int = 1,
    fillcolor: Any = None,
) -> RecordedImage:
    width, height = map(operator.index, size)
    if method == Image.Transform.EXTENT:
        left, top, right, bottom = data
        matrix = [(right - left) / width, 0, left, 0, (bottom - top) / height, top]
    else:
        count = {Image.Transform.AFFINE: 6, Image.Transform.PERSPECTIVE: 8}.get(method)
        if count is None or len(data) < count:
            raise Unsupported("is neither an affine nor a perspective transform")
        matrix = [float(value) for value in data[:count]]
    return push(recorded, matrix, resample, pillow_fill(recorded, fillcolor), (height, width))
