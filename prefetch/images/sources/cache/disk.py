"""The backing on disk, which outlasts the run. docs/architecture.md has its format.

Anyone may cut, change or delete these files at any time. So they are read and written by system calls, where a mapping
would end in a bus error, and each row is checked after it has been copied out. That also spares every worker the page
tables of a terabyte's mapping.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from pathlib import Path

import numpy as np

from ...._native import core
from ...._shared_file import SharedFile
from .backing import SEAL_BYTES, Entry

FORMAT = 1


def default_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cuda-prefetch")


class Disk:
    buckets = 1 << 23
    table_bytes = 1 << 62
    spare_bytes = SEAL_BYTES

    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        """A cache that cannot be written to is only read, and one that cannot be opened is empty."""
        parent = Path(os.path.abspath(os.path.expanduser(default_directory() if directory is None else directory)))
        self.folder = parent / f"images-v{FORMAT}-user{os.geteuid()}"
        self.refusal: OSError | None = None
        self.free_bytes = 0
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self.free_bytes = shutil.disk_usage(self.folder).free
            self.table, self._pixels = self._open(os.O_RDWR | os.O_CREAT)
        except OSError as error:
            self.refusal = error
            try:
                self.table, self._pixels = self._open(os.O_RDONLY)
            except OSError:
                self.table, self._pixels = (SharedFile(os.open(os.devnull, os.O_RDONLY)) for _ in range(2))

    def _open(self, flags: int) -> list[SharedFile]:
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, folder := os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY))
            if os.fstat(folder).st_uid != os.geteuid():  # Its owner could make us see any pixels.
                raise PermissionError(errno.EPERM, "It belongs to another user")
            files = []
            for name in ("table", "pixels"):
                stack.callback(os.close, fd := os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=folder))
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
                files.append(fd)
            return [SharedFile(os.dup(fd)) for fd in files]

    def read(self, at: int, size: int) -> bytes:
        return _read(self.table, at, size)

    def write(self, at: int, data: bytes) -> None:
        _write(self.table, at, data)

    def clear(self, size: int) -> None:
        for file, length in ((self.table, 0), (self._pixels, 0), (self.table, size)):
            os.ftruncate(file.fd, length)

    def expect(self, entry: Entry) -> None:
        """If they are not in the page cache, the disk fetches a batch's images side by side."""
        with contextlib.suppress(OSError):
            os.posix_fadvise(self._pixels.fd, entry.offset, entry.height * _stride(entry), os.POSIX_FADV_WILLNEED)

    def rows(self, entry: Entry, top: int, bottom: int) -> np.ndarray | None:
        count, stride = bottom - top, _stride(entry)
        data = _read(self._pixels, entry.offset + top * stride, count * stride)
        if len(data) != count * stride or not core().is_sealed(data, count, _seed(entry) + top):
            return None
        return np.ndarray((count, entry.width, entry.channels), np.uint8, data, 0, (stride, entry.channels, 1))

    def put(self, entry: Entry, pixels: np.ndarray) -> None:
        _write(self._pixels, entry.offset, core().sealed(np.ascontiguousarray(pixels), entry.height, _seed(entry)))

    def close(self) -> None:
        self.table.close(empties=False)
        self._pixels.close(empties=False)


def _stride(entry: Entry) -> int:
    return entry.width * entry.channels + SEAL_BYTES


def _seed(entry: Entry) -> int:
    """So a row passes only as that row of the image with this key."""
    return entry.high >> 1


def _read(file: SharedFile, at: int, size: int) -> bytes:
    try:
        return os.pread(file.fd, size, at)
    except OSError:
        return b""


def _write(file: SharedFile, at: int, data: bytes) -> None:
    done = 0
    while done < len(data):  # After a short write, the next one raises with the reason.
        done += os.pwrite(file.fd, memoryview(data)[done:], at + done)
