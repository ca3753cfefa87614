"""Files that Pillow opens: whether it would do so in its usual way, and reading no more of them than it would."""

from __future__ import annotations

import functools
import io
import sys
from typing import Any

from PIL import Image, ImageFile, JpegImagePlugin

from ..._stock_code import StockCode, is_foreign
from .._private import PILLOW_DECODING
from .jpeg import scan_start

# A larger file is left to Pillow, which can refuse it by its header without reading it all.
READ_AT_ONCE = 64 << 20

# How files start in the formats that Pillow has openers of its own for.
_USUAL_STARTS = [
    start.ljust(16, b"\0")
    for start in (
        *(b"\xff\xd8\xff\xe0\0\x10JFIF", b"\xff\xd8\xff\xe1\0\x10Exif", b"\x89PNG\r\n\x1a\n", b"BM", b"GIF89a"),
        *(b"RIFF\0\0\0\0WEBPVP8 ", b"II*\0", b"MM\0*", b"P6\n"),
    )
]
_LOADING = ("load_prepare", "load_read", "load_seek", "load_end")
_OPENING = ("__init__", "_open", "load", "convert", *_LOADING)
_END_OF_JPEG = b"\xff\xd9"

_checked_openers: list[Any] = [None, False]


@functools.cache
def _opening(loader: Any) -> StockCode:
    jpeg = JpegImagePlugin.JpegImageFile, *_OPENING
    return StockCode(loader, (Image, "open"), (JpegImagePlugin, "jpeg_factory"), jpeg, *PILLOW_DECODING)


def opens_as_usual(loader: Any) -> bool:
    """Whether torchvision's loader, Image.open and decoding are stock. A plugin for another format does not count."""
    if _checked_openers[0] != Image.OPEN:
        accepts = [accept for factory, accept in Image.OPEN.values() if is_foreign(factory)]
        is_usual = all(accept is not None and not any(map(accept, _USUAL_STARTS)) for accept in accepts)
        _checked_openers[:] = dict(Image.OPEN), is_usual
    return _checked_openers[1] and not _opening(loader).replaced()


@functools.cache
def _loading(kind: type, decoder: str) -> StockCode:
    """Where a format has a load() of its own, that is skipped too."""
    own = ("load",) if "load" in vars(kind) else ()
    return StockCode((kind, *_LOADING, *own), *PILLOW_DECODING, (Image.DECODERS, decoder))


def loads_as_usual(image: ImageFile.ImageFile) -> bool:
    """Whether load() would do nothing but decode, at full scale, which after draft() it would not."""
    code = _loading(type(image), image.tile[0][0] if image.tile else "raw")
    return image.fp is not None and not (image.decoderconfig or code.replaced() or code.is_changed_on(image))


@functools.cache
def _opening_and_loading(kind: type) -> StockCode:
    return StockCode((kind, *_OPENING), (Image.DECODERS, *Image.DECODERS))


def opener_of(name: str) -> str:
    """Whose code would open a file of this format now: "PIL", a plugin's package with its version, or "patched"."""
    factory = Image.OPEN.get(name, (None,))[0]
    if factory is not None and is_foreign(factory):
        package = str(getattr(factory, "__module__", "")).partition(".")[0]
        version = getattr(sys.modules.get(package), "__version__", None)
        return f"{package}-{version}" if version else "patched"
    return "patched" if isinstance(factory, type) and _opening_and_loading(factory).replaced() else "PIL"


def is_jpeg(image: Image.Image) -> bool:
    return image.format == "JPEG" or (image.format == "MPO" and image.tell() == 0)


def local_file(file: Any) -> io.FileIO | None:
    """Other files, such as a member of an archive, may show the descriptor of what holds them."""
    raw = file.raw if type(file) is io.BufferedReader else file
    return raw if type(raw) is io.FileIO else None


class TooLarge(OSError):
    """The file is left to Pillow."""


class Contents:
    """An opened image's bytes, which are read when they are first wanted, and only once."""

    def __init__(self, image: ImageFile.ImageFile) -> None:
        self._image = image
        self._data: bytes | None = None

    def __call__(self) -> bytes:
        file: Any = self._image.fp
        if self._data is None:
            at = file.tell()  # Some formats go on from there, should Pillow load it after all.
            try:
                if is_jpeg(self._image) or not _is_large_and_local(file):
                    self._data = _read(file, to_the_picture=is_jpeg(self._image))
            finally:
                file.seek(at)
        if self._data is None or len(self._data) > READ_AT_ONCE:
            raise TooLarge
        return self._data

    def give_back(self) -> None:
        """Pillow is to load a JPEG after all, and should not fetch the same bytes again."""
        image: Any = self._image
        if self._data is not None and is_jpeg(image) and not local_file(image.fp):
            image.fp = _Again(self._data, image.fp)


def _is_large_and_local(file: Any) -> bool:
    return local_file(file) is not None and file.seek(0, io.SEEK_END) > READ_AT_ONCE


def _read(file: Any, *, to_the_picture: bool) -> bytes:
    if type(file) is io.BytesIO:
        return file.getvalue()
    if local_file(file) and not _is_large_and_local(file):
        file.seek(0)
        return file.read()
    # Each byte may come over a network, and a motion photo has a clip after its picture.
    file.seek(0)
    data, searched = bytearray(), 0
    while len(data) <= READ_AT_ONCE and (block := file.read(ImageFile.MAXBLOCK)):
        data += block
        if to_the_picture and (searched := searched or scan_start(data)):
            if data.find(_END_OF_JPEG, searched) >= 0:
                break
            searched = max(searched, len(data) - 1)
    return bytes(data)


class _Again:
    """A file whose first bytes have been read already."""

    def __init__(self, data: bytes, file: Any) -> None:
        self._start, self._file = io.BytesIO(data), file
        self.seek, self.tell = self._start.seek, self._start.tell

    def read(self, size: int) -> bytes:
        if part := self._start.read(size):
            return part
        self._file.seek(self.tell())
        part = self._file.read(size)
        self.seek(len(part), io.SEEK_CUR)
        return part

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
