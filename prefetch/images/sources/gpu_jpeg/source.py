"""A JPEG that the GPU decodes, unless code on the CPU asks for its pixels."""

from __future__ import annotations

import time

from ...model.launch import Placed
from ...model.payload import Payload
from ...model.view import Window
from ..jpeg import Jpeg
from .scans import place_scan, promise_room


class GpuJpeg(Jpeg):
    is_for_the_device = True

    def can_place_large(self, window: Window, payload: Payload) -> bool:
        return promise_room(self.data, window, payload)

    def place(self, window: Window, payload: Payload) -> Placed:
        started = time.perf_counter()
        placed = place_scan(self.data, window, payload)
        if placed is None:
            return super().place(window, payload)
        self.decoding.stats.add_decoding("gpu", started, is_window=window != self.whole)
        return placed
