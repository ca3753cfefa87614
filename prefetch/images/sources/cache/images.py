"""The sources that the cache hands out.

A dataset may hold on to an image for longer than the cache lasts, or hand it to another loader. So each of
these can do without the cache, and relies on the device only within the batch that it was opened for.
"""

from __future__ import annotations

import functools
import itertools
import time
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
from .backing import Entry
from .device import Upload, Uploads
from .index import CacheIndex


class Decoded(ImageSource):
    """An image in this process's own memory."""

    notes = b""  # For an opened file, what formats.py stored with its pixels.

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
    """The file is decoded again if its pixels are damaged, or are on the device and the CPU needs them."""

    def __init__(self, index: CacheIndex, entry: Entry, decode: Callable[[], np.ndarray], batch: BatchStats) -> None:
        self.height, self.width, self.channels = entry.height, entry.width, entry.channels
        self.orientation = entry.orientation
        self._index, self._entry, self._decode, self._batch = index, entry, decode, batch

    def read(self, window: Window) -> np.ndarray:
        rows = _rows(self._index, self._entry, window.top, window.bottom, self._decode, self._batch)
        return rows[:, window.left : window.right]

    def can_place_large(self, window: Window, payload: Payload) -> bool:
        return payload.stats is self._batch and not self._index.on_host

    def place(self, window: Window, payload: Payload) -> Placed:
        if self.can_place_large(window, payload):
            return interleaved(CACHE, self._entry.offset, self.whole, self.channels)
        return super().place(window, payload)


def _rows(
    index: CacheIndex, entry: Entry, top: int, bottom: int, decode: Callable[[], np.ndarray], batch: BatchStats
) -> np.ndarray:
    started = time.perf_counter()
    pixels = index.rows(entry, top, bottom)
    batch.read += time.perf_counter() - started
    if pixels is not None:
        return pixels
    index.pass_on_warning(batch)
    return unhooked(decode)[top:bottom]


class CachedBatch:
    """The SourceBatch of RGB images that are all in the cache. `decode` takes an image's number in the batch."""

    def __init__(
        self, index: CacheIndex, entries: list[Entry], decode: Callable[[int], np.ndarray], batch: BatchStats
    ) -> None:
        self._index, self._entries, self._decode, self._batch = index, entries, decode, batch
        columns: Any = Entry(*np.fromiter(itertools.chain(*entries), np.int64).reshape(len(entries), -1).T)
        self.heights, self.widths, self._offsets = columns.height, columns.width, columns.offset

    def _rows(self, number: int, top: int, bottom: int) -> np.ndarray:
        decode = functools.partial(self._decode, number)
        return _rows(self._index, self._entries[number], top, bottom, decode, self._batch)

    def __iter__(self) -> Iterator[ImageSource]:
        return (Decoded(self._rows(number, 0, entry.height)) for number, entry in enumerate(self._entries))

    def rows(self, views: View) -> Iterator[tuple[np.ndarray, int]]:
        tops, heights = (np.broadcast_to(each, len(self._entries)) for each in (views.rows.start, views.rows.length))
        for number, (top, height) in enumerate(zip(tops.tolist(), heights.tolist())):
            yield self._rows(number, top, top + height), top

    def place(self, views: View, payload: Payload) -> Placed:
        """From the host, it copies the part of each image that is resized, or all of it."""
        if not self._index.on_host:
            return Placed(CACHE, self._offsets, 3 * self.widths, 3, 1)
        rows, columns = views.rows, views.columns
        top, left, heights, widths = (
            np.broadcast_to(numbers, len(self._entries))
            for numbers in (rows.start, columns.start, rows.length, columns.length)
        )
        sizes = heights * widths * 3
        offset, memory = payload.allocate(int(sizes.sum()))
        starts = np.cumsum(sizes) - sizes
        for (pixels, _), (start, x, width) in zip(self.rows(views), np.c_[starts, left, widths].tolist()):
            window = pixels[:, x : x + width]
            np.ndarray(window.shape, np.uint8, memory, start)[:] = window
        return Placed(PACKED, offset + starts - (top * widths + left) * 3, widths * 3, 3, 1)
