"""Decides when files are read ahead, and hands the guesses to the threads of csrc/fetcher.h.

It sleeps until the dataset is seen to wait: the first samples of an epoch are timed, and after that whole batches.
Only then are the dataset's opens watched, so on a quick disk it costs next to nothing.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ... import _opens
from ..._machine import times_slept
from ..._native import core
from ...epochs.schedule import Task
from ...monitor.stats import BatchStats
from .guesses import Guesses
from .seen import SeenFiles

THREADS = 16  # They sleep most of the time. At 10 ms a file, they fetch 1,600 a second.
MOST_BYTES, LARGEST_FILE = 256 << 20, 32 << 20
_SLOW = 2e-4  # Seconds of waiting a sample, from which reading ahead can gain more than it costs.
_TIMED_SAMPLES = 4
_JUDGED_SAMPLES = 64
_LONGEST_REST = 64  # Batches.


@dataclass
class _Planned:
    task: Task
    indices: Sequence[Any]
    first: int  # The number by which the threads know its first sample.
    asked: list[tuple[str, ...]]


@dataclass
class _Tally:
    """Since the last verdict."""

    fetched: tuple[int, int, float]  # The fetcher's counts at its start.
    samples: int = 0
    files: int = 0
    asked: int = 0  # Of those samples' files.
    blocked: float = 0.0


class FilesAhead:
    def __init__(
        self,
        dataset: Any,
        seen: SeenFiles,
        coming: Callable[[], Sequence[Task]],
        is_cached: Callable[[str], bool],
        *,
        is_batched: bool,
    ) -> None:
        self._guesses = Guesses(dataset, seen)
        self._coming, self._is_cached, self._is_batched = coming, is_cached, is_batched
        self._fetcher: Any = None  # While it is on.
        self._stats = BatchStats()
        self._epoch = -1
        self._to_time = 0  # Samples.
        self._rest, self._next_rest = 0, 1  # Batches, after it was on in vain.

    @property
    def is_on(self) -> bool:
        return self._fetcher is not None

    @property
    def is_watching(self) -> bool:
        """Whether samples are to be read inside watch()."""
        return self._to_time > 0 or self._fetcher is not None

    def start_batch(self, task: Task, stats: BatchStats) -> None:
        last, self._stats, self._task = self._stats, stats, task
        if self._fetcher is not None:
            self._judge(last)
        elif self._rest:
            self._rest -= 1
        elif last.blocked > _SLOW * last.samples > 0:
            self._turn_on(last.blocked / last.samples)
        if self._fetcher is None and task.epoch.serial != self._epoch:
            self._to_time, self._rest = _TIMED_SAMPLES, 0
        self._epoch = task.epoch.serial
        self.plan()

    def _turn_on(self, wait: float) -> None:
        self._fetcher = core().Fetcher(THREADS, MOST_BYTES, LARGEST_FILE)
        self._planned: list[_Planned] = []
        self._numbered, self._to_time = 1, 0
        self._unaided = wait  # Seconds a sample, with nothing read ahead.
        self._tally = _Tally(self._fetcher.counts())

    def _judge(self, last: BatchStats) -> None:
        tally = self._tally
        tally.samples += last.samples
        tally.files += last.files
        tally.blocked += last.blocked
        if tally.samples < _JUDGED_SAMPLES:
            return
        self._tally = _Tally(self._fetcher.counts())
        wait = tally.blocked / tally.samples
        fetched, _, waited = (now - before for now, before in zip(self._tally.fetched, tally.fetched))
        if 2 * tally.asked < tally.samples:  # What it sees meanwhile serves the next epoch.
            self._unaided, is_useful = wait, tally.files > 0 and wait > _SLOW
        elif fetched < _JUDGED_SAMPLES / 2:  # They were fetched earlier.
            return
        else:  # Some storage keeps nothing, so that the dataset waits all over again.
            a_file = waited / fetched
            is_useful = a_file > _SLOW / 2 and self._unaided - wait > min(self._unaided, a_file) / 4
        if is_useful:
            self._next_rest = 1
        else:
            self._fetcher = None
            self._rest, self._next_rest = self._next_rest - 1, min(2 * self._next_rest, _LONGEST_REST)

    def plan(self, after: int | None = None) -> None:
        """Asks for the files of the tasks that have come since. `after` a place in this batch, it guesses all again."""
        if self._fetcher is None:
            return
        known = {id(planned.task): planned for planned in self._planned}
        self._planned = []
        for task in (self._task, *self._coming()):
            if (planned := known.get(id(task))) is None:
                indices = self._indices_of(task)
                planned = _Planned(task, indices, self._numbered, [()] * len(indices))
                self._numbered += len(indices)
            if after is not None or id(task) not in known:
                self._ask(planned, after + 1 if after is not None and task is self._task else 0)
            self._planned.append(planned)

    def _indices_of(self, task: Task) -> Sequence[Any]:
        """A batch sampler may also yield what can be gone through only once."""
        if not self._is_batched:
            return [task.index]
        return list(task.index) if type(task.index) in (list, tuple, range, np.ndarray, torch.Tensor) else []

    def _ask(self, planned: _Planned, start: int) -> None:
        for place in range(start, len(planned.indices)):
            paths = self._guesses.of(planned.indices[place]) if self._guesses.are_trusted else ()
            if paths != planned.asked[place]:
                self._stats.guesses += len(set(paths).difference(planned.asked[place]))
                planned.asked[place] = paths
                with contextlib.suppress(UnicodeError):
                    files = [(os.fsencode(path), not self._is_cached(path)) for path in paths]
                    self._fetcher.ask(planned.first + place, files)

    def watch(self, place: int, count: int = 1) -> FilesAhead:
        """A context in which the dataset reads this many samples of the batch."""
        self._place, self._count = place, count
        return self

    def __enter__(self) -> None:
        if self._fetcher is None:
            self._clocks = times_slept(), time.perf_counter() - time.thread_time()
        else:
            self._fetcher.reach(self._planned[0].first + self._place)
            self._opened = _opens.start()

    def __exit__(self, failure: type | None, *_: object) -> None:
        if self._fetcher is None:
            self._timed(self._place, self._count)
            return
        paths = _opens.stop(self._opened)
        if failure is None:
            self._watched(self._place, self._count, paths)

    def _timed(self, place: int, count: int) -> None:
        self._to_time -= 1
        sleeps, idle = self._clocks
        wait = (time.perf_counter() - time.thread_time() - idle) / max(count, 1)
        if wait > _SLOW and times_slept() != sleeps:
            self._turn_on(wait)
            self.plan(place + count - 1)

    def _watched(self, place: int, count: int, paths: list[str]) -> None:
        planned, stats = self._planned[0], self._stats
        asked = [path for guess in planned.asked[place : place + count] for path in guess]
        stats.files += len(paths)
        self._tally.asked += len(asked)
        stats.right_guesses += sum(map(set(paths).__contains__, asked))
        each, odd = divmod(len(paths), max(count, 1))  # Of samples that are read together, in the order of opening.
        has_changed = False
        for at, index in enumerate([] if odd else planned.indices[place : place + count]):
            has_changed |= self._guesses.correct(index, paths[each * at : each * (at + 1)])
        if has_changed:
            self.plan(place + count - 1)
