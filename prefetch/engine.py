"""Runs epochs: what iter(), next(), set_epoch(), close() and the saved state do.

What always holds:

- Each iter() reads the loader's settings afresh, and the policy schedules the epoch afresh. Work
  that was done ahead survives only if it is what this schedule asks for.
- A pipeline serves one iterator at a time. It outlives that iterator only as `_kept`, and only if
  the policy keeps workers. The assembly owns every pipeline, so close() reaches them all.
- The position counts delivered batches, never those that were read ahead.
- Everything but handing out the rest of a group happens under `lock`. close() first sets `_closing`,
  which makes a next() that waits let go of it.
- Workers and memory belong to the process that made them. A forked child starts with none.
"""

from __future__ import annotations

import atexit
import multiprocessing.util  # noqa: F401  Its exit handler kills workers, so it must be registered before ours.
import os
import threading
import time
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from ._options import Options
from .assembly import Assembly
from .epochs.policy import EpochPolicy
from .epochs.schedule import Schedule
from .epochs.seeded import Seeded
from .epochs.unseeded import Unseeded
from .monitor.meter import Meter
from .readers import source_of
from .readers.base import Inside
from .readers.checks import Checks
from .run import Run, exiting
from .transport.following import Follower
from .transport.pipeline import Pipeline
from .transport.side_stream import SideStream
from .transport.stream import NoStream, Stream
from .workers.copies import WorkerCopies

_EXIT_SECONDS = 1.0

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_inherited: list[Assembly | None] = []  # A child must not free its parent's CUDA objects, so it keeps them.


