"""Pixels that are decoded already."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..model.launch import PACKED, Placed
from ..model.payload import Payload
from ..model.source import ImageSource, from_pil
from ..model.view import View, Window

_WORTH_FREEING = 1 << 20  # Bytes an image. Less is not worth a copy.


class InMemory(ImageSource):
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

    def part(self, window: Window) -> ImageSource:
        if self.held - window.height * window.width * self.channels < _WORTH_FREEING:
            return self
        pixels = self.read(window)
        return KnownWindow(
            self.height, self.width, window, pixels if isinstance(self._pixels, Image.Image) else pixels.copy("K")
        )


class KnownWindow(ImageSource):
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


def snapshot(image: Image.Image | torch.Tensor) -> ImageSource:
    """A copy of a PIL image, or of a uint8 tensor of channels x height x width."""
    if isinstance(image, Image.Image):
        return InMemory(image.copy())
    return InMemory(image.numpy().transpose(1, 2, 0).copy(order="K"))


class ArrayBatch:
    """The SourceBatch of an array of count x height x width x channels, which nobody else will write to."""

    def __init__(self, images: np.ndarray) -> None:
        count, height, width, _ = images.shape
        self.heights, self.widths = np.full(count, height), np.full(count, width)
        self._images = images

    def __iter__(self) -> Iterator[ImageSource]:
        return map(InMemory, self._images)

    def place(self, views: View, payload: Payload) -> Placed:
        count, height, width, channels = self._images.shape
        origins: Any = payload.put(self._images) + height * width * channels * np.arange(count)
        return Placed(PACKED, origins, width * channels, channels, channels // 3)
