"""The files that each index opened, where no template gives them. A loader's workers share one copy, for all epochs.

It is a slot for each index, and then the records that the slots point to. Readers take no lock, since a torn record
is only a wrong guess.
"""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Sequence

from ..._file_lock import FileLock, close_soon
from ..._shared_file import SharedFile

_SLOT = struct.Struct("<QI")  # A record's place and its room.
_SLOTS = 1 << 26  # Only those that are written take memory.
_LONGEST = 1 << 16


class SeenFiles:
    def __init__(self) -> None:
        self._file = SharedFile.create("prefetch-files", 0)
        self._lock = FileLock()

    def _slot(self, index: int) -> tuple[int, int]:
        return _SLOT.unpack(os.pread(self._file.fd, _SLOT.size, index * _SLOT.size).ljust(_SLOT.size, b"\0"))

    def get(self, index: object) -> tuple[str, ...]:
        if type(index) is not int or not 0 <= index < _SLOTS:
            return ()
        at, room = self._slot(index)
        record = os.pread(self._file.fd, min(room, _LONGEST), at) if room else b""
        return tuple(filter(None, os.fsdecode(record).split("\0")))

    def put(self, index: object, paths: Sequence[str]) -> None:
        record, fd = os.fsencode("\0".join(paths)), self._file.fd
        if type(index) is not int or not 0 <= index < _SLOTS or len(record) > _LONGEST:
            return
        at, room = self._slot(index)
        with contextlib.suppress(OSError):  # `ulimit -f`, or no memory.
            if len(record) <= room:
                os.pwrite(fd, record.ljust(room, b"\0"), at)
                return
            with self._lock.held(fd) as is_held:
                if is_held:
                    os.pwrite(fd, record, at := max(os.fstat(fd).st_size, _SLOTS * _SLOT.size))
                    os.pwrite(fd, _SLOT.pack(at, len(record)), index * _SLOT.size)

    def close(self) -> None:
        close_soon(self._file.close)
