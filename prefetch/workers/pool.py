"""The worker processes.

Each worker owns a few slots and uses them in turn. Its tasks come in batch order, so the oldest
batch always has a slot or is about to get one, and nothing deadlocks. The main process never
blocks on a worker's socket.
"""

from __future__ import annotations

import contextlib
import errno
import pickle
import signal
import socket
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.multiprocessing

from ..epochs.schedule import Task
from ..transport.ring import Ring
from .loop import CLOSING, OUR_FAULT, WorkerSetup, task_message, work

_GRACE_SECONDS = 5.0  # For a worker to finish its sample and leave, as under torch.
_KILL_SECONDS = 0.5
_SEND = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL

# The collector would close the sockets of a pool in a reference cycle before the pool could say goodbye.
_open_sockets: set[socket.socket] = set()


class Assignment(NamedTuple):
    """A task that was handed out. One that needs no work, such as the end of an epoch, has worker -1."""

    task: Task
    worker: int
    slot: int
    ticket: int


@dataclass
class _Handle:
    process: Any
    tasks: socket.socket
    unsent: bytearray = field(default_factory=bytearray)

    def send(self, message: bytes) -> None:
        self.unsent += message
        self.flush()

    def flush(self) -> None:
        # A full socket is tried again later, and a dead worker is found by its exit code.
        with contextlib.suppress(BlockingIOError, ConnectionError):
            del self.unsent[: self.tasks.send(self.unsent, _SEND)]

    def end(self, deadline: float) -> None:
        while self.unsent and self.process.exitcode is None and time.monotonic() < deadline:
            self.flush()
            self.process.join(0.001)
        _open_sockets.discard(self.tasks)
        self.tasks.close()
        self.process.join(max(0.0, deadline - time.monotonic()))
        for stop in (self.process.terminate, self.process.kill):
            if self.process.exitcode is None:
                stop()
                self.process.join(_KILL_SECONDS)  # One that waits for a dead disk cannot even be killed.
        if self.process.exitcode is not None:
            self.process.close()


class Pool:
    def __init__(self, setup: WorkerSetup, ring: Ring, context: Any) -> None:
        self.size = setup.workers
        self.reader = setup.reader
        self._setup = setup
        self._ring = ring
        self._context = context or torch.multiprocessing
        self._slots_each = ring.slots // self.size
        self._turns = [0] * self.size
        self._handles: list[_Handle] = []
        try:
            for worker in range(self.size):
                self._handles.append(self._start(worker))
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENOMEM, errno.EAGAIN):
                way = "raise `ulimit -n`" if error.errno == errno.EMFILE else "allow more memory and processes"
                raise OSError(
                    error.errno, f"cannot start {self.size} workers: {error.strerror}. Use fewer, or {way}."
                ) from error
            raise

    def _start(self, worker: int) -> _Handle:
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # With a default time-out, send() would wait for room in spite of its flag.
        process = self._context.Process(target=work, args=(self._setup, worker, theirs), daemon=True)
        # So that Ctrl-C cannot reach a worker before it has its handler. A fork server would keep the mask.
        blocked = {signal.SIGINT} if self._context.get_start_method() != "forkserver" else set()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        try:
            process.start()
        except BaseException:
            ours.close()
            raise
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _open_sockets.add(ours)
        return _Handle(process, ours)

    def submit(self, worker: int, task: Task) -> Assignment:
        slot, ticket = worker * self._slots_each + self._turns[worker] % self._slots_each, self._ring.new_ticket()
        self._turns[worker] += 1
        self._handles[worker].send(task_message(task, slot, ticket))
        if type(task.index) is list:  # A sampler may fill the same list again.
            task = task._replace(index=task.index.copy())
        return Assignment(task, worker, slot, ticket)

    def flush(self) -> bool:
        """Whether anything is still to be sent."""
        waiting = [handle for handle in self._handles if handle.unsent]
        for handle in waiting:
            handle.flush()
        return bool(waiting)

    def pid(self, worker: int) -> int:
        return self._handles[worker].process.pid

    def processes(self) -> list[Any]:
        return [handle.process for handle in self._handles]

    def dead(self) -> list[tuple[int, int]]:
        """(worker, exit code) for each that has ended."""
        codes = [handle.process.exitcode for handle in self._handles]
        return [(worker, code) for worker, code in enumerate(codes) if code is not None]

    def restart(self, worker: int, lost: list[Assignment]) -> None:
        fresh = self._start(worker)
        self._handles[worker].end(0)
        self._handles[worker] = fresh
        for slot in range(worker * self._slots_each, (worker + 1) * self._slots_each):
            self._ring.states.abandon(slot)
        for task, _, slot, ticket in lost:
            fresh.send(task_message(task, slot, ticket))

    def close(self) -> None:
        self._ring.states.raise_floor(CLOSING)
        handles, self._handles = self._handles, []
        for handle in handles:
            handle.send(pickle.dumps(None))
        deadline = time.monotonic() + _GRACE_SECONDS
        for handle in handles:
            handle.end(deadline)
        for slot in range(self._ring.slots):
            self._ring.states.abandon(slot)
        self._ring.drop_unread()


def cause_of_death(code: int, *, in_users_code: bool) -> str:
    if code == OUR_FAULT:
        return "failed outside the dataset, through a fault of the system's or of cuda-prefetch's; see above"
    if code >= 0:
        return f"exited with code {code}. The worker could not start, or code in it ended the process; see above"
    crash = (
        "Most likely native code crashed while the dataset was read: try num_workers=0 to see where"
        if in_users_code
        else "The dataset was not running, so this may be cuda-prefetch's fault: try offload=False, and report it"
    )
    causes = {
        signal.SIGKILL: "Most likely memory ran out: use fewer workers, a lower prefetch_factor or a smaller batch",
        signal.SIGBUS: "Most likely memory ran out, or a memory-mapped file was cut short",
        signal.SIGXCPU: "It ran past `ulimit -t`",
        **dict.fromkeys((signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE), crash),
    }
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}. {causes.get(-code, 'Something outside this program sent it')}"  # type: ignore[call-overload]
