"""Which decoded images a cache holds, and where. All processes share it.

It is a hash table of two kinds of record. An entry describes the pixels that some encoded bytes
decode to, and is found by a digest of those bytes, so it can never be out of date. A name says which
entry a file held when it had a certain status, which saves reading the file again. An entry of no
size says that those bytes are not to be kept.

Records are written under a lock that the kernel frees if its holder dies, and are never moved. Each
is sealed with a checksum, and one that fails it is taken to be absent, so looking one up takes no
lock and trusts nothing. An entry is marked ready after its pixels are written. Two workers that fill
one entry write the same bytes. Whatever goes wrong, the image is only decoded again.
"""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...._file_lock import FileLock, close_soon
from ...._native import core
from ....monitor.stats import BatchStats
from .backing import SEAL_BYTES, Backing, Entry


class Name(NamedTuple):
    signature: int
    entry: Entry


class _Counts(NamedTuple):
    limit: int
    used: int  # By pixels.
    images: int
    end: int  # Of the records.


# The table is the counts, the buckets, and then the records. A record is the place of the next in its bucket, its
# key, and seven values. Those of a name are the signature, and its entry's place and key.
_COUNTS, _BUCKET, _KEY, _RECORD = map(struct.Struct, ("<4q", "<Q", "<2q", "<10q"))
_COUNTS_BYTES, _RECORD_BYTES = _COUNTS.size + SEAL_BYTES, _RECORD.size + SEAL_BYTES

_DAMAGED = "was damaged, so some images are decoded again. It mends itself"
_WAY_OUT = 'Mend that, or choose another folder with Cache("disk", directory=...)'

_core = core()


