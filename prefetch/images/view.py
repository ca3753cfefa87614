"""Any run of crops and flips, with at most one resize and then one padding, as a single step.

Per axis, output position x reads position u = origin + step * x of the resized image. A u outside
[low, high) is padding. The resized image is `resized` long and is made from `length` input pixels,
of which pixel i lies at start + sign * i.
"""

from __future__ import annotations

from typing import NamedTuple

from .pixels import Window

# Pillow's nearest differs from both of torch's in how it rounds.
COPY, BILINEAR, BICUBIC, NEAREST_PILLOW, NEAREST_TORCH, NEAREST_EXACT = range(6)
UNPADDED, CONSTANT, EDGE, REFLECT, SYMMETRIC = range(5)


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

    @staticmethod
    def whole(size: int) -> Axis:
        return Axis(0, 1, size, size, 0, size, 0, 1, size)

    def crop(self, first: int, size: int) -> Axis:
        return Axis(*self[:6], self.origin + self.step * first, self.step, size)

    def flip(self) -> Axis:
        return Axis(*self[:6], self.origin + self.step * (self.size - 1), -self.step, self.size)

    def resize(self, size: int) -> Axis:
        """Only for an axis that is neither resized nor padded yet."""
        return Axis(self.start + self.origin, self.step, self.size, size, 0, size, 0, 1, size)

    def pad(self, before: int, after: int) -> Axis:
        """Only for an axis that is not padded yet."""
        low = min(self.origin, self.origin + self.step * (self.size - 1))
        origin = self.origin - self.step * before
        return Axis(*self[:4], low, low + self.size, origin, self.step, self.size + before + after)

    def taps(self, method: int) -> int:
        """The most input pixels that one output pixel mixes. BILINEAR and BICUBIC are their radii."""
        if method not in (BILINEAR, BICUBIC):
            return 1
        # Without branches, since the numbers may be arrays.
        longer = self.resized + (self.length - self.resized) * (self.length > self.resized)
        return 1 + (-(-2 * method * longer // self.resized) - 1) * (self.length != self.resized)

    def span(self, padding: int) -> tuple[int, int]:
        """A range of the input that holds every pixel that is read."""
        start, sign, length, resized, low, high, origin, step, size = self
        first = origin if step > 0 else origin - size + 1
        last = first + size - 1
        if first < low or last >= high:
            if padding in (REFLECT, SYMMETRIC):
                first, last = low, high - 1
            else:
                first, last = min(max(first, low), high - 1), max(min(last, high - 1), low)
        if length != resized:
            scale = length / resized
            reach = 2 * max(scale, 1) + 1
            first = max(0, int((first + 0.5) * scale - reach))
            last = min(length - 1, int((last + 0.5) * scale + reach))
        return (start + first, start + last + 1) if sign > 0 else (start - last, start - first + 1)


class View(NamedTuple):
    rows: Axis
    columns: Axis
    method: int = COPY
    down_first: bool = False  # Each pass of a resize rounds, so their order shows.
    padding: int = UNPADDED
    fill: tuple[int, ...] = (0, 0, 0)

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
        return View(rows, columns, *self[2:])

    def window(self) -> Window:
        top, bottom = self.rows.span(self.padding)
        left, right = self.columns.span(self.padding)
        return Window(top, left, bottom, right)
