"""A worker process: takes tasks from its socket and publishes each outcome in the task's slot.

A slot holds the bytes for the device, then the pickled outcome, then the outcome's offset.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import pickle
import resource
import signal
import socket
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _core
from .._errors import without_our_frames
from .._machine import run_queue_seconds
from .._seeding import seed_worker
from .._tensors import is_plain
from .._torch_private import set_worker_info
from ..epochs.schedule import Epoch, Task
from ..monitor.stats import BatchStats
from ..readers.base import Exhausted, Reader
from ..transport import tree
from ..transport.packing import Packed, pack
from ..transport.ring import Slots
from ..transport.writer import Writer
from .failure import Failure

# With neither a packed batch nor a failure, the worker's stream has ended. The bytes are for tree.loads.
Outcome = tuple[BatchStats, Packed | None, bytes, Failure | None]

CLOSING = 1 << 60  # As the ring's floor, it drops every task, even those that would have been finished.
PACKING = -2  # As a slot's progress: the dataset and the collate function have finished.
OUR_FAULT = 70  # The exit code after an exception outside the user's code. It is EX_SOFTWARE.
_PAUSE_AFTER_CTRL_C = 0.25  # For the main process to drop our tasks, before the dataset starts anything new.

_OUR_CLASSES: dict[tuple[str, str], Any] = {}


class WorkerSetup(NamedTuple):
    reader: Reader
    owner: int  # The main process.
    workers: int
    base_seed: int
    init: Callable[[int], None] | None
    ring: Slots
    slots: int
    # Whether a task that was dropped must still be run, for the random numbers that it draws.
    finishes_dropped: bool


def task_message(task: Task, slot: int, ticket: int) -> bytes:
    """Plain tuples, which pickle several times faster than named ones."""
    return pickle.dumps((tuple(task.epoch), task[1:], slot, ticket), pickle.HIGHEST_PROTOCOL)


class _Unpickler(pickle.Unpickler):
    """pickle would import the module of each of an outcome's dozen classes, for every batch."""

    def find_class(self, module: str, name: str) -> Any:
        found = _OUR_CLASSES.get((module, name)) or super().find_class(module, name)
        if module.startswith("prefetch.") or module == "torch":
            _OUR_CLASSES[module, name] = found
        return found


def read_outcome(memory: np.ndarray, size: int) -> Outcome:
    data = memory.data
    return _Unpickler(io.BytesIO(data[int.from_bytes(data[size - 8 : size], "little") : size - 8])).load()


class _Inbox:
    """A worker's end of its socket. None says that no more will come."""

    def __init__(self, tasks: socket.socket) -> None:
        tasks.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        self._socket, self._file = tasks, tasks.makefile("rb")
        self._early: deque[tuple[Task, int, int] | None] = deque()

    def _next(self) -> tuple[Task, int, int] | None:
        if not self._file.peek(1) or (message := pickle.load(self._file)) is None:
            return None
        epoch, task, slot, ticket = message
        return Task(Epoch(*epoch), *task), slot, ticket

    def _has_more(self) -> bool:
        self._socket.setblocking(False)
        try:
            return bool(self._file.peek(1))
        except OSError:
            return False
        finally:
            self._socket.setblocking(True)

    def take(self) -> tuple[Task, int, int] | None:
        return self._early.popleft() if self._early else self._next()

    def coming(self) -> list[Task]:
        """The tasks that have arrived and are not yet taken."""
        while self._has_more():
            self._early.append(self._next())
        return [order[0] for order in self._early if order is not None]


class _Dropped(BaseException):
    """Not an Exception, so that nothing takes it for a sample's failure."""


def round_the_slot(tensor: torch.Tensor) -> torch.Tensor | None:
    return None if is_plain(tensor) and tensor.numel() else tensor


