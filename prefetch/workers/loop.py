"""A worker process: takes tasks from its socket and publishes each outcome in the task's slot.

A slot holds the bytes for the device, then a pickled Report, then the Report's offset.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import signal
import socket
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _core
from .._seeding import seed_worker
from .._shared_file import SharedFile
from .._torch_private import set_worker_info
from ..epochs.schedule import Task
from ..monitor.stats import BatchStats
from ..transport import tree
from ..transport.packing import Manifest, is_plain, pack
from ..transport.writer import Writer
from .failure import Failure
from .fetch import Exhausted, Fetcher, Job


class Order(NamedTuple):
    task: Task
    slot: int
    ticket: int


class Report(NamedTuple):
    """With neither a manifest nor a failure, the worker's stream has ended."""

    stats: BatchStats
    manifest: Manifest | None = None
    structure: bytes = b""
    failure: Failure | None = None

    @staticmethod
    def read(memory: np.ndarray, size: int) -> Report:
        return pickle.loads(memory[int.from_bytes(memory[size - 8 : size].tobytes(), "little") : size - 8].data)


@dataclass(frozen=True)
class Setup:
    job: Job
    owner: int  # The main process.
    workers: int
    base_seed: int
    init: Any
    ring: SharedFile
    slots: int
    # Whether a task that was dropped must still be run, for the random numbers that it draws.
    finishes_dropped: bool


class _Dropped(BaseException):
    """Not an Exception, so that nothing takes it for a sample's failure."""


def _round_the_slot(tensor: torch.Tensor) -> torch.Tensor | None:
    return None if is_plain(tensor) and tensor.numel() else tensor


class _Worker:
    def __init__(self, setup: Setup, number: int) -> None:
        self._setup = setup
        self._number = number
        self._ring = _core.Ring(setup.ring.fd, setup.slots)
        self._writer = Writer(setup.ring)
        self._failure: Failure | None = None
        try:
            if setup.init is not None:
                setup.init(number)
            self._fetcher = Fetcher(setup.job, number)
            self._fetcher.before_sample = self._before_sample
        except Exception as error:
            self._failure = Failure.of(error, number)

    def _is_dropped(self) -> bool:
        return self._order.ticket < self._ring.floor() and not self._setup.finishes_dropped

    def _before_sample(self, place: int) -> None:
        self._ring.set_progress(self._order.slot, place)
        if self._is_dropped():
            raise _Dropped

    def carry_out(self, order: Order) -> None:
        self._order = order
        while not self._is_dropped():
            if self._ring.claim(order.slot, 1.0):
                try:
                    self._ring.publish(order.slot, order.ticket, self._fill(order))
                except _Dropped:
                    self._ring.abandon(order.slot)
                return

    def _fill(self, order: Order) -> int:
        writer, stats, cpu = self._writer, BatchStats(started=time.perf_counter()), time.process_time()
        writer.begin(order.slot)
        report = Report(stats, failure=self._failure)
        try:
            if self._failure is None:
                tensors, structure = tree.dumps(self._fetcher.fetch(order.task, stats, writer))
                self._ring.set_progress(order.slot, -1)
                report = Report(stats, pack(tensors, writer, stats, self._setup.job.images, _round_the_slot), structure)
            stats.finished, stats.cpu = time.perf_counter(), time.process_time() - cpu
            data = pickle.dumps(report, pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            writer.begin(order.slot)
            data = pickle.dumps(
                Report(BatchStats(), failure=None if type(error) is Exhausted else Failure.of(error, self._number))
            )
        offset, memory = writer.allocate(len(data) + 8, 0)  # The failure may be that addresses ran out.
        memory.data[:] = data + offset.to_bytes(8, "little")
        return writer.size


def work(setup: Setup, number: int, orders: socket.socket) -> None:
    _core.exit_with(setup.owner)
    # Ctrl-C is the main process's to report, and a handler that it set for SIGTERM is not ours.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Collecting the parent's objects would copy their pages, and could free its CUDA memory.
    gc.freeze()
    # A worker that is woken for a task must not take the core from the loop that sent it.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    seed_worker(setup.base_seed, number)
    set_worker_info(number, setup.workers, setup.base_seed + number, setup.job.dataset)
    worker = _Worker(setup, number)
    with orders.makefile("rb") as incoming:
        while incoming.peek(1) and (order := pickle.load(incoming)) is not None:
            worker.carry_out(order)
