"""`on_error="replace"`: which samples may take a failed one's place, and when to give up."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from typing import Any

from torch.utils.data import DataLoader

from .._errors import WarnOnce
from .._seeding import OwnDraws, batch_seed, key_of
from ..epochs.order import Sampled
from ..epochs.samplers import covers_dataset
from ..epochs.schedule import Task
from ..monitor.stats import BatchStats

_TRIES = 16
# Giving up comes when, of about the last _WINDOW samples, more than _MOST_FAILING distinct ones
# failed. A few bad files in a tiny dataset do not count as that.
_WINDOW, _MOST_FAILING, _ALWAYS_ALLOWED = 1000, 0.1, 10


class Replacements:
    """A replacement never comes from outside the sampler, which may be keeping samples back for validation."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._size = len(loader.dataset) if covers_dataset(loader) else 0  # type: ignore[arg-type]
        self.spares: list[Any] = []  # For a batch that has no good sample of its own.
        if not self._size:
            with OwnDraws(0, once=True), contextlib.suppress(Exception):  # A sampler's error comes in its own turn.
                tasks = itertools.islice(Sampled(loader).rehearsed(0, 0, 0) or (), _TRIES)
                batches = (index if loader.batch_sampler is not None else [index] for index, _ in tasks)
                self.spares = list(itertools.islice(itertools.chain.from_iterable(batches), _TRIES))

    def candidates(self, task: Task, indices: list[Any], place: int) -> list[Any]:
        if self._size:
            seed = batch_seed(task.epoch.key, task.number) if task.epoch.repeatable else 0
            return [key_of(seed, int(indices[place]), turn) % self._size for turn in range(_TRIES)]
        turn = task.number % max(len(self.spares), 1)
        return (indices[place + 1 :] + indices[:place] + self.spares[turn:] + self.spares[:turn])[:_TRIES]


class FailureLimit:
    """Runs in the main process, which sees every worker's failures."""

    def __init__(self) -> None:
        self._window: deque[tuple[int, list[str]]] = deque()
        self._samples = 0

    def count(self, stats: BatchStats, warn: WarnOnce) -> None:
        failures = stats.failures
        self._window.append((stats.samples, [sample for sample, _ in failures]))
        self._samples += stats.samples
        while self._samples - self._window[0][0] >= _WINDOW:
            self._samples -= self._window.popleft()[0]
        if not failures:
            return
        failing = len({sample for _, failed in self._window for sample in failed})
        if failing > max(_ALWAYS_ALLOWED, _MOST_FAILING * self._samples):
            raise RuntimeError(
                f"{failing} of the last {self._samples} samples failed, which is over the {_MOST_FAILING:.0%} that "
                f'on_error="replace" allows. Check that the data is still there. The last: {failures[-1][1]}'
            )
        warn("replaced", f"sample {failures[0][0]} was replaced; report() names all such. {failures[0][1]}")
