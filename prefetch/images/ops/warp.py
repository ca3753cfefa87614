"""Rotation, affine and perspective. The centre (x, y) of an output pixel reads the input at

    ((a x + b y + c) / (g x + h y + 1), (d x + e y + f) / (g x + h y + 1))

Pillow fills every pixel that lands outside and cuts results off. torchvision's tensor code fades
the border into the fill and rounds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torchvision.transforms.functional import _get_inverse_affine_matrix, _get_perspective_coeffs

from ..recorded import PIL, RecordedImage, Unsupported
from .arguments import fill_colour, filter_name, lowers, no_kernel

NEAREST, BILINEAR, BICUBIC, FADE_TO_BLACK, FADE_TO_FILL = range(5)


def _as_fixed_point(matrix: Sequence[float]) -> list[float]:
    """The matrix that gives, in float64, the very positions of Pillow's 16.16 arithmetic."""
    result = []
    for a, b, c in (matrix[:3], matrix[3:]):
        a16, b16, c16 = (math.floor(value * 65536 + 0.5) / 65536 for value in (a, b, c + a * 0.5 + b * 0.5))
        result += [a16, b16, c16 - a16 * 0.5 - b16 * 0.5]
    return result


def push(
    recorded: RecordedImage, matrix: Sequence[float], interpolation: Any, fill: Any, size: tuple[int, int] | None = None
) -> None:
    name = filter_name(interpolation)
    if name == "nearest":
        method = NEAREST
        if recorded.form == PIL and len(matrix) == 6 and (matrix[1] or matrix[3]):
            matrix = _as_fixed_point(matrix)
    elif name == "bilinear":
        method = BILINEAR if recorded.form == PIL else FADE_TO_BLACK if fill is None else FADE_TO_FILL
    elif name == "bicubic" and recorded.form == PIL:
        method = BICUBIC
    else:
        raise no_kernel(interpolation)
    recorded.push("warp", method, *fill_colour(recorded, fill), *(*matrix, 0, 0)[:8], size=size)


@lowers("affine")
def affine(
    recorded: RecordedImage,
    angle: float,
    translate: Sequence[float],
    scale: float,
    shear: Sequence[float],
    interpolation: Any = "nearest",
    fill: Any = None,
    center: Sequence[float] | None = None,
) -> None:
    if center is None:
        center = (recorded.width * 0.5, recorded.height * 0.5)
    push(recorded, _get_inverse_affine_matrix(center, angle, translate, scale, shear), interpolation, fill)


@lowers("rotate")
def rotate(
    recorded: RecordedImage,
    angle: float,
    interpolation: Any = "nearest",
    expand: bool = False,
    center: Sequence[float] | None = None,
    fill: Any = None,
) -> None:
    if expand and recorded.form != PIL:
        raise Unsupported("expands a tensor; put it before the conversion from PIL")
    height, width = recorded.height, recorded.width
    radians = -math.radians(angle % 360.0)
    cos, sin = round(math.cos(radians), 15), round(math.sin(radians), 15)
    x, y = center or (width / 2, height / 2)
    c, f = cos * -x + sin * -y + x, -sin * -x + cos * -y + y
    if expand:
        corners = ((0, 0), (width, 0), (0, height), (width, height))
        xs = [cos * x + sin * y + c for x, y in corners]
        ys = [-sin * x + cos * y + f for x, y in corners]
        if center or angle % 90:
            width, height = (math.ceil(max(side)) - math.floor(min(side)) for side in (xs, ys))
        elif angle % 180:
            width, height = height, width
        x, y = (recorded.width - width) / 2, (recorded.height - height) / 2
        c, f = cos * x + sin * y + c, -sin * x + cos * y + f
    push(recorded, (cos, sin, c, -sin, cos, f), interpolation, fill, (height, width))


@lowers("perspective")
def perspective(
    recorded: RecordedImage,
    startpoints: Any,
    endpoints: Any,
    interpolation: Any = "bilinear",
    fill: Any = None,
    coefficients: Sequence[float] | None = None,
) -> None:
    push(recorded, coefficients or _get_perspective_coeffs(startpoints, endpoints), interpolation, fill)


def _interpolate(values: list[torch.Tensor], t: torch.Tensor) -> torch.Tensor:
    if len(values) == 2:
        return values[0] + (values[1] - values[0]) * t
    p, q, r, s = values
    return q + t * (r - p + t * (2 * (p - q) + r - s + t * (q - p - r + s)))


def reference(image: torch.Tensor, height: int, width: int, method: float, *parameters: float) -> torch.Tensor:
    fill = torch.tensor(parameters[:3], dtype=torch.float64, device=image.device)
    a, b, c, d, e, f, g, h = parameters[3:]
    rows, columns = image.shape[:2]
    y = torch.arange(height, dtype=torch.float64, device=image.device)[:, None, None] + 0.5
    x = torch.arange(width, dtype=torch.float64, device=image.device)[:, None] + 0.5
    divisor = g * x + h * y + 1
    x, y = ((a * x + b * y + c) / divisor).nan_to_num(-9), ((d * x + e * y + f) / divisor).nan_to_num(-9)
    x, y = x.clamp(-9, columns + 9), y.clamp(-9, rows + 9)

    def inside(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return (x >= 0) & (x < columns) & (y >= 0) & (y < rows)

    def at(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        index = y.clamp(0, rows - 1).long() * columns + x.clamp(0, columns - 1).long()
        return image.reshape(-1, 3).index_select(0, index.flatten()).view(height, width, 3).double()

    def sample(read: Any) -> torch.Tensor:
        top, left = (y - 0.5).floor(), (x - 0.5).floor()
        taps = range(-1, 3) if method == BICUBIC else range(2)
        lines = [_interpolate([read(top + j, left + i) for i in taps], x - 0.5 - left) for j in taps]
        return _interpolate(lines, y - 0.5 - top)

    if method in (FADE_TO_BLACK, FADE_TO_FILL):
        result = sample(lambda y, x: at(y, x) * inside(y, x))
        if method == FADE_TO_FILL:
            result = (result - fill) * sample(lambda y, x: inside(y, x).double()) + fill
        return (result + 0.5).clamp(0, 255).byte()
    return torch.where(inside(y, x), at(y, x) if method == NEAREST else sample(at), fill).clamp(0, 255).byte()
