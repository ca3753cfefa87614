"""What the sources of one loader share while they decode."""

from __future__ import annotations

from collections.abc import Callable

from PIL import Image

from ...monitor.stats import BatchStats
from ..model.source import ImageSource


class Decoding:
    """Once a dataset has computed several views of one file, each file is decoded whole, and kept for its sample."""

    def __init__(self) -> None:
        self.stats = BatchStats()
        self._is_reading = False  # As opposed to packing what was read.
        self._reads_again = False
        self._read: dict[ImageSource, Image.Image | None] = {}  # In this sample.

    def start_batch(self, stats: BatchStats) -> None:
        self.stats, self._is_reading = stats, True

    def end_sample(self) -> None:
        self._read.clear()

    def end_batch(self) -> None:
        self._is_reading = False

    def kept(self, source: ImageSource, decode: Callable[[], Image.Image]) -> Image.Image | None:
        """The whole image, if it is worth keeping. A source asks each time that it is read."""
        if not self._is_reading:
            return None
        self._reads_again |= source in self._read
        whole = self._read.setdefault(source, None)
        if whole is None and self._reads_again:
            whole = self._read[source] = decode()
        return whole