class _Worker:
    def __init__(self, setup: WorkerSetup, number: int) -> None:
        self._setup = setup
        self._number = number
        self._ring = _core.Ring(setup.ring.file.fd, setup.slots)
        self._writer = Writer(setup.ring)
        self._failure: Failure | None = None
        self._interrupts = self._paused_at = 0

    def start(self) -> None:
        try:
            if self._setup.init is not None:
                self._setup.init(self._number)
            self._setup.reader.start(self._number, self._before_sample)
        except Exception as error:
            self._failure = self._failure_of(error)

    def _failure_of(self, error: Exception) -> Failure:
        if self._setup.reader.images.is_hidden:
            error.__traceback__ = without_our_frames(error.__traceback__)
        return Failure.of(error, self._number)

    def on_ctrl_c(self, *_: object) -> None:
        """It is the main process's to report. Were it ignored, the programs that we start would ignore it too."""
        self._interrupts += 1

    def _is_dropped(self) -> bool:
        if self._paused_at != self._interrupts:
            self._paused_at = self._interrupts
            time.sleep(_PAUSE_AFTER_CTRL_C)
        floor = self._ring.floor()
        return self._ticket < floor and (not self._setup.finishes_dropped or floor == CLOSING)

    def _before_sample(self, place: int) -> None:
        self._ring.set_progress(self._slot, place)
        if self._is_dropped():
            raise _Dropped

    def carry_out(self, task: Task, slot: int, ticket: int) -> None:
        self._slot, self._ticket = slot, ticket
        while not self._is_dropped():
            if self._ring.claim(slot, 1.0):
                try:
                    self._ring.publish(slot, ticket, self._fill(task))
                except _Dropped:
                    self._ring.abandon(slot)
                return

    def _fill(self, task: Task) -> int:
        writer = self._writer
        writer.begin(self._slot)
        try:
            outcome = self._make(task) if self._failure is None else (BatchStats(), None, b"", self._failure)
            data = pickle.dumps(outcome, pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            writer.begin(self._slot)
            failure = None if type(error) is Exhausted else self._failure_of(error)
            data = pickle.dumps((BatchStats(), None, b"", failure))
        offset, memory = writer.allocate(len(data) + 8, 0)  # The failure may be that addresses ran out.
        memory.data[:] = data + offset.to_bytes(8, "little")
        return writer.size

    def _make(self, task: Task) -> Outcome:
        reader, stats = self._setup.reader, BatchStats(started=time.perf_counter())
        cpu, own, queued, interrupts = time.process_time(), time.thread_time(), run_queue_seconds(), self._interrupts
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        tensors, structure = tree.dumps(reader.read(task, stats, self._writer))
        if interrupts != self._interrupts and children != resource.getrusage(resource.RUSAGE_CHILDREN):
            raise RuntimeError("Ctrl-C may have ended a program that the dataset had started, so its batch is lost")
        self._ring.set_progress(self._slot, PACKING)
        packed = pack(tensors, self._writer, stats, reader.images, round_the_slot)
        stats.finished, stats.cpu = time.perf_counter(), time.process_time() - cpu
        stats.note_waits(time.thread_time() - own, run_queue_seconds() - queued)
        return stats, packed, structure, None


def work(setup: WorkerSetup, number: int, tasks: socket.socket) -> None:
    try:
        _work(setup, number, tasks)
    except Exception:  # The user's go to the main process with their batch, and never get here.
        traceback.print_exc()
        sys.exit(OUR_FAULT)


def _work(setup: WorkerSetup, number: int, tasks: socket.socket) -> None:
    _core.exit_with(setup.owner)
    worker = _Worker(setup, number)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, worker.on_ctrl_c)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A handler that the main process set is not ours.
    # Collecting the parent's objects would copy their pages, and could free its CUDA memory.
    gc.freeze()
    # A worker that is woken for a task must not take the core from the loop that sent it.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    seed_worker(setup.base_seed, number)
    set_worker_info(number, setup.workers, setup.base_seed + number, setup.reader.dataset)
    inbox = _Inbox(tasks)
    setup.reader.coming = inbox.coming
    worker.start()
    while (order := inbox.take()) is not None:
        worker.carry_out(*order)
