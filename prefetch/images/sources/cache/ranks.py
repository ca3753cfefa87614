"""Anonymous memory that a job's ranks on one node find without talking to each other.

A rank may iterate a loader that the others never do, so this cannot be a collective call. The first rank binds an
abstract socket, which leaves no file behind, and never answers on it. Connecting tells a later rank that one's process
id, and it opens the memory among that process's descriptors. A rank that cannot has memory of its own.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import struct
import time
import weakref

from .... import _machine
from ...._shared_file import SharedFile

_TRIES, _PAUSE = 20, 0.01  # For the moment between another rank's bind() and its listen().
_CREDENTIALS = struct.Struct("iII")  # The process, the user and the group.

_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_listeners() -> None:
    """A worker must not keep the name taken after its rank has let go of it."""
    for listener in _listeners:
        listener.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_listeners)


class JobFile:
    """Each rank holds a shared lock on it, by which the last to leave knows that it is."""

    def __init__(self, purpose: str, size: int) -> None:
        import fcntl  # Windows lacks it, and shares nothing.

        digest = hashlib.sha256(os.fsencode(f"{os.getuid()} {_machine.job()} {purpose}")).hexdigest()
        self._name = f"prefetch-cache-{digest[:32]}"
        self.file = SharedFile.create(self._name, size)
        fcntl.flock(self.file.fd, fcntl.LOCK_SH)
        self._listener: socket.socket | None = None
        for _ in range(_TRIES):
            with contextlib.suppress(OSError):
                return self._lead()
            with contextlib.suppress(OSError):
                return self._join()
            time.sleep(_PAUSE)

    def _lead(self) -> None:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{self._name}")
            listener.listen(socket.SOMAXCONN)
            self._listener = listener.dup()
        _listeners.add(self._listener)

    def _join(self) -> None:
        import fcntl

        with socket.socket(socket.AF_UNIX) as caller:
            caller.setblocking(False)
            caller.connect(f"\0{self._name}")
            pid, user, _ = _CREDENTIALS.unpack(
                caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            )
        if user != os.geteuid():
            return
        theirs = self._opened_from(pid)
        fcntl.flock(theirs.fd, fcntl.LOCK_SH)
        if os.fstat(theirs.fd).st_size:  # Else its last rank has only just left.
            self.file, theirs = theirs, self.file
        theirs.close(empties=False)

    def _opened_from(self, pid: int) -> SharedFile:
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
                # That process may use the number for another file at any moment, so we look at a handle of our own.
                stack.callback(os.close, handle := os.open(f"/proc/{pid}/fd/{number}", os.O_PATH))
                path = f"/proc/self/fd/{handle}"
                is_named = os.readlink(path).startswith(f"/memfd:{self._name}")
                if is_named and not os.path.samestat(os.fstat(handle), os.fstat(self.file.fd)):
                    return SharedFile(os.open(path, os.O_RDWR))
        raise FileNotFoundError(self._name)

    def close(self) -> None:
        import fcntl

        if self._listener is not None:
            self._listener.close()
        fcntl.flock(self.file.fd, fcntl.LOCK_UN)
        try:
            fcntl.flock(self.file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return self.file.close(empties=False)
        os.ftruncate(self.file.fd, 0)
        fcntl.flock(self.file.fd, fcntl.LOCK_UN)  # Closing would not release it while a forked process has the file.
        return self.file.close(empties=False)
