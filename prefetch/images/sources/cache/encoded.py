"""Encoded images, and how the cache recognises them."""

from __future__ import annotations

import functools
import hashlib
import io
import os
import stat
import struct
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import PIL
from PIL import Image, ImageFile, features

from ...._opens import absolute
from ..opened import local_file

# A file that is written again within one tick of its file system's clock keeps its timestamps. Until it is
# older than that, only its bytes can tell. FAT ticks every two seconds, and the kernel a hundred times a second.
_FINE_TICK_NS, _COARSE_TICK_NS = 30_000_000, 3_000_000_000
_MADE_UP_NS = 10**17  # Before 1973. Images of file systems are often built with a time of 0 on every file.
UNSETTLED = 0

_CODECS = ("jpg", "libjpeg_turbo", "jpg_2000", "libtiff", "webp", "avif")


class Encoded(NamedTuple):
    read: Callable[[], bytes]
    path: bytes | None = None  # It is absolute.
    signature: int = UNSETTLED


def key_of(recipe: bytes, data: bytes) -> bytes:
    """`recipe` tells apart the ways in which the same bytes are decoded, and a file's name from its contents."""
    digest = hashlib.sha256(recipe + b"\0")
    digest.update(data)
    return digest.digest()


@functools.cache
def _pillows_version() -> bytes:
    known = {*features.codecs, *features.modules, *features.features}
    return key_of(b"", repr([PIL.__version__, *(features.version(name) for name in _CODECS if name in known)]).encode())


def pillow() -> bytes:
    """What decides the pixels of a file, or whether it can be decoded at all. A script may change some of it."""
    return b"%b %r %r" % (_pillows_version(), ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS)


@functools.cache
def opencv() -> str:
    """Builds of one version differ in their codecs."""
    return key_of(b"", sys.modules["cv2"].getBuildInformation().encode()).hex()


def signature_of(status: os.stat_result) -> int:
    """Network storage gets another device number at each mount. That is needed only where the times say little."""
    changed = status.st_ctime_ns
    is_fine = changed % 1_000_000
    if changed < _MADE_UP_NS or time.time_ns() - changed < (_FINE_TICK_NS if is_fine else _COARSE_TICK_NS):
        return UNSETTLED
    fields = 0 if is_fine else status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed
    return struct.unpack_from("<q", hashlib.sha256(b"%d %d %d %d %d" % fields).digest())[0] | 1


def at_path(path: bytes, status: os.stat_result) -> Encoded:
    def read() -> bytes:
        with open(path, "rb", buffering=0) as file:
            return file.readall()

    return Encoded(read, path, signature_of(status))


def in_file(file: Any, read: Callable[[], bytes]) -> Encoded:
    raw = local_file(file)
    if raw is not None and isinstance(raw.name, (str, bytes, os.PathLike)):
        status = os.fstat(raw.fileno())
        if stat.S_ISREG(status.st_mode):
            return Encoded(read, absolute(raw.name), signature_of(status))
    return Encoded(read)


def open_again(encoded: Encoded) -> io.FileIO:
    """A file that was recognised by its status alone, and may be closed by now."""
    assert encoded.path is not None
    file = io.FileIO(encoded.path)
    if signature_of(os.fstat(file.fileno())) != encoded.signature:
        file.close()
        raise OSError(
            f"{os.fsdecode(encoded.path)} changed after it was opened, and the cache cannot give what it held before. "
            'Use cache="host" and close it only when its images are no longer needed, or leave cache= out.'
        )
    return file


def read_again(encoded: Encoded) -> bytes:
    with open_again(encoded) as file:
        return file.readall()
