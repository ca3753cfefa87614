"""Lets Image.open read a cached file's header from the cache, so that slow storage is asked only for its status.

The header is whatever Pillow read while it opened the file. Pillow parses it as ever, so the metadata is its own.
"""

from __future__ import annotations

import io
import os
from typing import Any

from .encoded import Encoded, open_again

Spans = list[tuple[int, bytes]]  # Parts of a file, by where they start.


class Noting(io.BytesIO):
    """A file that knows which of its bytes were read."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._data = data
        self._reads: list[tuple[int, int]] = []

    def read(self, size: int | None = -1) -> bytes:
        return self._noted(super().read(size))

    def readline(self, size: int | None = -1) -> bytes:
        return self._noted(super().readline(size))

    def _noted(self, data: bytes) -> bytes:
        self._reads.append((self.tell() - len(data), self.tell()))
        return data

    def spans(self) -> Spans:
        joined: list[list[int]] = []
        for start, end in sorted(self._reads):
            if joined and start <= joined[-1][1]:
                joined[-1][1] = max(joined[-1][1], end)
            else:
                joined.append([start, end])
        return [(start, self._data[start:end]) for start, end in joined if start < end]


class Remembered(io.RawIOBase):
    """The file itself is opened only if more than these spans is asked for."""

    mode = "rb"

    def __init__(self, name: str | bytes, file: Encoded, size: int, spans: Spans) -> None:
        self.name, self.encoded = name, file
        self._size, self._spans, self._at = size, spans, 0
        self._real: io.FileIO | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self._size)[whence]
        self._at = at if at >= 0 else os.lseek(self.fileno(), at, io.SEEK_SET)  # Which raises as a file's does.
        return self._at

    def fileno(self) -> int:
        self._real = self._real or open_again(self.encoded)
        return self._real.fileno()

    def readinto(self, buffer: Any) -> int:
        at = self._at
        for start, known in self._spans:
            if start <= at < start + len(known):
                data = known[at - start : at - start + len(buffer)]
                break
        else:
            data = os.pread(self.fileno(), len(buffer), at) if at < self._size else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def close(self) -> None:
        if self._real is not None:
            self._real.close()
        super().close()


def remembered(file: Any) -> Remembered | None:
    return file.raw if type(file) is io.BufferedReader and type(file.raw) is Remembered else None
