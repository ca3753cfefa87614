"""The sources that the cache hands out.

A dataset may hold on to an image for longer than the cache lasts, or hand it to another loader. So each of
these can do without the cache, and relies on the device only within the batch that it was opened for.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from ....monitor.stats import BatchStats
from ...model.launch import CACHE, PACKED, Placed, interleaved
from ...model.payload import Payload
from ...model.source import ImageSource
from ...model.unhooked import unhooked
from ...model.view import View, Window
from .device import Upload, Uploads
from .index import CacheIndex, Entry


class Decoded(ImageSource):
    """An image in this process's own memory."""

    def __init__(self, pixels: np.ndarray, orientation: int = 1) -> None:
        self.height, self.width, self.channels = pixels.shape
        self.orientation = orientation
        self._pixels = pixels
        self.held = pixels.size

    def read(self, window: Window) -> np.ndarray:
        return window.of(self._pixels)

    def info_reader(self) -> Callable[[], dict[Any, Any]]:
        return functools.partial(_info, self.orientation)


def _info(orientation: int) -> dict[Any, Any]:
    """Only the orientation, since the file need not be opened."""
    if orientation == 1:
        return {}
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return {"exif": exif.tobytes()}


class Arriving(Decoded):
    """An image that travels whole, so that the device can keep it."""

    is_for_the_device = True

    def __init__(self, pixels: np.ndarray, entry: Entry, batch: BatchStats) -> None:
        super().__init__(pixels, entry.orientation)
        self._entry, self._batch = entry, batch

    def can_place_large(self, window: Window, payload: Payload) -> bool:
        return payload.stats is self._batch

    def place(self, window: Window, payload: Payload) -> Placed:
        if not self.can_place_large(window, payload):
            return super().place(window, payload)
        offset = payload.put(self._pixels)
        payload.job(Uploads).append(Upload(self._entry.at, offset, self._entry.size))
        return interleaved(PACKED, offset, self.whole, self.channels)


class InCache(Decoded):
    """Code on the CPU that needs pixels which are on the device has the file decoded again."""

    def __init__(self, index: CacheIndex, entry: Entry, decode: Callable[[], np.ndarray], batch: BatchStats) -> None:
        self.height, self.width, self.channels = entry.height, entry.width, entry.channels
        self.orientation = entry.orientation
        self._index, self._entry, self._decode, self._batch = index, entry, decode, batch

    def read(self, window: Window) -> np.ndarray:
        if self._index.on_host and self._index.is_open:
            return window.of(self._index.pixels(self._entry))
        return window.of(unhooked(self._decode))

    def can_place_large(self, window: Window, payload: Payload) -> bool:
        return payload.stats is self._batch and not self._index.on_host

    def place(self, window: Window, payload: Payload) -> Placed:
        if self.can_place_large(window, payload):
            return interleaved(CACHE, self._entry.offset, self.whole, self.channels)
        return super().place(window, payload)


class CachedBatch:
    """The SourceBatch of RGB images that are all in the cache."""

    def __init__(self, index: CacheIndex, entries: list[Entry]) -> None:
        self._index, self._entries = index, entries
        columns: Any = Entry(*np.fromiter(itertools.chain(*entries), np.int64).reshape(len(entries), -1).T)
        self.heights, self.widths, self._offsets = columns.height, columns.width, columns.offset

    def __iter__(self) -> Iterator[ImageSource]:
        return map(Decoded, self.arrays())

    def arrays(self) -> Iterator[np.ndarray]:
        """Only for a cache on the host."""
        return map(self._index.pixels, self._entries)

    def place(self, views: View, payload: Payload) -> Placed:
        """From the host, it copies the part of each image that is resized, or all of it."""
        if not self._index.on_host:
            return Placed(CACHE, self._offsets, 3 * self.widths, 3, 1)
        rows, columns, entries = views.rows, views.columns, self._entries
        top, left, heights, widths = (
            np.broadcast_to(numbers, len(entries))
            for numbers in (rows.start, columns.start, rows.length, columns.length)
        )
        sizes = heights * widths * 3
        offset, memory = payload.allocate(int(sizes.sum()))
        starts = np.cumsum(sizes) - sizes
        for entry, (start, y, x, height, width) in zip(entries, np.c_[starts, top, left, heights, widths].tolist()):
            window = self._index.pixels(entry)[y : y + height, x : x + width]
            np.ndarray(window.shape, np.uint8, memory, start)[:] = window
        return Placed(PACKED, offset + starts - (top * widths + left) * 3, widths * 3, 3, 1)
