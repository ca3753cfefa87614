"""The lock on a shared file, which keeps out other processes and this one's other threads.

The kernel frees it when its holder dies, but also when the holder closes any descriptor of that file. So files are
closed here, at a moment when no thread has a lock. That cannot wait for one, since the collector may close a cache in
the middle of another's work.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

PATIENCE = 2.0  # Seconds. The holder may be another run, which somebody has suspended.


class _ThisProcess:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.closings: list[Callable[[], None]] = []

    def close_what_waits(self) -> None:
        while self.closings and self.lock.acquire(blocking=False):
            try:
                self.closings.pop()()
            finally:
                self.lock.release()


_here = _ThisProcess()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _ThisProcess.__init__(_here))


def close_soon(close: Callable[[], None]) -> None:
    _here.closings.append(close)
    _here.close_what_waits()


class FileLock:
    def __init__(self) -> None:
        self._is_patient = True  # After one wait in vain, it waits no more until the lock has been free.

    @contextlib.contextmanager
    def held(self, fd: int) -> Iterator[bool]:
        """It gives whether it got the lock."""
        try:
            with _here.lock:
                try:
                    self._is_patient = _take(fd, PATIENCE * self._is_patient)
                    yield self._is_patient
                finally:
                    with contextlib.suppress(OSError):
                        os.lockf(fd, os.F_ULOCK, 0)
        finally:
            _here.close_what_waits()


def _take(fd: int, seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 1e-5
    while True:
        with contextlib.suppress(BlockingIOError):
            os.lockf(fd, os.F_TLOCK, 0)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause := min(2 * pause, 1e-3))
