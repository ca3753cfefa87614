"""Anonymous shared memory. It is not in /dev/shm, and it ends with the last process that has it."""

from __future__ import annotations

import mmap
import os
from multiprocessing import reduction
from typing import Any

import numpy as np

from ._machine import size_text


def largest_file() -> int:
    """In whole pages. `ulimit -f` applies to shared memory too, however little of it is written."""
    import resource  # Windows lacks it, and shares nothing.

    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return (1 << 62 if limit == resource.RLIM_INFINITY else limit) // mmap.PAGESIZE * mmap.PAGESIZE


class SharedFile:
    """An open file that can be sent to workers. create() makes it sparse: only written pages take memory."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    @staticmethod
    def create(name: str, size: int) -> SharedFile:
        from ._core import memory_file  # An install may lack the extension, and then shares nothing.

        file = SharedFile(memory_file(name))
        try:
            os.ftruncate(file.fd, size)
        except OSError as error:
            os.close(file.fd)
            raise OSError(error.errno, f"shared memory needs a file of {size_text(size)}; raise `ulimit -f`") from error
        return file

    def map(self, offset: int, size: int) -> np.ndarray:
        """Each process maps for itself. The array's `base` is the Mapping."""
        from ._core import Mapping

        try:
            mapping: Any = Mapping(self.fd, offset, size)
        except OSError as error:
            way = "Raise `ulimit -v`, or use a smaller batch, fewer workers or a smaller cache"
            raise OSError(error.errno, f"cannot map {size_text(size)} of shared memory. {way}.") from error
        return np.ndarray(size, np.uint8, mapping)

    def close(self, *, empties: bool = True) -> None:
        if empties:  # Processes forked meanwhile, such as another loader's workers, hold the file open.
            os.ftruncate(self.fd, 0)
        os.close(self.fd)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (reduction.DupFd(self.fd),)


def _received(duplicate: Any) -> SharedFile:
    return SharedFile(duplicate.detach())
