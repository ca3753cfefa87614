"""The pixels that the cache hands out."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image

from ..pixels import CACHE, PACKED, Pixels, Placed, Window, interleaved
from ..record.active import Suspended
from .device import Upload, Uploads
from .index import Entry

if TYPE_CHECKING:
    from ..sink import Sink


class Kept(Pixels):
    """A decoded image on the host."""

    def __init__(self, pixels: np.ndarray, orientation: int = 1) -> None:
        self.height, self.width, self.channels = pixels.shape
        self.orientation = orientation
        self._pixels = pixels

    def read(self, window: Window) -> np.ndarray:
        return window.of(self._pixels)


def info_of(pixels: Kept) -> dict[str, bytes]:
    """All the metadata that an ImageFolder's image has, if its file need not be opened."""
    if pixels.orientation == 1:
        return {}
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = pixels.orientation
    return {"exif": exif.tobytes()}


class Arriving(Kept):
    """An image that travels whole, so that the device can keep it."""

    on_device = True

    def __init__(self, pixels: np.ndarray, entry: Entry) -> None:
        super().__init__(pixels, entry.orientation)
        self._entry = entry

    def place(self, window: Window, sink: Sink) -> Placed:
        offset = sink.put(self._pixels)
        sink.prelude(Uploads).append(Upload(self._entry.at, offset, self._entry.size))
        return interleaved(PACKED, offset, self.whole, self.channels)


class OnDevice(Kept):
    """Code on the CPU that needs these pixels has the file decoded again."""

    on_device = True

    def __init__(self, entry: Entry, decode: Callable[[], np.ndarray]) -> None:
        self.height, self.width, self.channels = entry.height, entry.width, entry.channels
        self.orientation = entry.orientation
        self._offset = entry.offset
        self._decode = decode

    def read(self, window: Window) -> np.ndarray:
        with Suspended():
            return window.of(self._decode())

    def place(self, window: Window, sink: Sink) -> Placed:
        return interleaved(CACHE, self._offset, self.whole, self.channels)
