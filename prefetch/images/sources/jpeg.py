"""A JPEG file as a source of pixels, of which only the part that is read gets decoded."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import io
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image, features
from PIL.JpegImagePlugin import jpeg_factory

from ..._errors import warn
from ..model import ledger
from ..model.launch import PACKED, Placed, interleaved
from ..model.payload import Payload
from ..model.source import ImageSource, from_pil
from ..model.unhooked import Unhooked, unhooked
from ..model.view import Window
from .decoding import Decoding
from .memory import KnownWindow

# Other JPEG libraries round differently, and the pixels have to be Pillow's.
_jpeg: Any = None
if importlib.util.find_spec("prefetch._jpeg") and features.check_feature("libjpeg_turbo"):
    try:
        _jpeg = importlib.import_module("prefetch._jpeg")
    except ImportError as error:  # Its libjpeg is gone, or another library has loaded an older one of the same name.
        warn(f"the JPEG decoder cannot be loaded ({error}), so Pillow decodes whole images. See docs/install.md.")

# For the ledger: a file, and a pixel. Of the rows down to a window's last, the codes beside it are read too.
_PILLOWS_START, _PILLOWS_DECODING = 40e3, 10
_OUR_START, _OUR_DECODING, _PASSING = 60e3, 6, 2

_EXIF, _FRAMES, _SCAN = 0xE1, (0xC0, 0xC1), 0xDA
# Tables, the restart interval and comments. The probe has checked all that Pillow checks of them.
_WITHOUT_METADATA = (*_FRAMES, _SCAN, 0xC4, 0xDB, 0xDD, 0xFE)
# The commonest metadata, by marker. Pillow accepts these whatever follows their fixed fields.
_HARMLESS, _FIXED_BYTES = {0xE0: b"JFIF", 0xE2: b"ICC_PROFILE\0"}, 14
# EXIF's orientation tag in both byte orders: its number, and the whole entry for an upright image.
_ORIENTATIONS = ((b"\x01\x12", b"\x01\x12\0\x03\0\0\0\x01\0\x01"), (b"\x12\x01", b"\x12\x01\x03\0\x01\0\0\0\x01\0"))


def has_window_decoder() -> bool:
    return _jpeg is not None


def sample_jpeg() -> bytes:
    """A small file on which to compare another library's decoder with ours."""
    file = io.BytesIO()
    Image.frombytes("RGB", (24, 24), bytes(n * n % 251 for n in range(24 * 24 * 3))).save(file, "JPEG")
    return file.getvalue()


def decodes_as_pillow(decode: Callable[[bytes], Any]) -> bool:
    """`decode` gives an array of height x width x RGB."""
    return decode(data := sample_jpeg()).tobytes() == jpeg_factory(io.BytesIO(data)).tobytes()


def _segments(data: bytes | bytearray) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each one up to the scan's own, as far as these bytes go."""
    at, marker = 2, 0
    while marker != _SCAN and at + 4 <= len(data) and data[at] == 0xFF:
        marker, start, at = data[at + 1], at + 4, at + 2 + (data[at + 2] << 8 | data[at + 3])
        yield marker, start, at


def scan_start(data: bytes | bytearray) -> int:
    """Where the header ends, with any thumbnail in it, or 0 if that lies beyond these first bytes of the file."""
    return next((end for marker, _, end in _segments(data) if marker == _SCAN), 0)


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
        self.decoding, self.held = decoding, len(data)
        self._decodes = 0
        self._known: KnownWindow | None = None
        ledger.save(_PILLOWS_START - _OUR_START + height * width * _PILLOWS_DECODING)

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
        ledger.spend(_PILLOWS_START + self.height * self.width * _PILLOWS_DECODING)
        return image

    def decode(self, window: Window, out: np.ndarray, *, blue_first: bool = False) -> bool:
        """Into three channels. False if the file is damaged within its scan."""
        started = time.perf_counter()
        self.decoding.reads_again |= self._decodes > 0
        self._decodes += 1
        ledger.spend(window.height * window.width * _OUR_DECODING + window.bottom * self.width * _PASSING)
        if is_whole := _jpeg.decode(self.data, window.top, window.left, out, blue_first):
            self.decoding.stats.add_decoding("libjpeg-turbo", started, is_window=window != self.whole)
        return is_whole

    def as_array(self, *, blue_first: bool = False) -> np.ndarray | None:
        """All of it in three channels, or None if the file is damaged."""
        array = np.empty((self.height, self.width, 3), np.uint8)
        return array if self.decode(self.whole, array, blue_first=blue_first) else None

    def _fill(self, window: Window, out: np.ndarray) -> None:
        if not self.decode(window, out):  # What damage looks like is Pillow's to say.
            out[:] = unhooked(from_pil, self._by_pillow(), window)

    def _decoded(self, window: Window) -> np.ndarray:
        out = np.empty((window.height, window.width, 3), np.uint8)
        self._fill(window, out)
        return out if self.channels == 3 else out[..., :1].copy()

    def expect(self, window: Window) -> None:
        if self._known is None or not self._known.has(window):
            window = self.whole if self._decodes else window  # So there is never a third time.
            self._know(KnownWindow(self.height, self.width, window, self._decoded(window)))

    def _know(self, known: KnownWindow | None) -> None:
        self.held += (known.held if known else 0) - (self._known.held if self._known else 0)
        self._known = known

    def forget(self) -> None:
        super().forget()
        if self._decodes < 2:  # Or else it has readers that nobody knows of.
            self._know(None)

    def read(self, window: Window) -> np.ndarray:
        """Until the batch is packed, more may follow. Once a dataset has shown that, its files are decoded whole."""
        if self._known is None and not self.decoding.is_reading:
            return self._decoded(window)
        self.expect(self.whole if self._known is None and self.decoding.reads_again else window)
        assert self._known is not None
        return self._known.read(window)

    def place(self, window: Window, payload: Payload) -> Placed:
        if self.channels == 1 or self._known is not None:
            return super().place(window, payload)
        offset, memory = payload.allocate(window.height * window.width * 3)
        self._fill(window, memory.reshape(window.height, window.width, 3))
        return interleaved(PACKED, offset, window, 3)

    def open(self, window: Window) -> Image.Image:
        """By Pillow, since the checks on first use compare with this."""
        return self._by_pillow()

    def info_reader(self) -> Callable[[], dict[Any, Any]]:
        return functools.partial(_info, self.data[: scan_start(self.data)])


def _info(header: bytes) -> dict[Any, Any]:
    return jpeg_factory(io.BytesIO(header)).info
