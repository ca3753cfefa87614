"""Encoded images, and how the cache recognises them."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..opened import local_file

# A file that is written again within one tick of its file system's clock keeps its timestamps. Until it is
# older than that, only its bytes can tell. FAT ticks every two seconds, and the kernel a hundred times a second.
_FINE_TICK_NS, _COARSE_TICK_NS = 30_000_000, 3_000_000_000
UNSETTLED = 0


class Encoded(NamedTuple):
    read: Callable[[], bytes]
    path: str | bytes | None = None
    signature: int = UNSETTLED


def key_of(recipe: bytes, data: bytes) -> bytes:
    """`recipe` tells apart the ways in which the same bytes are decoded, and a file's name from its contents."""
    digest = hashlib.sha256(recipe + b"\0")
    digest.update(data)
    return digest.digest()


def signature_of(status: os.stat_result) -> int:
    changed = status.st_ctime_ns
    if time.time_ns() - changed < (_FINE_TICK_NS if changed % 1_000_000 else _COARSE_TICK_NS):
        return UNSETTLED
    return hash((status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed)) | 1


def at_path(path: str | bytes, status: os.stat_result) -> Encoded:
    def read() -> bytes:
        with open(path, "rb", buffering=0) as file:
            return file.readall()

    return Encoded(read, path, signature_of(status))


def in_file(file: Any, read: Callable[[], bytes]) -> Encoded:
    raw = local_file(file)
    if raw is not None and isinstance(raw.name, (str, bytes, os.PathLike)):
        status = os.fstat(raw.fileno())
        if stat.S_ISREG(status.st_mode):
            return Encoded(read, os.fspath(raw.name), signature_of(status))
    return Encoded(read)


def read_again(encoded: Encoded) -> bytes:
    """The bytes of a file that was recognised by its status alone, and may be closed by now."""
    assert encoded.path is not None
    with open(encoded.path, "rb", buffering=0) as file:
        if signature_of(os.fstat(file.fileno())) != encoded.signature:
            raise OSError(
                f"{os.fsdecode(encoded.path)} changed after it was opened, and its earlier pixels are on the GPU or in "
                'a cache that was closed. Use cache="host", and close it only when its images are no longer needed.'
            )
        return file.readall()
