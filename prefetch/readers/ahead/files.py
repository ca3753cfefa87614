"""Decides when files are read ahead, and hands the guesses to the threads of csrc/fetcher.h.

It sleeps until the dataset is seen to wait: the first samples of an epoch are timed, and after that whole batches.
Only then are the dataset's opens watched, so on a quick disk it costs next to nothing.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Container, Iterator, Sequence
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
from .verdict import SLOW, Verdict

THREADS = 16  # They sleep most of the time. Up to four times as many start if these fall behind.
MOST_BYTES, LARGEST_FILE = 256 << 20, 32 << 20
_TIMED_SAMPLES = 4
_FIRST_REST, _LONGEST_REST = 256, 16384  # Samples, after it was on in vain.
_CONTROL_EVERY = 6


@dataclass
class _Planned:
    task: Task
    indices: Sequence[Any]
    first: int  # The number by which the threads know its first sample.
    asked: list[tuple[str, ...]]
    left: Container[int]  # The places that get no help, for comparison.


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
        self._rest, self._next_rest = 0, _FIRST_REST
        self._counted = 0  # The places of this batch. They are gone through again if a whole batch fails.
        self._count = 1  # How many samples the dataset reads at once.

    @property
    def is_watching(self) -> bool:
        """Whether samples are to be read inside watch()."""
        return self._to_time > 0 or self._fetcher is not None

    def start_batch(self, task: Task, stats: BatchStats) -> None:
        last, self._stats, self._task, self._counted = self._stats, stats, task, 0
        if self._fetcher is not None:
            self._judge()
        elif self._rest > 0:
            self._rest -= last.samples
        elif last.blocked > SLOW * last.samples > 0:
            self._turn_on(last.blocked / last.samples)
        if self._fetcher is None and task.epoch.serial != self._epoch:
            self._to_time, self._rest = _TIMED_SAMPLES, 0
        self._epoch = task.epoch.serial
        self.plan()

    def _turn_on(self, wait: float) -> None:
        self._fetcher = core().Fetcher(THREADS, MOST_BYTES, LARGEST_FILE)
        self._planned: list[_Planned] = []
        self._numbered, self._to_time = 1, 0
        self._verdict = Verdict(wait)

    def _judge(self) -> None:
        fetched, _, fetching = self._fetcher.counts()
        if not self._verdict.goes_on(fetched, fetching):
            self._fetcher = None
            if self._verdict.has_waited:  # Or else it would start again at once.
                self._rest, self._next_rest = self._next_rest, min(4 * self._next_rest, _LONGEST_REST)

    def plan(self, after: int | None = None) -> None:
        """Asks for the files of the tasks that have come since. `after` a place in this batch, it guesses all again."""
        if self._fetcher is None:
            return
        known = {id(planned.task): planned for planned in self._planned}
        self._planned = []
        for task in (self._task, *self._coming()):
            if (planned := known.get(id(task))) is None:
                indices = self._indices_of(task)
                planned = _Planned(task, indices, self._numbered, [()] * len(indices), self._controls_in(len(indices)))
                self._numbered += len(indices)
            if after is not None or id(task) not in known:
                self._ask(planned, after + 1 if after is not None and task is self._task else 0)
            self._planned.append(planned)

    def _indices_of(self, task: Task) -> Sequence[Any]:
        """A batch sampler may also yield what can be gone through only once."""
        if not self._is_batched:
            return [task.index]
        return list(task.index) if type(task.index) in (list, tuple, range, np.ndarray, torch.Tensor) else []

    def _controls_in(self, size: int) -> Container[int]:
        if not self._verdict.wants_controls:
            return ()
        if self._count > 1:  # Only whole batches can be timed.
            return () if self._numbered // max(size, 1) % _CONTROL_EVERY else range(size)
        return range(-self._numbered % _CONTROL_EVERY, size, _CONTROL_EVERY)

    def _ask(self, planned: _Planned, start: int) -> None:
        for place in range(start, len(planned.indices)):
            is_helped = self._guesses.are_trusted and place not in planned.left
            paths = self._guesses.of(planned.indices[place]) if is_helped else ()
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

    def watched(self, items: Sequence[str]) -> Iterator[str]:
        """Each stands for one of the batch's samples, which is being read until the next is asked for."""
        place = 0
        while place < len(items) and self.is_watching:
            with self.watch(place):
                yield items[place]
            place += 1
        yield from items[place:]

    def __enter__(self) -> None:
        if self._fetcher is not None:
            self._fetcher.reach(self._planned[0].first + self._place)
        # A whole batch is too dear to spend on finding out that it waits.
        self._opened = _opens.start() if self._fetcher is not None or self._count > 1 else None
        self._clocks = times_slept(), time.perf_counter() - time.thread_time()

    def __exit__(self, failure: type | None, *_: object) -> None:
        (sleeps, idle), place, count = self._clocks, self._place, self._count
        wait = time.perf_counter() - time.thread_time() - idle if times_slept() != sleeps else 0.0
        paths = None if self._opened is None else _opens.stop(self._opened)
        if self._fetcher is None:
            self._to_time -= count
            if wait > SLOW * count > 0:
                self._turn_on(wait / count)
                self.plan(place + count - 1)
        if self._fetcher is not None and paths is not None and failure is None and place >= self._counted:
            self._counted = place + count
            self._watched(place, count, paths, wait)

    def _watched(self, place: int, count: int, paths: list[str], wait: float) -> None:
        planned, stats = self._planned[0], self._stats
        asked = [path for guess in planned.asked[place : place + count] for path in guess]
        stats.files += len(paths)
        stats.right_guesses += sum(map(set(paths).__contains__, asked))
        self._verdict.add(count, wait, has_files=bool(paths), is_aided=bool(asked))
        each, odd = divmod(len(paths), max(count, 1))  # Of samples that are read together, in the order of opening.
        has_changed = False
        for at, index in enumerate([] if odd else planned.indices[place : place + count]):
            has_changed |= self._guesses.correct(index, paths[each * at : each * (at + 1)])
        if has_changed:
            self.plan(place + count - 1)
