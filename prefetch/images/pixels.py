"""Where a recorded image's pixels come from."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from .sink import Sink

# The three kinds of device memory that a kernel can read pixels from. The fourth is scratch memory that holds floats.
PACKED, SCRATCH, CACHE, FLOAT_SCRATCH = range(4)

_WORTH_FREEING = 1 << 20  # Bytes an image. Less is not worth a copy.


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


class Pixels:
    """An image of one or three uint8 channels that never changes."""

    height: int
    width: int
    channels: int
    on_device = False  # Whether place() sends no pixels, so that a large window costs the ring nothing.
    held = 0  # The bytes of decoded pixels that only this object keeps alive.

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

    def can_place_large(self, window: Window, sink: Sink) -> bool:
        """Whether a large window may be placed as it is, because that costs the ring little."""
        return self.on_device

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

    def part(self, window: Window) -> Pixels:
        """The same image, for a reader that stays within the window. It may hold less memory."""
        return self


def to_pil(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def from_pil(image: Image.Image, window: Window) -> np.ndarray:
    if (window.width, window.height) != image.size:
        image = image.crop((window.left, window.top, window.right, window.bottom))
    return np.asarray(image).reshape(window.height, window.width, -1)


class PixelsInMemory(Pixels):
    """Pixels in memory, which nobody else will write to."""

    def __init__(self, pixels: np.ndarray | Image.Image) -> None:
        if isinstance(pixels, Image.Image):
            self.height, self.width, self.channels = pixels.height, pixels.width, len(pixels.mode)
        else:
            self.height, self.width, self.channels = pixels.shape
        self.held = self.height * self.width * self.channels
        self._pixels = pixels

    def read(self, window: Window) -> np.ndarray:
        return from_pil(self._pixels, window) if isinstance(self._pixels, Image.Image) else window.of(self._pixels)

    def open(self, window: Window) -> Image.Image:
        return self._pixels.copy() if isinstance(self._pixels, Image.Image) else super().open(self.whole)

    def part(self, window: Window) -> Pixels:
        if self.held - window.height * window.width * self.channels < _WORTH_FREEING:
            return self
        pixels = self.read(window)
        return Part(
            self.height, self.width, window, pixels if isinstance(self._pixels, Image.Image) else pixels.copy("K")
        )


class Part(Pixels):
    """An image of which only one window is known."""

    def __init__(self, height: int, width: int, window: Window, pixels: np.ndarray) -> None:
        self.height, self.width, self.channels = height, width, pixels.shape[2]
        self.held = pixels.size
        self._window = window
        self._pixels = pixels

    def read(self, window: Window) -> np.ndarray:
        assert window.union(self._window) == self._window
        top, left = window.top - self._window.top, window.left - self._window.left
        return self._pixels[top : top + window.height, left : left + window.width]


def snapshot(image: Image.Image | torch.Tensor) -> Pixels:
    """A copy of a PIL image, or of a uint8 tensor of channels x height x width."""
    if isinstance(image, Image.Image):
        return PixelsInMemory(image.copy())
    return PixelsInMemory(image.numpy().transpose(1, 2, 0).copy(order="K"))
