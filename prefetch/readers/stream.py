"""A DataLoader over an IterableDataset."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from .._errors import WarnOnce
from .._options import Options
from .._seeding import key_of
from .._torch_private import is_streamed, reported_length
from ..datasets.sharded import Sharded
from ..epochs.order import Order, Repeated
from ..epochs.schedule import Epoch, Task
from ..images import ImageSetup
from ..monitor.stats import BatchStats
from ..transport.writer import Room
from .base import Exhausted, Reader, Source, is_plain_loader
from .samples import SampleReader


class StreamSource(Source):
    description = "a stream"
    takes_over = needs_ring = True
    is_by_sample = True

    @staticmethod
    def accepts(loader: Any, options: Options) -> bool:
        return is_plain_loader(loader) and is_streamed(loader)

    def order(self) -> Order:
        return Repeated(self.loader.batch_size, worker_count=max(self.loader.num_workers, 1))

    def reader(self, images: ImageSetup) -> Reader:
        return StreamReader(self.loader, images)

    def before_epoch(self, warn: WarnOnce) -> None:
        super().before_epoch(warn)
        self._reported = reported_length(self.loader)
        if isinstance(self.loader.dataset, Sharded):
            self.loader.dataset._warn_of_uneven_ranks()

    def after_batch(self, delivered: int) -> None:
        if self._reported is not None and delivered > self._reported:  # It starts as torch's does, for filters.
            hint = " Each worker may be reading the whole stream: split it, as prefetch.Sharded does."
            warnings.warn(
                f"Length of IterableDataset {self.loader.dataset} was reported to be {self._reported}, but "
                f"{delivered} have been fetched.{hint if self.workers else ''}",
                stacklevel=4,
            )


class Cursor:
    """One process's place in a stream."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._items: Iterator[Any] | None = None
        self._serial = -1  # Of the pass that `_items` is for.
        self._counted = -1  # Of the pass that `_number` is for.
        self._number = 0

    def key_and_number(self, epoch: Epoch, worker: int | None) -> tuple[int, int]:
        """For the draws of the batch that is about to be read."""
        self._number, self._counted = self._number + 1 if epoch.serial == self._counted else 0, epoch.serial
        return key_of(epoch.key, worker or 0), self._number

    def enter(self, epoch: Epoch, *, announce: bool) -> None:
        if epoch.serial != self._serial:
            self._serial, self._items = epoch.serial, None
            if announce and hasattr(self._stream, "set_epoch"):
                self._stream.set_epoch(epoch.number)
            self._items = iter(self._stream)

    def next(self) -> Any:
        item = self if self._items is None else next(self._items, self)
        if item is self:
            self._items = None
            raise Exhausted
        return item


class StreamReader(SampleReader):
    is_stream = True

    def __init__(self, loader: DataLoader[Any], images: ImageSetup) -> None:
        super().__init__(loader, images)
        self._drop_last = loader.drop_last
        self._cursor = Cursor(self.dataset)

    def begin(self, epoch: Epoch) -> None:
        if not epoch.repeatable:  # Else __iter__ runs on the first batch's draws.
            self._cursor.enter(epoch, announce=False)

    def read(self, task: Task, stats: BatchStats, writer: Room | None) -> Any:
        epoch = task.epoch
        self._loading.finish_where(task.host_kinds)
        with (
            self._batch_draws(epoch, *self._cursor.key_and_number(epoch, self.worker)) as augment,
            self._loading.recording(stats, self._stack, needs_stack=self._needs_stack),
        ):
            self._cursor.enter(epoch, announce=epoch.announce)
            return self._collated(task, stats, writer, augment)

    def _samples(self, task: Task, stats: BatchStats) -> Iterator[Any]:
        for place in range(task.index if self._is_batched else 1):
            if self._before_sample is not None:
                self._before_sample(place)
            try:
                sample = self._cursor.next()
            except Exhausted:
                if place == 0 or self._drop_last:
                    raise
                return
            except Exception as error:
                raise self._named(error) from error.__cause__
            finally:
                self._loading.end_sample()
            yield sample
