"""A DataLoader over a map-style dataset."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Subset

from .._errors import WarnOnce, is_out_of_resources
from .._machine import size_text
from .._options import Options
from .._seeding import OwnDraws, set_epoch_seed
from .._torch_private import is_streamed
from ..datasets.known import inherits
from ..epochs.order import Order, Sampled
from ..epochs.samplers import covers_dataset, is_shuffled, length_of, stock_sampler
from ..epochs.schedule import Epoch, Task
from ..images import ImageSetup
from ..monitor.stats import BatchStats
from ..transport.stream import NOTHING
from ..transport.writer import Room
from .ahead.files import FilesAhead
from .base import Reader, Source, is_plain_loader
from .replace import Replacements
from .samples import SampleReader

_HUGE = 20_000_000  # Samples, at which torch's shuffle takes seconds and a gigabyte.


class MapSource(Source):
    description = "sample by sample"
    takes_over = needs_ring = True
    is_by_sample = knows_coming_samples = True

    @staticmethod
    def accepts(loader: Any, options: Options) -> bool:
        return is_plain_loader(loader) and not is_streamed(loader)

    def check(self) -> None:
        loader = self.loader
        if self.options.cache is not None and loader.batch_sampler is None and stock_sampler(loader) is not None:
            raise ValueError("cache= reads images one at a time; give the batch sampler as batch_sampler=")

    def order(self) -> Order:
        return Sampled(self.loader)

    def reader(self, images: ImageSetup) -> Reader:
        return MapReader(self.loader, images)

    def worker_settings(self) -> list[Any]:
        loader = self.loader
        spares = Replacements(loader).spares if self.options.on_error == "replace" else None
        return [*super().worker_settings(), length_of(loader.dataset), covers_dataset(loader), repr(spares)]

    def before_epoch(self, warn: WarnOnce) -> None:
        super().before_epoch(warn)
        loader = self.loader
        if self.options.seed is None and is_shuffled(stock_sampler(loader)) and len(loader.dataset) >= _HUGE:
            size = len(loader.dataset)
            warn(
                "shuffle",
                f"keeping torch's order means shuffling all {size:,} indices before each epoch's first batch, in "
                f"{size_text(8 * size)} or more. With seed= the shuffle takes no time and no memory.",
            )


class _Stopped(Exception):
    """Carries a dataset's StopIteration, which ends the epoch under torch, out of a generator."""


class MapReader(SampleReader):
    _way_past_a_bad_file = 'Pass on_error="replace" to go on without it.'

    def __init__(self, loader: DataLoader[Any], images: ImageSetup) -> None:
        super().__init__(loader, images)
        self._replacements = Replacements(loader) if images.options.on_error == "replace" else None
        self._serial = -1

    def start(self, worker: int | None = None, before_sample: Callable[[int], None] | None = None) -> None:
        super().start(worker, before_sample)
        self._ahead = self.seen_files and FilesAhead(
            self.dataset, self.seen_files, self.coming, self._loading.is_cached, is_batched=self._is_batched
        )
        self._indexed = self._loading.indexed(self.dataset, self._ahead.watched if self._ahead else iter)

    def _watch(self, place: int, count: int = 1) -> contextlib.AbstractContextManager[None]:
        return self._ahead.watch(place, count) if self._ahead and self._ahead.is_watching else NOTHING

    def read(self, task: Task, stats: BatchStats, writer: Room | None) -> Any:
        self._announce(task.epoch)
        self._loading.finish_where(task.host_kinds)
        if self._ahead:
            self._ahead.start_batch(task, stats)
        with (
            self._batch_draws(task.epoch, task.epoch.key, task.number) as augment,
            self._loading.recording(stats, self._stack, needs_stack=self._needs_stack),
        ):
            batch = self._whole_batch(task, stats) if self.makes_new_tensors else None
            batch = self._collated(task, stats, writer, augment) if batch is None else batch
        if self._ahead:  # The next files come while this batch is decoded.
            self._ahead.plan()
        return batch

    def _announce(self, epoch: Epoch) -> None:
        """A worker's copy of the dataset hears of the epoch as the main process's did."""
        is_new, self._serial = epoch.serial != self._serial, epoch.serial
        if is_new and epoch.announce and self.worker is not None and hasattr(self.dataset, "set_epoch"):
            with self._draws(epoch, set_epoch_seed(epoch.key)):
                self.dataset.set_epoch(epoch.number)

    def _whole_batch(self, task: Task, stats: BatchStats) -> Any:
        started, itemised = time.perf_counter(), stats.itemised()
        batch = self._loading.whole_batch(task.index)
        if batch is not None:
            stats.samples = len(task.index)
            stats.transform += time.perf_counter() - started - (stats.itemised() - itemised)
        return batch

    def _data(self, task: Task, stats: BatchStats, augment: OwnDraws | None) -> Any:
        if self._is_batched and _reads_in_bulk(self._indexed):
            try:
                with self._watch(0, len(task.index)):
                    samples = self._indexed.__getitems__(task.index)
            except Exception as error:
                if self._replacements is None:
                    raise self._named(error) from error.__cause__
            else:
                stats.samples = len(task.index)
                return samples if augment is None else self._augmented(list(samples), augment)
        try:
            return super()._data(task, stats, augment)
        except _Stopped as stopped:
            raise stopped.__cause__ or stopped from None

    def _samples(self, task: Task, stats: BatchStats) -> Iterator[Any]:
        indices, ahead = list(task.index) if self._is_batched else [task.index], self._ahead
        for place, index in enumerate(indices):
            if self._before_sample is not None:
                self._before_sample(place)
            try:
                if ahead and ahead.is_watching:  # Apart, since a context costs a quick sample a tenth of its time.
                    with ahead.watch(place):
                        sample = self._indexed[index]
                else:
                    sample = self._indexed[index]
            except StopIteration as error:
                raise _Stopped from error
            except Exception as error:
                if self._replacements is None or (isinstance(error, OSError) and is_out_of_resources(error)):
                    raise self._named(error, index) from error.__cause__
                sample = self._replaced(task, indices, place, self._named(error, index), stats)
            finally:
                self._loading.end_sample()
            yield sample

    def _replaced(self, task: Task, indices: list[Any], place: int, error: Exception, stats: BatchStats) -> Any:
        assert self._replacements is not None
        stats.failures.append((str(indices[place]), f"{type(error).__name__}: {error}"))
        others = self._replacements.candidates(task, indices, place)
        for other in others:
            with contextlib.suppress(Exception):
                return self._indexed[other]
        raise RuntimeError(
            f"sample {indices[place]} failed, and so did all {len(others)} that were tried in its place. "
            f"Check that the data is still there. {stats.failures[-1][1]}"
        ) from error


def _reads_in_bulk(dataset: Any) -> bool:
    """Subset always has __getitems__, but it is only a loop unless what it wraps has one too."""
    while inherits(dataset, Subset):
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))
