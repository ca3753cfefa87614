"""Which decoded images a cache holds, and where. All processes share it.

An entry is reserved once, under a lock that the kernel frees if its holder dies, and marked ready
after its pixels are written. Two workers that fill one entry write the same bytes.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._shared_file import SharedFile

READY, OFFSET, HEIGHT, WIDTH, CHANNELS, ORIENTATION, TAG, COLUMNS = range(8)
_USED, _RESERVED = range(2)  # In the row after the last entry.
_PAGE = 1 << 16


class CacheIndex:
    def __init__(self, keys: int, limit: int, *, on_host: bool) -> None:
        self.limit = limit
        self.on_host = on_host
        self._keys = keys
        self._table_bytes = -(-(keys + 1) * COLUMNS * 8 // _PAGE) * _PAGE
        self._file = SharedFile.create("prefetch-cache", self._table_bytes + limit * on_host)
        self._mapped_in = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapped_in": 0, "_entries": None, "_pixels": None}

    @property
    def entries(self) -> np.ndarray:
        if self._mapped_in != os.getpid():
            memory = self._file.map(0, self._table_bytes + self.limit * self.on_host)
            self._entries = memory[: (self._keys + 1) * COLUMNS * 8].view(np.int64).reshape(-1, COLUMNS)
            self._pixels = memory[self._table_bytes :]
            self._mapped_in = os.getpid()
        return self._entries

    def pixels(self, entry: Sequence[int]) -> np.ndarray:
        return np.ndarray((entry[HEIGHT], entry[WIDTH], entry[CHANNELS]), np.uint8, self._pixels, entry[OFFSET])

    @property
    def used(self) -> int:
        return int(self.entries[-1, _USED])

    @property
    def count(self) -> int:
        return int(self.entries[-1, _RESERVED])

    def expected_bytes(self) -> int:
        return self.used * self._keys // max(self.count, 1)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[np.ndarray]:
        entries = self.entries
        fcntl.lockf(self._file.fd, fcntl.LOCK_EX)
        try:
            yield entries
        finally:
            fcntl.lockf(self._file.fd, fcntl.LOCK_UN)

    def reserve(self, key: int, shape: Sequence[int], orientation: int, tag: int) -> list[int] | None:
        """The key's entry, or None if there is no room or it was reserved for another image."""
        described = [*shape, orientation, tag]
        with self._locked() as entries:
            if entries[key, HEIGHT] == 0:
                offset, size = self.used, shape[0] * shape[1] * shape[2]
                if offset + size > self.limit:
                    return None
                entries[-1, :2] += (size, 1)
                entries[key, OFFSET:] = [offset, *described]
            entry = entries[key].tolist()
        return entry if entry[HEIGHT:] == described else None

    def mark_ready(self, keys: Sequence[int]) -> None:
        with self._locked() as entries:
            entries[keys, READY] = 1

    def close(self) -> None:
        self._entries = self._pixels = None  # type: ignore[assignment]
        self._file.close()
