"""The pixels that the cache hands out.

A dataset may hold on to an image for longer than the cache lasts, or hand it to another loader. So each of
these can do without the cache, and relies on the device only within the batch that it was opened for.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image

from ..pixels import CACHE, PACKED, Pixels, Placed, Window, interleaved
from ..record.active import Suspended
from .device import Upload, Uploads
from .index import CacheIndex, Entry

if TYPE_CHECKING:
    from ..sink import Sink


class _Batch(threading.local):
    token: object = None


_batch = _Batch()


def start_batch() -> None:
    """Every loader calls this, whether or not it has a cache."""
    _batch.token = object()


class Kept(Pixels):
    """A decoded image in this process's own memory."""

    def __init__(self, pixels: np.ndarray, orientation: int = 1) -> None:
        self.height, self.width, self.channels = pixels.shape
        self.orientation = orientation
        self._pixels = pixels

    def read(self, window: Window) -> np.ndarray:
        return window.of(self._pixels)


class Arriving(Kept):
    """An image that travels whole, so that the device can keep it."""

    on_device = True

    def __init__(self, pixels: np.ndarray, entry: Entry) -> None:
        super().__init__(pixels, entry.orientation)
        self._entry = entry
        self._batch = _batch.token

    def place(self, window: Window, sink: Sink) -> Placed:
        if self._batch is not _batch.token:
            return super().place(window, sink)
        offset = sink.put(self._pixels)
        sink.prelude(Uploads).append(Upload(self._entry.at, offset, self._entry.size))
        return interleaved(PACKED, offset, self.whole, self.channels)


class InCache(Kept):
    """Code on the CPU that needs pixels which are on the device has the file decoded again."""

    def __init__(self, index: CacheIndex, entry: Entry, decode: Callable[[], np.ndarray]) -> None:
        self.height, self.width, self.channels = entry.height, entry.width, entry.channels
        self.orientation, self.on_device = entry.orientation, not index.on_host
        self._index, self._entry, self._decode = index, entry, decode
        self._batch = _batch.token

    def read(self, window: Window) -> np.ndarray:
        if self._index.on_host and self._index.is_open:
            return window.of(self._index.pixels(self._entry))
        with Suspended():
            return window.of(self._decode())

    def place(self, window: Window, sink: Sink) -> Placed:
        if self.on_device and self._batch is _batch.token:
            return interleaved(CACHE, self._entry.offset, self.whole, self.channels)
        return super().place(window, sink)


def info_of(pixels: Kept) -> dict[str, bytes]:
    """All the metadata that an image from torchvision's loader has, since its file need not be opened."""
    if pixels.orientation == 1:
        return {}
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = pixels.orientation
    return {"exif": exif.tobytes()}
