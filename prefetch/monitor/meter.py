"""The counters that are always on. They cost a few additions a batch, and hold bounded memory."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from .stats import TRACED_BATCHES, BatchStats, Span

_NAMED_FAILURES = 1000


class Meter:
    def __init__(self) -> None:
        self.total = BatchStats()
        self.batches = 0
        self.workers = 0
        self.busy = 0.0  # Making batches, summed over the workers.
        self.restarts = 0
        self.failed = 0
        self.failures: dict[str, str] = {}
        # These two leave out the wait for each epoch's first batch.
        self.wall = 0.0
        self.waited = 0.0
        self.first_start: float | None = None
        self.later_starts = 0.0
        self.epoch_starts: deque[float] = deque(maxlen=100)
        self.last = BatchStats()
        self._in_iter = 0.0
        self._returned = 0.0
        self._seen: Any = None
        self._recent: deque[tuple[float, float, int | None, float, float, bool]] = deque(maxlen=TRACED_BATCHES)

    @property
    def in_next(self) -> float:
        """The seconds that the caller spent inside iter() and next(), but for the first start."""
        return self.waited + self.later_starts

    def begin(self, seconds: float, workers: int) -> None:
        self._in_iter, self._returned, self.workers = seconds, 0.0, workers

    def add(self, stats: BatchStats, batches: int, arrived: float, is_first: bool) -> None:
        now = time.perf_counter()
        if self._returned:
            self.wall += now - self._returned
            self.waited += now - arrived
        else:
            self._add_start(self._in_iter + now - arrived)
        self._returned = now
        self.last = stats
        self.batches += batches
        self.restarts += stats.restarts
        total = self.total
        self._recent.append((arrived, now, stats.worker, stats.started, stats.finished, is_first))
        self.busy += stats.finished - stats.started
        total.samples += stats.samples
        total.dataset += stats.dataset
        total.collate += stats.collate
        total.cpu += stats.cpu
        total.queued += stats.queued
        if stats.files or stats.decoders:
            self._add_files(stats)
        if stats.transforms or stats.decoders or stats.failures:
            self.add_images(stats)

    def _add_files(self, stats: BatchStats) -> None:
        total = self.total
        total.blocked += stats.blocked
        total.guesses += stats.guesses
        total.right_guesses += stats.right_guesses

    def add_images(self, stats: BatchStats) -> None:
        total = self.total
        total.read += stats.read
        total.decode += stats.decode
        total.transform += stats.transform
        total.decoders |= stats.decoders
        total.decodes_windows |= stats.decodes_windows
        total.can_cache |= stats.can_cache
        if stats.transforms != self._seen:
            self._seen = stats.transforms
            for name, placements in stats.transforms.items():
                total.transforms.setdefault(name, set()).update(placements)
        self.failed += len(stats.failures)
        for sample, message in stats.failures:
            if len(self.failures) < _NAMED_FAILURES:
                self.failures[sample] = message

    def _add_start(self, seconds: float) -> None:
        self.epoch_starts.append(seconds)
        if self.first_start is None:  # Compiling and the like, which a long run does not feel.
            self.first_start = seconds
        else:
            self.later_starts += seconds

    def end(self, arrived: float) -> None:
        if self._returned:
            self.wall += arrived - self._returned

    def spans(self) -> list[Span]:
        spans, returned = [], 0.0
        for arrived, now, worker, started, finished, is_first in self._recent:
            if returned and not is_first:
                spans.append(Span("caller", "step", returned, arrived))
            spans.append(Span("caller", "next()", arrived, now))
            if finished:
                spans.append(
                    Span("caller: loading" if worker is None else f"worker {worker}", "batch", started, finished)
                )
            returned = now
        return spans
