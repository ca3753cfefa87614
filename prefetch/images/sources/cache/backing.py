"""What a cache's table and pixels are kept in: the contract, and the backing in memory. disk.py has the other."""

from __future__ import annotations

import os
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...._shared_file import SharedFile, largest_file
from .ranks import JobFile

# A sample may open several files, and a stream has no length. Bytes that are never written cost nothing.
_TABLE_BYTES_A_BUCKET, _SPARE_TABLE_BYTES = 512, 256 << 20
_LEAST_BUCKETS = 1 << 18
SEAL_BYTES = 8  # As in csrc/seal.h.


class Entry(NamedTuple):
    at: int  # The record's place in the table.
    low: int  # The two halves of its key.
    high: int
    ready: int
    offset: int  # Of its pixels.
    height: int
    width: int
    channels: int
    orientation: int
    notes: int  # How many bytes of them follow the record.

    @property
    def size(self) -> int:
        return self.height * self.width * self.channels


class Backing(Protocol):
    """Reading never raises, but may give too little or anything at all. Writing may raise OSError."""

    table: SharedFile  # Which is also the lock.
    buckets: int
    table_bytes: int  # The most that the table may take.
    spare_bytes: int  # That each row of pixels takes besides.

    def read(self, at: int, size: int) -> Any: ...

    def write(self, at: int, data: bytes) -> None: ...

    def clear(self, size: int) -> None:
        """Leaves no pixels, and a table that starts with this many zeros."""

    def expect(self, entry: Entry) -> None:
        """Its pixels will soon be read."""

    def rows(self, entry: Entry, top: int, bottom: int) -> np.ndarray | None:
        """As height x width x channels, or None if they are damaged."""

    def put(self, entry: Entry, pixels: np.ndarray) -> None: ...

    def close(self) -> None: ...


class Memory:
    """The table and then the pixels, in one anonymous file that each process maps."""

    spare_bytes = 0

    def __init__(self, samples: int, most_bytes: int, shared_as: str = "") -> None:
        """The ranks of a job that give the same `shared_as` get the same memory."""
        room = largest_file() // 8  # Under `ulimit -f`, the table leaves most of the file to the pixels.
        self.buckets = min(max(_LEAST_BUCKETS, 2 * min(samples, 1 << 24)), room // 64 + 1)
        least = min(_TABLE_BYTES_A_BUCKET * self.buckets + _SPARE_TABLE_BYTES, room)
        size = min(least + most_bytes + most_bytes // 4, largest_file())
        self._job = JobFile(f"{shared_as} {self.buckets} {least}", size) if shared_as else None
        self.table = self._job.file if self._job else SharedFile.create("prefetch-cache", size)
        self._size = os.fstat(self.table.fd).st_size  # Another rank may have chosen it.
        self.table_bytes = least + (self._size - least) // 5  # Files' headers are in the table.
        self.pixel_bytes = self._size - self.table_bytes
        self._mapped_in = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapped_in": 0, "_bytes": None, "_job": None}

    def _memory(self) -> memoryview:
        if self._mapped_in != os.getpid():
            self._bytes, self._mapped_in = self.table.map(0, self._size).data, os.getpid()
        return self._bytes

    def read(self, at: int, size: int) -> memoryview:
        return self._memory()[at : at + size]

    def write(self, at: int, data: bytes) -> None:
        self._memory()[at : at + len(data)] = data

    def clear(self, size: int) -> None:
        """Only a new table is ever found wanting here, and it is clear already."""

    def expect(self, entry: Entry) -> None:
        pass

    def rows(self, entry: Entry, top: int, bottom: int) -> np.ndarray:
        start = self.table_bytes + entry.offset + top * entry.width * entry.channels
        return np.ndarray((bottom - top, entry.width, entry.channels), np.uint8, self._memory(), start)

    def put(self, entry: Entry, pixels: np.ndarray) -> None:
        self.rows(entry, 0, entry.height)[:] = pixels

    def close(self) -> None:
        self._bytes, self._mapped_in = memoryview(b""), os.getpid()
        (self._job or self.table).close()
