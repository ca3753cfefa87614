"""Any run of crops, flips and transposes, with at most one resize and then one padding, as a single step.

Per axis, output position x reads position u = origin + step * x of the resized image. A u outside
[low, high) is padding. The resized image is `resized` long and is made from `length` input pixels,
of which pixel i lies at start + sign * i.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

# Pillow's nearest differs from both of torch's in how it rounds.
COPY, BILINEAR, BICUBIC, NEAREST_PILLOW, NEAREST_TORCH, NEAREST_EXACT, LANCZOS, BOX, HAMMING = range(9)
# For uint8 tensors torch has Pillow's filters, but with only 15 bits for the largest weight of each axis.
BILINEAR_TORCH, BICUBIC_TORCH = 9, 10
# torchvision's version 1 resizes a uint8 tensor in floats, and so rounds once where the others round after each pass.
BILINEAR_IN_FLOATS = 11
# How far each filter reaches, in pixels of the smaller image.
SUPPORT = {BILINEAR: 1.0, BICUBIC: 2.0, LANCZOS: 3.0, BOX: 0.5, HAMMING: 1.0}
SUPPORT |= {BILINEAR_TORCH: 1.0, BICUBIC_TORCH: 2.0, BILINEAR_IN_FLOATS: 1.0}
# CONSTANT fills with a level. VALUE fills with an output value, so only an image's last step can have it.
UNPADDED, CONSTANT, EDGE, REFLECT, SYMMETRIC, VALUE = range(6)


class Window(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def width(self) -> int:
        return self.right - self.left

    def union(self, other: Window) -> Window:
        return Window(
            min(self.top, other.top),
            min(self.left, other.left),
            max(self.bottom, other.bottom),
            max(self.right, other.right),
        )

    def of(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[self.top : self.bottom, self.left : self.right]


class Axis(NamedTuple):
    start: int
    sign: int
    length: int
    resized: int
    low: int
    high: int
    origin: int
    step: int
    size: int
    # Pillow's `box=`: the stretch of the input that is resized, if not all. The filter still reads beyond it.
    box_start: float = 0
    box_length: float = 0

    @staticmethod
    def whole(size: int) -> Axis:
        return Axis(0, 1, size, size, 0, size, 0, 1, size)

    @property
    def is_resized(self) -> bool:
        return (self.length != self.resized) | (self.box_length != 0)

    @property
    def scale(self) -> float:
        return (self.box_length or self.length) / self.resized

    def _showing(self, low: int, high: int, origin: int, step: int, size: int) -> Axis:
        """Another part of the same resized image."""
        return Axis(
            self.start,
            self.sign,
            self.length,
            self.resized,
            low,
            high,
            origin,
            step,
            size,
            self.box_start,
            self.box_length,
        )

    def crop(self, first: int, size: int) -> Axis:
        return self._showing(self.low, self.high, self.origin + self.step * first, self.step, size)

    def flip(self) -> Axis:
        return self._showing(self.low, self.high, self.origin + self.step * (self.size - 1), -self.step, self.size)

    def resize(self, size: int, box_start: float = 0, box_length: float = 0) -> Axis:
        """Only for an axis that is neither resized nor padded yet."""
        return Axis(self.start + self.origin, self.step, self.size, size, 0, size, 0, 1, size, box_start, box_length)

    def pad(self, before: int, after: int) -> Axis:
        """Only for an axis that is not padded yet, or is padded with the same constant."""
        first = min(self.origin, self.origin + self.step * (self.size - 1))
        low, high = max(first, self.low), min(first + self.size, self.high)
        origin = self.origin - self.step * before
        return self._showing(low, high, origin, self.step, self.size + before + after)

    def taps(self, method: int) -> float:
        """The most input pixels that one output pixel mixes."""
        if method not in SUPPORT:
            return 1
        # Where the filter's width is a whole number, a rounding error can let in one more pixel. That one has
        # no weight to speak of, unless the filter is a box.
        scale = self.scale  # No branches on the numbers, which may be arrays.
        width = 2 * SUPPORT[method] * (scale * (scale > 1) + (scale <= 1))
        return 1 + (-(-width // 1) + (method == BOX) - 1) * self.is_resized

    def shown(self, padding: int) -> tuple[int, int]:
        """The first and last position of the resized image that the output takes a pixel from."""
        low, high, origin, step, size = self.low, self.high, self.origin, self.step, self.size
        first = origin if step > 0 else origin - size + 1
        last = first + size - 1
        if first >= low and last < high:
            return first, last
        if padding in (REFLECT, SYMMETRIC):
            return low, high - 1
        first, last = low if first < low else first, last if last < high else high - 1
        return first if first < high else high - 1, low if last < low else last

    def only(self, first: int, last: int) -> Axis:
        """The one that makes these positions of the resized image, and no more."""
        return self._showing(first, last + 1, first, 1, last + 1 - first)

    def after(self, start: int, padding: int) -> Axis:
        """The one that flips and pads as this does, for an input that is the resized image from `start` on."""
        first, last = self.shown(padding)
        count = last + 1 - first
        return Axis(first - start, 1, count, count, 0, count, self.origin - first, self.step, self.size)

    def span(self, method: int, padding: int) -> tuple[int, int]:
        """A range of the input that holds every pixel that is read."""
        length, resized, box_start, box_length = self.length, self.resized, self.box_start, self.box_length
        first, last = self.shown(padding)
        if length != resized or box_length:
            scale = (box_length or length) / resized
            reach = SUPPORT.get(method, 1) * max(scale, 1) + 1
            first = max(0, int(box_start + (first + 0.5) * scale - reach))
            last = min(length - 1, int(box_start + (last + 0.5) * scale + reach))
        start = self.start
        return (start + first, start + last + 1) if self.sign > 0 else (start - last, start - first + 1)


class View(NamedTuple):
    rows: Axis
    columns: Axis
    method: int = COPY
    down_first: bool = False  # Each pass of a resize rounds, so their order shows.
    padding: int = UNPADDED
    fill: tuple[float, ...] = (0, 0, 0)
    transposed: bool = False  # `rows` then runs along the input's columns, and `columns` along its rows.

    @staticmethod
    def whole(height: int, width: int) -> View:
        return View(Axis.whole(height), Axis.whole(width))

    @property
    def height(self) -> int:
        return self.rows.size

    @property
    def width(self) -> int:
        return self.columns.size

    def with_axes(self, rows: Axis, columns: Axis) -> View:
        return View(rows, columns, self.method, self.down_first, self.padding, self.fill, self.transposed)

    def window(self) -> Window:
        top, bottom = self.rows.span(self.method, self.padding)
        left, right = self.columns.span(self.method, self.padding)
        return Window(left, top, right, bottom) if self.transposed else Window(top, left, bottom, right)

    def each(self, count: int) -> Iterator[View]:
        """The views of so many images, for a view whose numbers are arrays with an element for each."""

        def spread(numbers: Any) -> Iterable[Any]:
            return numbers.tolist() if np.ndim(numbers) else itertools.repeat(np.asarray(numbers).item(), count)

        all_rows, all_columns = (map(Axis, *map(spread, axis)) for axis in (self.rows, self.columns))
        for rows, columns, down_first in zip(all_rows, all_columns, spread(self.down_first)):
            yield View(rows, columns, self.method, down_first, self.padding, self.fill, self.transposed)
