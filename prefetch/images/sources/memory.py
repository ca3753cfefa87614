"""Pixels that are decoded already."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..model import ledger
from ..model.launch import PACKED, Placed
from ..model.payload import Payload
from ..model.source import ImageSource, from_pil
from ..model.view import View, Window

_COPYING, _UNPACKING = 0.4, 1  # A pixel, for the ledger. Pillow gives each four bytes.


class InMemory(ImageSource):
    """Pixels in memory, which nobody else will write to."""

    def __init__(self, pixels: np.ndarray | Image.Image) -> None:
        if isinstance(pixels, Image.Image):
            self.height, self.width, self.channels = pixels.height, pixels.width, len(pixels.mode)
            self.as_pil = pixels
        else:
            self.height, self.width, self.channels = pixels.shape
        self.held = self.height * self.width * self.channels
        self._pixels = pixels

    def read(self, window: Window) -> np.ndarray:
        if not isinstance(self._pixels, Image.Image):
            return window.of(self._pixels)
        ledger.spend(window.height * window.width * _UNPACKING)
        return from_pil(self._pixels, window)

    def open(self, window: Window) -> Image.Image:
        return self._pixels.copy() if isinstance(self._pixels, Image.Image) else super().open(self.whole)


class KnownWindow(ImageSource):
    """An image of which only one window is known."""

    def __init__(self, height: int, width: int, window: Window, pixels: np.ndarray) -> None:
        self.height, self.width, self.channels = height, width, pixels.shape[2]
        self.held = pixels.size
        self._window = window
        self._pixels = pixels

    def has(self, window: Window) -> bool:
        return window.union(self._window) == self._window

    def read(self, window: Window) -> np.ndarray:
        assert self.has(window)
        top, left = window.top - self._window.top, window.left - self._window.left
        return self._pixels[top : top + window.height, left : left + window.width]


def snapshot(image: Image.Image | torch.Tensor) -> ImageSource:
    """A copy of a PIL image, or of a uint8 tensor of channels x height x width."""
    source = InMemory(image.copy() if isinstance(image, Image.Image) else image.numpy().transpose(1, 2, 0).copy("K"))
    ledger.spend(source.height * source.width * _COPYING)
    return source


class ArrayBatch:
    """The SourceBatch of an array of count x height x width x channels, which nobody else will write to."""

    def __init__(self, images: np.ndarray) -> None:
        count, height, width, _ = images.shape
        self.heights, self.widths = np.full(count, height), np.full(count, width)
        self._images = images

    def __iter__(self) -> Iterator[ImageSource]:
        return map(InMemory, self._images)

    def rows(self, views: View) -> Iterable[tuple[np.ndarray, int]]:
        return zip(np.ascontiguousarray(self._images), itertools.repeat(0))

    def place(self, views: View, payload: Payload) -> Placed:
        count, height, width, channels = self._images.shape
        origins: Any = payload.put(self._images) + height * width * channels * np.arange(count)
        return Placed(PACKED, origins, width * channels, channels, channels // 3)