class CacheIndex:
    def __init__(self, backing: Backing, *, on_host: bool, folder: str = "") -> None:
        self.on_host = on_host  # Whether the backing has the pixels too.
        self.folder = folder  # If it is on disk.
        self.is_open = True
        self._own_limit, self._warns_if_full = 0, False
        self._warning = ""  # About the first thing that went wrong in this process.
        self._backing = backing
        self._start = _COUNTS_BYTES + _BUCKET.size * backing.buckets
        self._refusal: OSError | None = None
        self._lock = FileLock()

    def _counts(self) -> _Counts:
        """Without the lock, they may be in the middle of a change."""
        data = self._backing.read(0, _COUNTS_BYTES)
        return _Counts(*_COUNTS.unpack_from(data)) if len(data) == _COUNTS_BYTES else _Counts(0, 0, 0, self._start)

    @property
    def limit(self) -> int:
        return self._own_limit + self._counts().limit

    @limit.setter
    def limit(self, size: int) -> None:
        self.raise_limit(size, size)

    def limit_this_run(self, size: int, *, warns_if_full: bool) -> None:
        """Runs that share a cache on disk have a limit each, and the one in the table stays 0."""
        self._own_limit, self._warns_if_full = size, warns_if_full

    def raise_limit(self, by: int, most: int) -> None:
        with self._locked() as counts:
            if counts:
                self._write_counts(counts._replace(limit=min(counts.limit + by, most)))

    @property
    def used(self) -> int:
        """The bytes that count towards the limit."""
        return self._used(self._counts())

    def _used(self, counts: _Counts) -> int:
        return counts.used + self.on_host * max(counts.end - self._start, 0)

    @property
    def images(self) -> int:
        return self._counts().images

    def fits(self, size: int | None) -> bool:
        """Within the limit. None is the size of an image like those that it has."""
        counts = self._counts()
        size = counts.used // max(counts.images, 1) if size is None else size
        return self._used(counts) + size <= self._own_limit + counts.limit

    def has_room(self, size: int | None) -> bool:
        """Whether it fits and may be written. If not, the user may get a warning."""
        if self._refusal is not None:
            self._warn(f"cannot be written to ({self._refusal.strerror}), so it gains no images. {_WAY_OUT}")
            return False
        fits = self.fits(size)
        if not fits and self._warns_if_full:
            self._warn("has taken its half of the free disk, and gains no images. Clear it, or give it a max_bytes")
        return fits

    def refuse_writes(self, error: OSError) -> None:
        self._refusal = error

    def _warn(self, what: str) -> None:
        self._warning = self._warning or f"the cache in {self.folder or 'memory'} {what}."

    def pass_on_warning(self, stats: BatchStats) -> None:
        """The main process gives each message once, whichever workers send it."""
        if self._warning and self._warning not in stats.warnings:
            stats.warnings.append(self._warning)

    def check(self) -> None:
        """Starts a table that is new, or that has lost its counts or all of its records."""
        with self._locked():
            pass

    def entry(self, key: bytes) -> Entry | None:
        at, record = self._find(key)
        return Entry(at, *record[1:]) if at else None

    def entry_at(self, at: int) -> Entry | None:
        record = self._record(at)
        return Entry(at, *record[1:]) if record else None

    def name(self, key: bytes) -> Name | None:
        at, record = self._find(key)
        entry = self._record(record[4]) if at else ()
        return Name(record[3], Entry(record[4], *entry[1:])) if entry and entry[1:3] == record[5:7] else None

    def notes(self, entry: Entry) -> bytes | None:
        """What was stored with it, or None if that is damaged."""
        if not entry.notes:
            return b""
        data = self._backing.read(entry.at + _RECORD_BYTES, entry.notes + SEAL_BYTES)
        return bytes(data[: entry.notes]) if _core.is_sealed(data, 1, entry.low) else None

    def expect(self, entry: Entry) -> None:
        self._backing.expect(entry)

    def rows(self, entry: Entry, top: int, bottom: int) -> np.ndarray | None:
        """None if the image has to be decoded after all."""
        if not (self.on_host and self.is_open):
            return None
        pixels = self._backing.rows(entry, top, bottom)
        if pixels is None:
            self._warn(_DAMAGED)
            self.mark([entry._replace(ready=0)])
        return pixels

    def add_entry(self, key: bytes, shape: Sequence[int], orientation: int, notes: bytes) -> Entry | None:
        """None if there is no room. On the host this reserves the bytes; on the device, storing them does."""
        size = shape[0] * (shape[1] * shape[2] + self._backing.spare_bytes)
        with self._locked() as counts:
            entry = self.entry(key)
            if entry is not None and entry[5:8] == tuple(shape) and self.notes(entry) == notes:
                return entry
            if counts and self.has_room(size + self.on_host * (2 * _RECORD_BYTES + len(notes) + SEAL_BYTES)):
                values = 0, counts.used, *shape, orientation, len(notes)
                sealed = notes and _core.sealed(notes, 1, _KEY.unpack_from(key)[0])
                at = self._add(counts._replace(used=counts.used + size * self.on_host), key, values, sealed)
                return self.entry_at(at) if at else None
        return None

    def put(self, entry: Entry, pixels: np.ndarray) -> bool:
        """For a cache on the host. Whether they are now in it."""
        try:
            self._backing.put(entry, pixels)
        except OSError as error:
            self.refuse_writes(self._refusal or error)
            return self.has_room(0)
        self.mark([entry._replace(ready=1)])
        return True

    def add_name(self, key: bytes, signature: int, entry: Entry) -> None:
        """It takes the place of any earlier name with this key."""
        values = signature, entry.at, entry.low, entry.high, 0, 0, 0
        with self._locked() as counts:
            at, record = self._find(key)
            if counts and at:
                self._write_record(at, *record[:3], *values)
            elif counts and (not self.on_host or self.has_room(_RECORD_BYTES)):
                self._add(counts, key, values)

    def mark(self, entries: Sequence[Entry], used: int = 0) -> None:
        """Stores whether each is ready. On the device, also where it is and how much is then in use."""
        with self._locked() as counts:
            if counts:
                images = counts.images
                for entry in entries:
                    record = self._record(entry.at)
                    if record[1:3] == entry[1:3] and (not self.on_host or record[4] == entry.offset):
                        self._write_record(entry.at, record[0], *entry[1:])
                        images += entry.ready - record[3]
                self._write_counts(counts._replace(used=max(counts.used, used), images=images))

    def close(self) -> None:
        self.is_open = False
        close_soon(self._backing.close)

    def _record(self, at: int) -> tuple[int, ...]:
        data = self._backing.read(at, _RECORD_BYTES)
        return _RECORD.unpack_from(data) if len(data) == _RECORD_BYTES and _core.is_sealed(data, 1, at) else ()

    def _bucket_of(self, low: int) -> int:
        return _COUNTS_BYTES + _BUCKET.size * (low % self._backing.buckets)

    def _first_in(self, bucket: int) -> int:
        at = int.from_bytes(self._backing.read(bucket, _BUCKET.size), "little")
        return at if at < self._backing.table_bytes else 0

    def _find(self, key: bytes) -> tuple[int, tuple[int, ...]]:
        """Its place, or 0. Each record leads to an earlier one, so this ends whatever the table holds."""
        halves = _KEY.unpack_from(key)
        at = self._first_in(self._bucket_of(halves[0]))
        while at and (record := self._record(at)):
            if record[1:3] == halves:
                return at, record
            at = record[0] if 0 < record[0] < at else 0
        return 0, ()

    def _add(self, counts: _Counts, key: bytes, values: Sequence[int], after: bytes = b"") -> int:
        """In an order that may be cut off anywhere."""
        (low, high), at = _KEY.unpack_from(key), counts.end
        bucket, end = self._bucket_of(low), at + _RECORD_BYTES + len(after)
        if end > self._backing.table_bytes:
            return 0
        self._backing.write(at, _core.sealed(_RECORD.pack(self._first_in(bucket), low, high, *values), 1, at) + after)
        self._write_counts(counts._replace(end=end))
        self._backing.write(bucket, _BUCKET.pack(at))
        return at

    def _write_record(self, at: int, *words: int) -> None:
        self._backing.write(at, _core.sealed(_RECORD.pack(*words), 1, at))

    def _write_counts(self, counts: _Counts) -> None:
        self._backing.write(0, _core.sealed(_COUNTS.pack(*counts), 1, 0))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[_Counts | None]:
        """It gives None if nothing may be written. A failure to write ends the block, and all writing."""
        with contextlib.ExitStack() as stack:
            counts = None
            try:
                if self._refusal is None and stack.enter_context(self._lock.held(self._backing.table.fd)):
                    counts = self._sound_counts()
            except OSError as error:
                self.refuse_writes(error)
            try:
                yield counts
            except OSError as error:
                self.refuse_writes(error)

    def _sound_counts(self) -> _Counts:
        data = self._backing.read(0, _COUNTS_BYTES)
        is_sealed = len(data) == _COUNTS_BYTES and _core.is_sealed(data, 1, 0)
        if is_sealed and os.fstat(self._backing.table.fd).st_size >= self._start:
            return _Counts(*_COUNTS.unpack_from(data))
        if any(data):
            self._warn(_DAMAGED)
        self._backing.clear(self._start)
        self._write_counts(counts := _Counts(0, 0, 0, self._start))
        return counts
