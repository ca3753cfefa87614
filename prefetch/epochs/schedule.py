"""The tasks of one epoch, and with `seed=` of the next."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

# Yields (index, batches): what to give the dataset, and how many batches that is.
Indices = Iterator[tuple[Any, int]]

_passes = itertools.count()


class Epoch(NamedTuple):
    number: int
    key: int  # The root of the epoch's seeds.
    start: int  # The first batch to deliver.
    announce: bool  # Whether the dataset is to hear of it through set_epoch.
    serial: int  # Tells apart two passes over the same epoch.

    @staticmethod
    def new(number: int, key: int, start: int, announce: bool) -> Epoch:
        return Epoch(number, key, start, announce, next(_passes))


class Task(NamedTuple):
    epoch: Epoch
    number: int
    index: Any
    batches: int  # 0 marks the end of the epoch.


class Schedule:
    def __init__(
        self, epoch: Epoch, indices: Indices, following: Callable[[int], tuple[Epoch, Indices]] | None
    ) -> None:
        self._following = following
        self._last = epoch.number + 1  # Reading further ahead would gain nothing.
        self._open(epoch, indices)

    def _open(self, epoch: Epoch, indices: Indices) -> None:
        self.epoch = epoch
        self._indices: Indices | None = indices
        self._number = epoch.start

    @property
    def is_open(self) -> bool:
        return self._indices is not None

    def pull(self) -> Task | None:
        if self._indices is None:
            if self._following is None or self.epoch.number >= self._last:
                return None
            self._open(*self._following(self.epoch.number + 1))
        for index, batches in self._indices or ():
            self._number += batches
            return Task(self.epoch, self._number - batches, index, batches)
        return self.end_epoch()

    def end_epoch(self) -> Task:
        """Called from outside for a stream, whose end only its reader can see."""
        self._indices = None
        return Task(self.epoch, self._number, None, 0)

    def epoch_delivered(self) -> None:
        self._last += 1
