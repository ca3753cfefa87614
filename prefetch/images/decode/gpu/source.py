"""A JPEG that the GPU decodes, unless code on the CPU asks for its pixels."""

from __future__ import annotations

import time

from ...pixels import Placed, Window
from ...sink import Sink
from ..jpeg import Jpeg
from .scans import place_scan, promise_room


class GpuJpeg(Jpeg):
    def can_place_large(self, window: Window, sink: Sink) -> bool:
        return promise_room(self.data, window, sink)

    def place(self, window: Window, sink: Sink) -> Placed:
        stats, started = self.recorder.stats, time.perf_counter()
        placed = place_scan(self.data, window, sink)
        if placed is None:
            return super().place(window, sink)
        stats.decode += time.perf_counter() - started
        stats.decoders.add("gpu")
        return placed
