"""Where a recorded image's pixels come from."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

# The three kinds of device memory that a kernel can read pixels from.
PACKED, SCRATCH, CACHE = range(3)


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


class Placed(NamedTuple):
    """Pixel (y, x, c) is at byte `origin + y * row + x * pixel + c * channel` of `space`."""

    space: int
    origin: int
    row: int
    pixel: int
    channel: int


def interleaved(space: int, offset: int, window: Window, channels: int) -> Placed:
    row = window.width * channels
    return Placed(space, offset - window.top * row - window.left * channels, row, channels, channels // 3)


class Upload(NamedTuple):
    """Bytes of the batch that the device keeps in its cache."""

    key: int
    offset: int
    size: int
    cache_offset: int


class Sink(Protocol):
    """A batch under construction."""

    uploads: list[Upload]
    scratch: int

    def allocate(self, size: int) -> tuple[int, np.ndarray]: ...

    def allocate_scratch(self, size: int) -> int: ...


class Pixels:
    """An image of one or three uint8 channels that never changes."""

    height: int
    width: int
    channels: int
    on_device = False
    shrinks = False  # Whether shrink() does anything.

    @property
    def whole(self) -> Window:
        return Window(0, 0, self.height, self.width)

    def read(self, window: Window) -> np.ndarray:
        """The window as height x width x channels. Not to be written to."""
        raise NotImplementedError

    def open(self, window: Window) -> Image.Image:
        """A new full-size image that is right at least within the window."""
        part = to_pil(self.read(window))
        if window == self.whole:
            return part.copy() if part.readonly else part
        image = Image.new(part.mode, (self.width, self.height))
        image.paste(part, (window.left, window.top))
        return image

    def place(self, window: Window, sink: Sink) -> Placed:
        """Put the window where the device can read it."""
        pixels = self.read(window)
        offset, memory = sink.allocate(pixels.size)
        if self.channels == 3 and pixels.strides[1] == 1:
            # Tensors are planar, and NumPy interleaves slowly.
            memory.reshape(3, window.height, window.width)[:] = pixels.transpose(2, 0, 1)
            return interleaved(PACKED, offset, window, 1)._replace(channel=window.height * window.width)
        memory.reshape(pixels.shape)[:] = pixels
        return interleaved(PACKED, offset, window, self.channels)

    def shrink(self, window: Window) -> None:
        """The sample is finished, and nothing outside the window will be read."""


def to_pil(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def from_pil(image: Image.Image, window: Window) -> np.ndarray:
    if (window.width, window.height) != image.size:
        image = image.crop((window.left, window.top, window.right, window.bottom))
    return np.asarray(image).reshape(window.height, window.width, -1)


class PixelsInMemory(Pixels):
    """Pixels in memory, which nobody else will write to."""

    shrinks = True

    def __init__(self, pixels: np.ndarray | Image.Image) -> None:
        if isinstance(pixels, Image.Image):
            self.height, self.width, self.channels = pixels.height, pixels.width, len(pixels.mode)
        else:
            self.height, self.width, self.channels = pixels.shape
        self._pixels = pixels
        self._top = self._left = 0

    def read(self, window: Window) -> np.ndarray:
        if isinstance(self._pixels, Image.Image):
            return from_pil(self._pixels, window)
        top, left = window.top - self._top, window.left - self._left
        return self._pixels[top : top + window.height, left : left + window.width]

    def shrink(self, window: Window) -> None:
        if isinstance(self._pixels, Image.Image):
            self._pixels = self.read(window)
        elif window != self.whole:
            self._pixels = self.read(window).copy(order="K")
        self._top, self._left = window.top, window.left


def snapshot(image: Any) -> Pixels:
    """A copy of a PIL image, or of a uint8 tensor of channels x height x width."""
    if isinstance(image, Image.Image):
        return PixelsInMemory(image.copy())
    return PixelsInMemory(image.numpy().transpose(1, 2, 0).copy(order="K"))
