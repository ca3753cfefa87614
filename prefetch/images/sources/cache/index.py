"""Which decoded images a cache holds, and where. All processes share it.

It is a hash table of two kinds of record. An entry describes the pixels that some encoded bytes
decode to, and is found by a digest of those bytes, so it can never be out of date. A name says which
entry a file held when it had a certain status, which saves reading the file again.

Records are only ever added, under a lock that the kernel frees if its holder dies, and a record is
linked in after it is written, so looking one up takes no lock. An entry is marked ready after its
pixels are written. Two workers that fill one entry write the same bytes.
"""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...._shared_file import SharedFile, largest_file


class Entry(NamedTuple):
    at: int  # The record's place in the table, in words.
    ready: int
    offset: int
    height: int
    width: int
    channels: int
    orientation: int

    @property
    def size(self) -> int:
        return self.height * self.width * self.channels


class Name(NamedTuple):
    signature: int
    entry: Entry


# The table is int64 words: these counters, the buckets, and then the records.
_LIMIT, _USED, _IMAGES, _END, _BUCKETS = range(5)
_KEY = struct.Struct("qq")
_HEAD = 3  # A record starts with the next record of its bucket and its key.
_ENTRY_WORDS = len(Entry._fields)
# A sample may open several files, and a stream has no length. Words that are never written cost nothing.
_WORDS_A_SAMPLE, _SPARE_WORDS = 128, 1 << 25
_LEAST_BUCKETS = 1 << 18


class CacheIndex:
    def __init__(self, samples: int, limit: int, *, on_host: bool) -> None:
        self.on_host = on_host
        self.is_open = True
        table_words = largest_file() // 8 // 8  # Under `ulimit -f`, the table leaves most of the file to the pixels.
        self._buckets = min(max(_LEAST_BUCKETS, 2 * min(samples, 1 << 24)), table_words // 8 + 1)
        self._table_bytes = 8 * min(_WORDS_A_SAMPLE * self._buckets // 2 + _SPARE_WORDS, table_words)
        if on_host:
            limit = min(limit, largest_file() - self._table_bytes)
        self._file_bytes = self._table_bytes + limit * on_host
        self._file = SharedFile.create("prefetch-cache", self._file_bytes)
        self._mapped_in = 0
        self._words[_LIMIT], self._words[_END] = limit, _BUCKETS + self._buckets

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapped_in": 0, "_table": None, "_pixels": None}

    @property
    def _words(self) -> memoryview:
        if self._mapped_in != os.getpid():
            memory = self._file.map(0, self._file_bytes)
            self._table = memory[: self._table_bytes].data.cast("q")
            self._pixels = memory[self._table_bytes :]
            self._mapped_in = os.getpid()
        return self._table

    @property
    def limit(self) -> int:
        return self._words[_LIMIT]

    @limit.setter
    def limit(self, size: int) -> None:
        self._words[_LIMIT] = size

    @property
    def used(self) -> int:
        return self._words[_USED]

    @property
    def images(self) -> int:
        return self._words[_IMAGES]

    def has_room(self, size: int) -> bool:
        words = self._words
        return words[_USED] + size <= words[_LIMIT]

    def pixels(self, entry: Entry) -> np.ndarray:
        """Only for a cache on the host."""
        return np.ndarray((entry.height, entry.width, entry.channels), np.uint8, self._pixels, entry.offset)

    def entry(self, key: bytes) -> Entry | None:
        at = self._find(key, self._words)
        return self.entry_at(at) if at else None

    def entry_at(self, at: int) -> Entry:
        return Entry(at, *self._words[at : at + _ENTRY_WORDS - 1])

    def name(self, key: bytes) -> Name | None:
        return next(self.names([key]))

    def names(self, keys: Iterable[bytes]) -> Iterator[Name | None]:
        words = self._words
        for key in keys:
            if at := self._find(key, words):
                entry = words[at + 1]
                yield Name(words[at], Entry(entry, *words[entry : entry + _ENTRY_WORDS - 1]))
            else:
                yield None

    def add_entry(self, key: bytes, shape: Sequence[int], orientation: int) -> Entry | None:
        """None if there is no room. On the host this reserves the bytes; on the device, storing them does."""
        size = shape[0] * shape[1] * shape[2]
        with self._locked() as words:
            at = self._find(key, words)
            if not at and self.has_room(size):
                at = self._add(key, (0, words[_USED], *shape, orientation))
                words[_USED] += size * (self.on_host and at > 0)
        return self.entry_at(at) if at else None

    def add_name(self, key: bytes, signature: int, entry: Entry) -> None:
        """It hides any earlier name with this key."""
        with self._locked():
            self._add(key, (signature, entry.at))

    def mark_ready(self, places: Sequence[tuple[int, int]], used: int = 0) -> None:
        """Each place is an entry and the offset of its pixels."""
        with self._locked() as words:
            for at, offset in places:
                words[_IMAGES] += 1 - words[at]
                words[at + 1] = offset
                words[at] = 1
            words[_USED] = max(words[_USED], used)

    def close(self) -> None:
        self.is_open = False
        self._table = self._pixels = None  # type: ignore[assignment]
        self._file.close()

    def _find(self, key: bytes, words: memoryview) -> int:
        low, high = _KEY.unpack_from(key)
        record = words[_BUCKETS + low % self._buckets]
        while record and (words[record + 1] != low or words[record + 2] != high):
            record = words[record]
        return record and record + _HEAD

    def _add(self, key: bytes, values: Sequence[int]) -> int:
        words, (low, high) = self._words, _KEY.unpack_from(key)
        record, bucket = words[_END], _BUCKETS + low % self._buckets
        if record + _HEAD + len(values) > len(words):
            return 0
        words[_END] = record + _HEAD + len(values)
        for at, value in enumerate((words[bucket], low, high, *values), record):
            words[at] = value
        words[bucket] = record
        return record + _HEAD

    @contextlib.contextmanager
    def _locked(self) -> Iterator[memoryview]:
        words = self._words
        os.lockf(self._file.fd, os.F_LOCK, 0)
        try:
            yield words
        finally:
            os.lockf(self._file.fd, os.F_ULOCK, 0)
