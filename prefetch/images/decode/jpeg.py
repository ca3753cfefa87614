"""A JPEG file as a source of pixels, of which only the part that is read gets decoded."""

from __future__ import annotations

import importlib
import importlib.util
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, features

from ..pixels import PACKED, Pixels, Placed, Window, from_pil, interleaved
from ..record.active import Suspended
from ..record.recorder import Recorder
from ..sink import Sink

# Other JPEG libraries round differently, and the pixels have to be Pillow's.
_jpeg: Any = None
if importlib.util.find_spec("prefetch._jpeg") and features.check_feature("libjpeg_turbo"):
    _jpeg = importlib.import_module("prefetch._jpeg")

_EXIF, _FRAMES, _SCAN = 0xE1, (0xC0, 0xC1), 0xDA
# EXIF's orientation tag in both byte orders: its number, and the whole entry for an upright image.
_ORIENTATIONS = ((b"\x01\x12", b"\x01\x12\0\x03\0\0\0\x01\0\x01"), (b"\x12\x01", b"\x12\x01\x03\0\x01\0\0\0\x01\0"))


def has_window_decoder() -> bool:
    return _jpeg is not None


def size_if_plain(data: bytes) -> tuple[int, int] | None:
    """Height and width, for a JPEG whose decoding cannot fail."""
    return None if _jpeg is None else _jpeg.probe(data)


def _segments(plain: bytes) -> Iterator[tuple[int, int, int]]:
    at = 2
    while plain[at + 1] != _SCAN:
        end = at + 2 + int.from_bytes(plain[at + 2 : at + 4], "big")
        yield plain[at + 1], at + 4, end
        at = end


def channels_of(plain: bytes) -> int:
    return next(plain[start + 5] for marker, start, _ in _segments(plain) if marker in _FRAMES)


def is_surely_upright(plain: bytes) -> bool:
    return all(
        plain.count(tag, start, end) == plain.count(upright, start, end)
        for marker, start, end in _segments(plain)
        if marker == _EXIF
        for tag, upright in _ORIENTATIONS
    )


class Jpeg(Pixels):
    """A plain JPEG. With three channels it may be a grey file, as after convert("RGB")."""

    def __init__(self, data: bytes, height: int, width: int, channels: int, recorder: Recorder) -> None:
        self.data, self.height, self.width, self.channels = data, height, width, channels
        self.recorder = recorder
        self._is_read = False
        self._decoded: Image.Image | None = None

    def _by_pillow(self) -> Image.Image:
        stats, started = self.recorder.stats, time.perf_counter()
        mode = "RGB" if channels_of(self.data) == 3 else "L"
        with Suspended():
            image = Image.frombytes(mode, (self.width, self.height), self.data, "jpeg", mode, "")
            if len(mode) != self.channels:
                image = image.convert("RGB")
        stats.decode += time.perf_counter() - started
        stats.decoders.add("pillow")
        return image

    def _kept(self) -> Image.Image | None:
        """The whole image, if the dataset computes several views of one file. It is kept until the sample ends."""
        files = self.recorder.files
        files.are_read_again |= self._is_read
        if not self._is_read:
            self._is_read = True
            self.recorder.at_sample_end.append(self._forget)
        if self._decoded is None and files.are_read_again:
            self._decoded = self._by_pillow()
        return self._decoded

    def _forget(self) -> None:
        self._is_read, self._decoded = False, None

    def _decode(self, window: Window, out: np.ndarray) -> None:
        stats, started = self.recorder.stats, time.perf_counter()
        if _jpeg.decode(self.data, window.top, window.left, out):
            stats.decode += time.perf_counter() - started
            stats.decoders.add("libjpeg-turbo")
        else:  # Damaged within the scan. What that looks like is Pillow's to say.
            with Suspended():
                out[:] = from_pil(self._by_pillow(), window)

    def read(self, window: Window) -> np.ndarray:
        if self.recorder.is_reading and (kept := self._kept()) is not None:
            return from_pil(kept, window)
        out = np.empty((window.height, window.width, 3), np.uint8)
        self._decode(window, out)
        return out if self.channels == 3 else out[..., :1].copy()

    def place(self, window: Window, sink: Sink) -> Placed:
        if self.channels == 1:
            return super().place(window, sink)
        offset, memory = sink.allocate(window.height * window.width * 3)
        self._decode(window, memory.reshape(window.height, window.width, 3))
        return interleaved(PACKED, offset, window, 3)

    def open(self, window: Window) -> Image.Image:
        kept = self._kept() if self.recorder.is_reading else None
        return self._by_pillow() if kept is None else kept.copy()
