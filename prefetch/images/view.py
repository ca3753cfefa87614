"""Any run of crops, flips and transposes, with at most one resize and then one padding, as a single step.

Per axis, output position x reads position u = origin + step * x of the resized image. A u outside
[low, high) is padding. The resized image is `resized` long and is made from `length` input pixels,
of which pixel i lies at start + sign * i.
"""

from __future__ import annotations

from typing import NamedTuple

from .pixels import Window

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

# A window is sent whole unless it has more pixels than both of these allow. Past that the worker
# resizes it, since a batch of camera photos would need gigabytes of locked memory.
_ALWAYS_SENT = 1 << 20
_MOST_SHRINKAGE = 4


def is_oversized(pixels: float, resized_pixels: float) -> bool:
    return pixels > _ALWAYS_SENT and pixels > _MOST_SHRINKAGE * resized_pixels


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

    def crop(self, first: int, size: int) -> Axis:
        return Axis(*self[:6], self.origin + self.step * first, self.step, size, *self[9:])

    def flip(self) -> Axis:
        return Axis(*self[:6], self.origin + self.step * (self.size - 1), -self.step, *self[8:])

    def resize(self, size: int, box_start: float = 0, box_length: float = 0) -> Axis:
        """Only for an axis that is neither resized nor padded yet."""
        return Axis(self.start + self.origin, self.step, self.size, size, 0, size, 0, 1, size, box_start, box_length)

    def pad(self, before: int, after: int) -> Axis:
        """Only for an axis that is not padded yet, or is padded with the same constant."""
        first = min(self.origin, self.origin + self.step * (self.size - 1))
        low, high = max(first, self.low), min(first + self.size, self.high)
        origin = self.origin - self.step * before
        return Axis(*self[:4], low, high, origin, self.step, self.size + before + after, *self[9:])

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
        low, high, origin, step, size = self[4:9]
        first = origin if step > 0 else origin - size + 1
        last = first + size - 1
        if first >= low and last < high:
            return first, last
        if padding in (REFLECT, SYMMETRIC):
            return low, high - 1
        return min(max(first, low), high - 1), max(min(last, high - 1), low)

    def split(self, padding: int) -> tuple[Axis, Axis]:
        """Two axes that together do the same: one that resizes just what is shown, and one that flips and pads that."""
        first, last = self.shown(padding)
        count = last + 1 - first
        resizing = self._replace(low=first, high=last + 1, origin=first, step=1, size=count)
        return resizing, Axis(0, 1, count, count, 0, count, self.origin - first, self.step, self.size)

    def span(self, method: int, padding: int) -> tuple[int, int]:
        """A range of the input that holds every pixel that is read."""
        start, sign, length, resized, _, _, _, _, _, box_start, box_length = self
        first, last = self.shown(padding)
        if length != resized or box_length:
            scale = (box_length or length) / resized
            reach = SUPPORT.get(method, 1) * max(scale, 1) + 1
            first = max(0, int(box_start + (first + 0.5) * scale - reach))
            last = min(length - 1, int(box_start + (last + 0.5) * scale + reach))
        return (start + first, start + last + 1) if sign > 0 else (start - last, start - first + 1)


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
        return View(rows, columns, *self[2:])

    def window(self) -> Window:
        top, bottom = self.rows.span(self.method, self.padding)
        left, right = self.columns.span(self.method, self.padding)
        return Window(left, top, right, bottom) if self.transposed else Window(top, left, bottom, right)

    @property
    def shrinks_a_large_photo(self) -> bool:
        rows, columns = self.rows, self.columns
        pixels = (rows.box_length or rows.length) * (columns.box_length or columns.length)
        return is_oversized(pixels, rows.resized * columns.resized)
