"""A JPEG file as a source of pixels, of which only the part that is read gets decoded."""

from __future__ import annotations

import importlib
import importlib.util
import io
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, features
from PIL.JpegImagePlugin import JpegImageFile

from ..._errors import warn
from ..model.launch import PACKED, Placed, interleaved
from ..model.payload import Payload
from ..model.source import ImageSource, from_pil
from ..model.unhooked import Unhooked, unhooked
from ..model.view import Window
from .decoding import Decoding

# Other JPEG libraries round differently, and the pixels have to be Pillow's.
_jpeg: Any = None
if importlib.util.find_spec("prefetch._jpeg") and features.check_feature("libjpeg_turbo"):
    try:
        _jpeg = importlib.import_module("prefetch._jpeg")
    except ImportError as error:  # Its libjpeg is gone, or another library has loaded an older one of the same name.
        warn(f"the JPEG decoder cannot be loaded ({error}), so Pillow decodes whole images. See docs/install.md.")

_EXIF, _FRAMES, _SCAN = 0xE1, (0xC0, 0xC1), 0xDA
# Tables, the restart interval and comments. The probe has checked all that Pillow checks of them.
_WITHOUT_METADATA = (*_FRAMES, 0xC4, 0xDB, 0xDD, 0xFE)
# The commonest metadata, by marker. Pillow accepts these whatever follows their fixed fields.
_HARMLESS, _FIXED_BYTES = {0xE0: b"JFIF", 0xE2: b"ICC_PROFILE\0"}, 14
# EXIF's orientation tag in both byte orders: its number, and the whole entry for an upright image.
_ORIENTATIONS = ((b"\x01\x12", b"\x01\x12\0\x03\0\0\0\x01\0\x01"), (b"\x12\x01", b"\x12\x01\x03\0\x01\0\0\0\x01\0"))


def has_window_decoder() -> bool:
    return _jpeg is not None


def _segments(plain: bytes) -> Iterator[tuple[int, int, int]]:
    at = 2
    while plain[at + 1] != _SCAN:
        end = at + 2 + int.from_bytes(plain[at + 2 : at + 4], "big")
        yield plain[at + 1], at + 4, end
        at = end


def scan_start(data: bytearray) -> int:
    """Where the header ends, with any thumbnail in it, or 0 if that lies beyond these first bytes of the file."""
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] != _SCAN:
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return at if at + 4 <= len(data) else 0


def _channels_of(plain: bytes) -> int:
    return next(plain[start + 5] for marker, start, _ in _segments(plain) if marker in _FRAMES)


def is_surely_upright(plain: bytes) -> bool:
    return all(
        plain.count(tag, start, end) == plain.count(upright, start, end)
        for marker, start, end in _segments(plain)
        if marker == _EXIF
        for tag, upright in _ORIENTATIONS
    )


class Jpeg(ImageSource):
    """A plain JPEG. With three channels it may be a grey file, as after convert("RGB")."""

    def __init__(self, data: bytes, height: int, width: int, channels: int, decoding: Decoding) -> None:
        self.data, self.height, self.width, self.channels = data, height, width, channels
        self.decoding = decoding

    @classmethod
    def of(cls, data: bytes, as_rgb: bool, decoding: Decoding) -> Jpeg | None:
        """None unless it is a JPEG whose decoding cannot fail."""
        size = _jpeg.probe(data)
        return None if size is None else cls(data, size[0], size[1], 3 if as_rgb else _channels_of(data), decoding)

    @property
    def has_plain_header(self) -> bool:  # type: ignore[override]
        return all(
            marker in _WITHOUT_METADATA
            or (marker in _HARMLESS and end - start >= _FIXED_BYTES and self.data.startswith(_HARMLESS[marker], start))
            for marker, start, end in _segments(self.data)
        )

    def _by_pillow(self) -> Image.Image:
        started, mode = time.perf_counter(), "RGB" if _channels_of(self.data) == 3 else "L"
        with Unhooked():
            image = Image.frombytes(mode, (self.width, self.height), self.data, "jpeg", mode, "")
            if len(mode) != self.channels:
                image = image.convert("RGB")
        self.decoding.stats.add_decoding("pillow", started)
        return image

    def _decode(self, window: Window, out: np.ndarray) -> None:
        started = time.perf_counter()
        if _jpeg.decode(self.data, window.top, window.left, out):
            self.decoding.stats.add_decoding("libjpeg-turbo", started)
        else:  # Damaged within the scan. What that looks like is Pillow's to say.
            out[:] = unhooked(from_pil, self._by_pillow(), window)

    def read(self, window: Window) -> np.ndarray:
        if (kept := self.decoding.kept(self, self._by_pillow)) is not None:
            return from_pil(kept, window)
        out = np.empty((window.height, window.width, 3), np.uint8)
        self._decode(window, out)
        return out if self.channels == 3 else out[..., :1].copy()

    def place(self, window: Window, payload: Payload) -> Placed:
        if self.channels == 1:
            return super().place(window, payload)
        offset, memory = payload.allocate(window.height * window.width * 3)
        self._decode(window, memory.reshape(window.height, window.width, 3))
        return interleaved(PACKED, offset, window, 3)

    def open(self, window: Window) -> Image.Image:
        kept = self.decoding.kept(self, self._by_pillow)
        return self._by_pillow() if kept is None else kept.copy()

    def info(self) -> dict[Any, Any]:
        return JpegImageFile(io.BytesIO(self.data)).info
