"""The tasks of one epoch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

# Yields (index, batches): what to give the dataset, and how many batches that is.
Indices = Iterator[tuple[Any, int]]

# Tells the images of a batch from its masks: a tensor's dtype, and its number of dimensions.
Kind = tuple[torch.dtype, int]

_serials = itertools.count()


class Epoch(NamedTuple):
    number: int
    key: int  # The root of the epoch's seeds.
    start: int  # The first batch to deliver.
    announce: bool  # Whether the dataset is to hear of it through set_epoch.
    # Whether each batch draws from generators of its own. Then it can be made early, again, or not at all.
    repeatable: bool
    serial: int  # Tells apart two passes over the same epoch.

    @staticmethod
    def new(number: int, key: int, start: int = 0, *, announce: bool, repeatable: bool) -> Epoch:
        return Epoch(number, key, start, announce, repeatable, next(_serials))


class Task(NamedTuple):
    """What to load for one batch, or for a group of small ones."""

    epoch: Epoch
    number: int
    index: Any
    batches: int  # 0 marks the end of the epoch.
    error: Exception | None = None  # What the sampler raised in place of an index.
    # For transport/following.py: if the GPU is to finish this batch's tensors, the kinds that it is not to.
    host_kinds: frozenset[Kind] | None = None

    @property
    def is_work(self) -> bool:
        return self.batches > 0 and self.error is None


class Schedule:
    def __init__(self, epoch: Epoch, indices: Indices, worker_seed: int) -> None:
        self.epoch = epoch
        self.worker_seed = worker_seed
        # Gives what the next epoch will probably be, without touching the user's objects.
        self.guess_next: Callable[[], Schedule | None] = lambda: None
        self.host_kinds: Callable[[], frozenset[Kind] | None] = lambda: None
        self._indices: Indices | None = indices
        self._number = epoch.start
        self._streamed = 0

    @property
    def is_open(self) -> bool:
        return self._indices is not None

    def pull(self) -> Task | None:
        """The next task, then the end of the epoch, then None."""
        if self._indices is None:
            return None
        try:
            index, batches = next(self._indices)
        except StopIteration:
            return self.end()
        except Exception as error:  # It waits for its turn, so that the batches before it are delivered.
            return Task(self.epoch, self._number, None, 1, error)
        self._number += batches
        return Task(self.epoch, self._number - batches, index, batches, None, self.host_kinds())

    def pull_aside(self) -> Task | None:
        """The next task that is work, for somebody who will not do it. The end of the epoch is left for pull()."""
        found = None if self._indices is None else next(self._indices, None)
        return found and Task(self.epoch, self._number, *found)

    def end(self) -> Task:
        """Called from outside for a stream, whose end only its reader can see."""
        self._indices = None
        return Task(self.epoch, self._number, None, 0)

    def number_streamed(self, task: Task) -> Task | None:
        """A stream's batch with its place in the epoch, or None if a resumed run has had it."""
        self._streamed += 1
        return task._replace(number=self._streamed - 1) if self._streamed > self.epoch.start else None
