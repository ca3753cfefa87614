"""All that a reader needs from this package while it reads samples and collates them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ..monitor.stats import BatchStats
from .cache import kept
from .cache.batches import CachedBatches
from .cache.reader import CacheReader
from .cache.stock import Stock, is_stock
from .decode.files import Files
from .record import hooks
from .record.active import state
from .record.augment import Augment
from .record.recorder import Recorder, Stack
from .setup import ImageSetup

__all__ = ["ImageLoading", "Stack"]

_NO_HOOKS: contextlib.AbstractContextManager[None] = contextlib.nullcontext()


class ImageLoading:
    def __init__(self, setup: ImageSetup) -> None:
        options = setup.options
        self._setup = setup
        self._augment = None if options.augment is None else Augment(options.augment)
        may_rest = self._augment is None and setup.cache is None and options.offload is not True
        self._recorder = Recorder(off=setup.no_offload, exact=setup.exact, may_rest=may_rest)
        self._files = self._recorder.files = Files(self._recorder, lazy=setup.records, on_gpu=setup.decodes_on_gpu)
        if setup.cache is not None and options.cache is not None:
            self._files.cache = CacheReader(setup.cache, options.cache.max_side)
        self._whole_batches: CachedBatches | None = None

    def through_cache(self, dataset: Any) -> Any:
        """What to index in the dataset's place."""
        cache = self._files.cache
        if cache is None or not is_stock(dataset):
            return dataset
        cache.has_only_photos = True
        stock = Stock(dataset, cache)
        if self._augment is None and not self._setup.no_offload:
            self._whole_batches = CachedBatches(stock, self._setup.takes_in_bulk)
        return stock

    def whole_batch(self, indices: Sequence[int], stats: BatchStats) -> Any:
        """What default_collate would make of these samples, if there is a quicker way to it, else None."""
        return self._whole_batches and self._whole_batches.make(indices, stats)

    @contextlib.contextmanager
    def recording(self, stats: BatchStats, stack: Stack) -> Iterator[None]:
        """The hooks are in place, for this thread, while one batch is read and collated."""
        recorder, outer = self._recorder, state.recorder
        recorder.start_batch(stats)
        kept.start_batch()
        if self._files.cache is not None:
            self._files.cache.stats = stats
        watching = hooks.WATCHING if recorder.has_seen_images or not recorder.rests else _NO_HOOKS
        recording = hooks.RECORDING if self._setup.records and not recorder.rests else _NO_HOOKS
        with hooks.COLLATING, watching, recording:
            recorder.stack, recorder.is_reading, state.recorder = stack, True, recorder
            try:
                yield
            finally:
                recorder.is_reading, state.recorder = False, outer

    def end_sample(self) -> None:
        self._recorder.end_sample()

    def augment_sample(self, sample: Any) -> Any:
        assert self._augment is not None
        return self._augment.sample(sample, self._recorder)

    def augment_batch(self, batch: Any) -> Any:
        assert self._augment is not None
        return self._augment.batch(batch, self._recorder)

    def path_of(self, error: BaseException) -> str | None:
        """The image file that this error is about, if it is about one."""
        return self._files.path_of(error)
