"""Makes one batch from a task, as torch's fetchers do, with our hooks in place."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from .._errors import decode_error
from .._seeding import OwnDraws, batch_seed, key_of, seed_globals
from ..epochs.schedule import Task
from ..images.loading import ImageLoading
from ..images.setup import ImageSetup
from ..monitor.stats import BatchStats
from ..readers.kinds import Kind
from ..readers.table import Table
from ..transport.packing import is_plain
from ..transport.writer import Writer

# With augment=, this many samples are read and then augmented: few enough to hold at full size,
# and enough to make changing the generators cheap.
_CHUNK = 16
_REPLACEMENT_TRIES = 16


class Exhausted(Exception):
    """This worker's stream has ended."""


@dataclass(frozen=True)
class Job:
    """All that a worker needs to make batches."""

    kind: Kind
    images: ImageSetup
    dataset: Any  # For Kind.OPAQUE, the iterable itself.
    collate_fn: Any = None
    batched: bool = False  # torch's "automatic batching".
    drop_last: bool = False
    seeded: bool = False
    replace: bool = False
    samples_all: bool = False  # The sampler is torch's own, over the whole dataset.
    gathers: bool = False  # The dataset is a Table.
    is_sequential: bool = False


def _stack_anywhere(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """In a worker torch would allocate shared memory."""
    first = tensors[0]
    alike = all(isinstance(tensor, torch.Tensor) and tensor.dtype == first.dtype for tensor in tensors)
    return torch.stack(tuple(tensors)) if alike and is_plain(first) else None


class Fetcher:
    def __init__(
        self, job: Job, worker: int | None, generators: Sequence[torch.Generator] = (), table: Table | None = None
    ) -> None:
        """`worker` is None in the main process, whose generators, and these, must be left alone."""
        self.job = job
        self.table = (table or Table(job.dataset)) if job.gathers else None
        if self.table is not None and not job.is_sequential:
            self.table.expect_random_reads()
        self.before_sample: Callable[[int], None] = lambda place: None
        self._worker = worker
        self._generators = generators
        self._images = ImageLoading(job.images)
        self._dataset = self._images.through_cache(job.dataset)
        self._augments = job.images.options.augment is not None
        self._slot: Writer | None = None
        self._serial = -1
        self._stream: Iterator[Any] | None = None
        self._made = 0  # Batches of this pass over a stream.

    def fetch(self, task: Task, stats: BatchStats, writer: Writer | None) -> Any:
        """The default collate stacks straight into the `writer`'s slot."""
        job = self.job
        self._stats = stats
        if self.table is not None:
            self._enter_epoch(task)
            stats.samples = len(task.index)
            return self.table.gather(task.index, trusted=job.samples_all)
        if job.kind is Kind.MAP:
            key, number = task.epoch.key, task.number
        else:
            self._made = self._made + 1 if task.epoch.serial == self._serial else 0
            key, number = key_of(task.epoch.key, self._worker or 0), self._made
        augment_draws = None
        if self._augments:
            augment_draws = OwnDraws(batch_seed(key_of("augment", key), number))
        with self._draws(batch_seed(key, number)):
            if job.kind is Kind.OPAQUE:
                self._enter_epoch(task)
                batch = self._next_of_stream()
                if augment_draws is None:
                    return batch
            with self._images.recording(stats, self._stack):
                if job.kind is not Kind.OPAQUE:
                    self._enter_epoch(task)
                    batch = self._collated(task, augment_draws, writer)
                if augment_draws is not None and not job.batched:
                    with augment_draws:
                        batch = self._images.augment_batch(batch)
                self._images.end_sample()
                return batch

    def _draws(self, seed: int) -> contextlib.AbstractContextManager[None]:
        if self.job.seeded and self._worker is None:
            return OwnDraws(seed, self._generators, once=True)
        if self.job.seeded:
            seed_globals(seed)
        return contextlib.nullcontext()

    def open_stream(self, serial: int) -> None:
        """Without seed=, a stream's __iter__ runs at iter(), as it does unwrapped."""
        self._serial, self._made = serial, -1
        self._stream = iter(self.job.dataset)

    def _enter_epoch(self, task: Task) -> None:
        if task.epoch.serial == self._serial:
            return
        self._serial, self._stream = task.epoch.serial, None
        if task.epoch.announce and hasattr(self.job.dataset, "set_epoch"):
            self.job.dataset.set_epoch(task.epoch.number)
        if self.job.kind is not Kind.MAP:
            self._stream = iter(self.job.dataset)

    def _next_of_stream(self) -> Any:
        item = self if self._stream is None else next(self._stream, self)
        if item is self:
            self._stream = None
            raise Exhausted
        return item

    def _collated(self, task: Task, augment_draws: OwnDraws | None, writer: Writer | None) -> Any:
        job, stats = self.job, self._stats
        started, itemised = time.perf_counter(), stats.itemised()
        is_plain = job.batched and job.collate_fn is default_collate
        batch = self._images.whole_batch(task.index, stats) if is_plain else None
        if batch is not None:
            stats.samples = len(task.index)
            stats.transform += time.perf_counter() - started - (stats.itemised() - itemised)
            return batch
        data = self._read(task, augment_draws)
        read = time.perf_counter()
        stats.dataset += read - started - (stats.itemised() - itemised)
        itemised = stats.itemised()
        # Another collate_fn might keep what it stacked, and the slot will be used again.
        self._slot = writer if job.collate_fn is default_collate else None
        try:
            return job.collate_fn(data)
        finally:
            self._slot = None
            stats.collate += time.perf_counter() - read - (stats.itemised() - itemised)

    def _stack(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        first = tensors[0]
        if self._slot is not None and is_plain(first) and first.is_cpu and first.numel():
            kind = first.dtype
            if all(
                type(tensor) is torch.Tensor and tensor.dtype == kind and not tensor.requires_grad for tensor in tensors
            ):
                return self._slot.stack(tensors)
        return _stack_anywhere(tensors)

    def _read(self, task: Task, augment_draws: OwnDraws | None) -> Any:
        job, stats = self.job, self._stats
        if not job.batched:
            stats.samples = 1
            return self._sample(task, 0, task.index) if job.kind is Kind.MAP else self._streamed(0)
        if job.kind is Kind.MAP and _reads_in_bulk(self._dataset):
            stats.samples = len(task.index)
            samples = self._bulk(task)
            return samples if augment_draws is None else self._augmented(list(samples), augment_draws)
        samples, fresh = [], []
        for place, index in enumerate(task.index if job.kind is Kind.MAP else range(task.index)):
            try:
                fresh.append(self._sample(task, place, index) if job.kind is Kind.MAP else self._streamed(place))
            except Exhausted:
                if place == 0 or job.drop_last:
                    raise
                break
            if augment_draws is not None and len(fresh) == _CHUNK:
                samples += self._augmented(fresh, augment_draws)
                fresh = []
        samples += fresh if augment_draws is None else self._augmented(fresh, augment_draws)
        stats.samples = len(samples)
        return samples

    def _augmented(self, samples: list[Any], draws: OwnDraws) -> list[Any]:
        with draws:
            return [self._images.augment_sample(sample) for sample in samples]

    def _bulk(self, task: Task) -> Any:
        try:
            return self._dataset.__getitems__(task.index)
        except Exception as error:
            if not self.job.replace:
                raise self._renamed(error, None) from error.__cause__
        return [self._sample(task, place, index) for place, index in enumerate(task.index)]

    def _streamed(self, place: int) -> Any:
        self.before_sample(place)
        try:
            return self._next_of_stream()
        except Exception as error:
            raise self._renamed(error, None) from error.__cause__
        finally:
            self._images.end_sample()

    def _sample(self, task: Task, place: int, index: Any) -> Any:
        self.before_sample(place)
        try:
            return self._dataset[index]
        except Exception as error:
            failure = self._renamed(error, index)
            if not self.job.replace:
                raise failure from error.__cause__
        finally:
            self._images.end_sample()
        return self._replacement(task, place, index, failure)

    def _replacement(self, task: Task, place: int, index: Any, failure: Exception) -> Any:
        failures = self._stats.failures
        failures.append((str(index), f"{type(failure).__name__}: {failure}"))
        if self.job.samples_all:
            seed = batch_seed(task.epoch.key, task.number) if self.job.seeded else 0
            others = [key_of(seed, int(index), turn) % len(self.job.dataset) for turn in range(_REPLACEMENT_TRIES)]
        else:  # Any other sample might be one that the sampler keeps back for validation.
            batch = list(task.index) if self.job.batched else []
            others = (batch[place + 1 :] + batch[:place])[:_REPLACEMENT_TRIES]
        for other in others:
            with contextlib.suppress(Exception):
                return self._dataset[other]
        raise RuntimeError(
            f"sample {index} failed, and so did all {len(others)} that were tried in its place. "
            f"Check that the data is still there. {failures[-1][1]}"
        ) from failure

    def _renamed(self, error: Exception, index: Any) -> Exception:
        path = self._images.path_of(error)
        if path is None or isinstance(error, MemoryError):
            return error
        sample = "" if index is None else f" (sample {index})"
        way = 'Pass on_error="replace" to go on without it.' if self.job.kind is Kind.MAP else "Mend or remove it."
        return decode_error(type(error), f"{path}{sample} cannot be read: {error}. {way}")


def _reads_in_bulk(dataset: Any) -> bool:
    """Subset always has __getitems__, but it is only a loop unless what it wraps has one too."""
    while type(dataset) is torch.utils.data.Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))