class Engine:
    parts: Assembly | None = None

    def __init__(
        self,
        loader: Any,
        options: Options,
        *,
        reads_ahead: bool = True,
        is_quiet: bool = False,
        inside: Inside | None = None,
        follower: Follower | None = None,
    ) -> None:
        """`inside` serves the DataLoaders of a loader that is iterated as it is. A `follower` replaces the device."""
        self._pid = os.getpid()
        self.loader = loader
        self.options = options
        self.inside, self.follower = inside, follower
        self.source = source_of(loader, options, inside)
        self.source.check()
        self.policy: EpochPolicy = Unseeded(loader) if options.seed is None else Seeded(loader, options.seed)
        self.meter = Meter()
        self.checks = None if is_quiet else Checks(options)
        self.device: torch.device | None = None
        self.stream: Stream = NoStream()
        self.lock = threading.RLock()
        self.waiting_in: int | None = None  # The thread that is inside next().
        self._closing = threading.Event()
        self._reads_ahead = reads_ahead
        self._runs: weakref.WeakSet[Run] = weakref.WeakSet()
        self._kept: Pipeline | None = None
        self._copies: WorkerCopies | None = None
        _engines.add(self)

    def start(self) -> Run:
        started = time.perf_counter()
        with self.lock:
            self.source = source_of(self.loader, self.options, self.inside)
            run = self._next_run()
            if self.parts is None:
                if self.device is None:
                    self.device, self.stream = self._device_and_stream()
                self.parts = Assembly(self.source, self.device, self.stream, self._closing)
            self.parts.prepare(self.source)
            if self.checks:
                self.checks.before_epoch(self.source)
            if self._copies and not self._copies.are_current(self.source):
                self.fail(self._kept)
            run.follow(self.launch(self.policy.open(self.source.order())), self.source, self.stream)
            self.meter.begin(time.perf_counter() - started, self.source.workers)
            return run

    def _device_and_stream(self) -> tuple[torch.device, Stream]:
        if self.follower is not None:
            return self.follower.destination or torch.device("cpu"), self.follower
        device = self.options.resolve_device()
        return device, SideStream(device, self.options.depth) if device.type == "cuda" else NoStream(device)

    def _next_run(self) -> Run:
        """With one set of workers, torch starts its one iterator again. With `seed=`, the old one is refused."""
        if self.policy.keeps_workers:
            for old in list(self._runs):
                old.leave(
                    "a second iter() has taken over this CudaPrefetcher's epoch: with seed= it runs one iterator at "
                    "a time. For a second pass meanwhile, iterate copy.copy(loader)."
                )
                if self.policy.restarts_iterator:
                    return old
                self._runs.discard(old)
        self._runs.add(run := Run(self))
        return run

    def launch(self, schedule: Schedule) -> Pipeline:
        """A pipeline that has started on this schedule."""
        assert self.parts is not None
        pipeline, keeps = self._kept, self.policy.keeps_workers and self.source.workers > 0
        if self.follower is not None:
            schedule.host_kinds = self.follower.host_kinds
        try:
            if self._copies is not None:
                self._copies.after_set_epoch()
            if pipeline is None:
                self._copies = WorkerCopies(self.source) if keeps and self.policy.follows_edits else None
                pipeline = self.parts.build(self.source, schedule, keeps_workers=keeps, reads_ahead=self._reads_ahead)
                self._kept = pipeline if keeps else None
            if self._copies is not None:
                self._copies.guard(schedule)
            pipeline.start(schedule)
        except BaseException:
            self.fail(pipeline)
            raise
        return pipeline

    def release(self, pipeline: Pipeline, *, goes_on: bool) -> None:
        """Its iterator is done with it. If it `goes_on`, the next iter() will probably be the next epoch."""
        self.policy.end()
        if pipeline is not self._kept:
            assert self.parts is not None
            self.parts.stop(pipeline)
        elif goes_on:
            pipeline.leave_epoch()

    def fail(self, pipeline: Pipeline | None) -> None:
        if pipeline is self._kept:
            self._kept = self._copies = None
            self.policy.forget_workers()
        if pipeline is not None and self.parts is not None:
            self.parts.stop(pipeline)

    def end_workers(self) -> None:
        """Those that were kept for the next epoch."""
        with self.lock:
            self.fail(self._kept)

    def set_epoch(self, epoch: int) -> None:
        with self.lock:
            if self._copies is not None:
                self._copies.before_set_epoch()
            self.policy.set_epoch(epoch, running=any(run.is_running for run in self._runs))
            if self._copies is not None:
                self._copies.after_set_epoch()

    def state_dict(self) -> dict[str, Any]:
        return self.policy.state_dict(self.source.order())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self.lock:
            if self.policy.load_state_dict(state, self.source.order()):
                for run in list(self._runs):
                    if run.has_delivered:
                        run.leave()

    @property
    def unseen(self) -> str:
        """What the dataset holds that keeps its workers from outliving an epoch, or ""."""
        return "" if self._copies is None else self._copies.unseen

    @property
    def is_closing(self) -> bool:
        return self._closing.is_set()

    def close(self) -> None:
        self._closing.set()
        if self.waiting_in == threading.get_ident():  # A signal handler. The next() below us will call again.
            return
        with self.lock:
            for run in list(self._runs):
                run.forget()
            parts, self.parts, self._kept, self._copies = self.parts, None, None, None
            self.policy.end()
            self.policy.forget_workers()
            self._closing.clear()
            if parts is not None:
                parts.close()
                self.source = self.source.afresh()  # The old one may hold cached rows.

    def __del__(self) -> None:
        if self.parts is None:
            return
        if self._pid == os.getpid():
            self.parts.close()
        else:  # A forked child collected it before _after_fork got to it.
            _inherited.append(self.parts)

    def _forget_parent(self) -> None:
        _inherited.append(self.parts)
        self._pid = os.getpid()
        self.parts = self._kept = self._copies = self.waiting_in = None
        self.lock, self._closing = threading.RLock(), threading.Event()
        self.policy.forget_workers()
        for run in list(self._runs):
            run.forget("this iterator was made before a fork, and its workers are the parent's; call iter() again")


def _after_fork() -> None:
    for engine in list(_engines):
        engine._forget_parent()


@atexit.register
def _close_all() -> None:
    """A daemon thread may be inside a dataset that will never return, and must not hold up the exit."""
    exiting.set()
    for engine in list(_engines):
        engine._closing.set()
        if engine.lock.acquire(timeout=_EXIT_SECONDS):
            try:
                engine.close()
            finally:
                engine.lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
