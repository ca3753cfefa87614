"""The contract for where a recorded image's pixels come from: a file, a JPEG's scan, the cache or memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from PIL import Image

from .launch import PACKED, Placed, interleaved
from .payload import Payload
from .view import View, Window


class ImageSource:
    """An image of one or three uint8 channels that never changes. A subclass needs only its size and `read`."""

    height: int
    width: int
    channels: int
    held = 0  # The bytes, encoded or decoded, that only this object keeps alive.
    is_for_the_device = False  # Whether it is meant to reach the device as it is, however large.
    as_pil: Image.Image | None = None  # All of it, if that is how it is held. Nobody may write to it.
    results: dict[int, tuple[object, Any]] | None = None  # Of recorded calls, which are kept for other images.
    _kept = 0  # The part of `held` that forget() frees.
    has_plain_header = False  # Whether Pillow would surely open its file with no error and no warning.

    @property
    def whole(self) -> Window:
        return Window(0, 0, self.height, self.width)

    def read(self, window: Window) -> np.ndarray:
        """The window as height x width x channels, which nobody will write to. It may be called many times."""
        raise NotImplementedError

    def place(self, window: Window, payload: Payload) -> Placed:
        """Put the window where the device can read it."""
        pixels = self.read(window)
        offset, memory = payload.allocate(pixels.size)
        if self.channels == 3 and pixels.strides[1] == 1:
            # Tensors are planar, and NumPy interleaves slowly.
            memory.reshape(3, window.height, window.width)[:] = pixels.transpose(2, 0, 1)
            return interleaved(PACKED, offset, window, 1)._replace(channel=window.height * window.width)
        memory.reshape(pixels.shape)[:] = pixels
        return interleaved(PACKED, offset, window, self.channels)

    def can_place_large(self, window: Window, payload: Payload) -> bool:
        """Whether a large window may be placed as it is, because that costs the ring little."""
        return False

    def open(self, window: Window) -> Image.Image:
        """A new full-size image that is right at least within the window."""
        part = to_pil(self.read(window))
        if window == self.whole:
            return part.copy() if part.readonly else part
        image = Image.new(part.mode, (self.width, self.height))
        image.paste(part, (window.left, window.top))
        return image

    def info_reader(self) -> Callable[[], dict[Any, Any]]:
        """Gives the metadata of the PIL image from torchvision's loader. It must not keep the pixels alive."""
        return dict

    def expect(self, window: Window) -> None:
        """Several reads within this window will follow, until forget()."""

    def keep(self, calls: object, result: Any, size: int) -> None:
        self.results = {**(self.results or {}), id(calls): (calls, result)}
        self.held += size
        self._kept += size

    def forget(self) -> None:
        """Let go of what was kept to save work."""
        self.results, self.held, self._kept = None, self.held - self._kept, 0


class SourceBatch(Protocol):
    """The sources of a whole batch, which can be placed with no Python code for each."""

    heights: np.ndarray
    widths: np.ndarray

    def __iter__(self) -> Iterator[ImageSource]: ...

    def rows(self, views: View) -> Iterable[tuple[np.ndarray, int]]:
        """Of each image, the rows that its view reads or more, channels side by side, and the first one's number."""

    def place(self, views: View, payload: Payload) -> Placed:
        """The numbers in the views and in the result are arrays, with an element for each image."""


def to_pil(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def from_pil(image: Image.Image, window: Window) -> np.ndarray:
    if (window.width, window.height) != image.size:
        image = image.crop((window.left, window.top, window.right, window.bottom))
    return np.asarray(image).reshape(window.height, window.width, -1)
