"""Compares the canvas with the installed Pillow on one small image, before a process relies on an op.

Builds of Pillow differ: Pillow-SIMD resizes with shorter weights, and compilers for ARM fuse a
multiplication with an addition. Where an op disagrees, Pillow does it.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from ..model.view import BICUBIC, BILINEAR, Axis, View
from ..ops import colour, homography, tone

if TYPE_CHECKING:
    from ..._pixels import Canvas

OF_TENSORS = "colour of a tensor"

_Check = tuple[Callable[["Canvas"], None], Callable[[Image.Image], Image.Image]]

_SIDE, _NARROW, _FACTOR, _TURN = 96, 67, 0.7, 23
_MATRIX = (0.9, 0.3, -4.1, -0.2, 1.1, 2.3, 0.001, -0.002)
_BOX = (1, 1 << 22, 1 << 21)  # A radius of 1.5: three whole pixels, and half of the next on either side.


def _turned(image: Image.Image) -> Image.Image:
    hue, *others = image.convert("HSV").split()
    return Image.merge("HSV", (hue.point(lambda level: (level + _TURN) % 256), *others)).convert("RGB")


def _narrowed(method: int) -> View:
    return View(Axis.whole(_SIDE), Axis.whole(_SIDE).resize(_NARROW), method)


def _warped(image: Image.Image, resample: Image.Resampling) -> Image.Image:
    return image.transform(image.size, Image.Transform.PERSPECTIVE, _MATRIX, resample)


def _by_reference(reference: Callable[..., torch.Tensor], *parameters: float) -> Callable[[Image.Image], Image.Image]:
    """ops/torchvision_check.py compares that with torch."""

    def change(image: Image.Image) -> Image.Image:
        return Image.fromarray(reference(torch.from_numpy(np.array(image)), _SIDE, _SIDE, *parameters).numpy())

    return change


def _of_tensors(arithmetic: int) -> list[_Check]:
    turn, saturation, contrast = (colour.HUE, -0.2), (colour.SATURATION, _FACTOR), (tone.CONTRAST, _FACTOR)
    return [
        (lambda c: c.colour(*turn, 0, arithmetic), _by_reference(colour.reference, turn[0], arithmetic, turn[1], 0)),
        (
            lambda c: c.colour(*saturation, 0, arithmetic),
            _by_reference(colour.reference, saturation[0], arithmetic, _FACTOR, 0),
        ),
        (
            lambda c: c.tone(*contrast, arithmetic),
            _by_reference(tone.reference, contrast[0], arithmetic, False, _FACTOR),
        ),
    ]


# For each op: what to do to the canvas, and the same to an image. Ops that only move bytes need no check.
_CHECKS: dict[str, list[_Check]] = {
    OF_TENSORS: [*_of_tensors(colour.VERSION_1), *_of_tensors(colour.VERSION_2)],
    "resize": [
        (lambda c: c.resample(_narrowed(BILINEAR)), lambda i: i.resize((_NARROW, _SIDE), Image.Resampling.BILINEAR)),
        (lambda c: c.resample(_narrowed(BICUBIC)), lambda i: i.resize((_NARROW, _SIDE), Image.Resampling.BICUBIC)),
    ],
    "colour": [
        (lambda c: c.colour(colour.SATURATION, _FACTOR, 0), lambda i: ImageEnhance.Color(i).enhance(_FACTOR)),
        (lambda c: c.colour(colour.HUE, _TURN, 0), _turned),
    ],
    "tone": [
        (lambda c: c.tone(tone.CONTRAST, _FACTOR), lambda i: ImageEnhance.Contrast(i).enhance(_FACTOR)),
        (lambda c: c.tone(tone.EQUALIZE, 0), ImageOps.equalize),
    ],
    "sharpen": [(lambda c: c.sharpen(_FACTOR), lambda i: ImageEnhance.Sharpness(i).enhance(_FACTOR))],
    "box_blur": [(lambda c: c.box_blur(_BOX, _BOX, 1), lambda i: i.filter(ImageFilter.BoxBlur(1.5)))],
    "warp": [
        (
            lambda c: c.warp(_SIDE, _SIDE, homography.BILINEAR, (0, 0, 0), _MATRIX),
            lambda i: _warped(i, Image.Resampling.BILINEAR),
        ),
        (
            lambda c: c.warp(_SIDE, _SIDE, homography.BICUBIC, (0, 0, 0), _MATRIX),
            lambda i: _warped(i, Image.Resampling.BICUBIC),
        ),
    ],
}


def fault_of(op: str, canvas: Canvas) -> str:
    """Empty if the two agree."""
    image = Image.frombytes("RGB", (_SIDE, _SIDE), random.Random(0).randbytes(3 * _SIDE * _SIDE))
    for ours, pillows in _CHECKS.get(op, ()):
        want = np.asarray(pillows(image))
        got = np.empty_like(want)
        canvas.load(np.asarray(image), 0, 0, View.whole(_SIDE, _SIDE))
        ours(canvas)
        canvas.store(np.tile(np.arange(256, dtype=np.uint8), 3), got.transpose(2, 0, 1))
        if not np.array_equal(got, want):
            library = "torch" if op == OF_TENSORS else "Pillow"
            return f"this build of {library} rounds otherwise than our C++ in its {op} step"
    return ""
