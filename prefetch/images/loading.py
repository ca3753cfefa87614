"""All that a reader needs from this package while it reads samples and collates them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ..monitor.stats import BatchStats
from .record import hooks
from .record.augment import Augment
from .record.pauses import Pauses
from .record.recorder import Recorder, Settings, Stack, active
from .record.torchvision.datasets import KnownDataset, is_known
from .record.torchvision.whole_batches import WholeBatches
from .run.device import DIFFERS
from .setup import ImageSetup
from .sources.cache.reader import CacheReader
from .sources.files import Files

_NO_HOOKS: contextlib.AbstractContextManager[None] = contextlib.nullcontext()


class ImageLoading:
    def __init__(self, setup: ImageSetup) -> None:
        options = setup.options
        self._setup = setup
        self._augment = None if options.augment is None else Augment(options.augment)
        cache = (
            None if setup.cache is None or options.cache is None else CacheReader(setup.cache, options.cache.max_side)
        )
        self._files = Files(lazy=setup.records, on_gpu=setup.decodes_on_gpu, cache=cache)
        settings = Settings(setup.no_offload, setup.exact, setup.exact, hooks.TENSOR_RULES, setup.draws)
        self._recorder = Recorder(settings, self._files)
        self._pauses = Pauses(is_allowed=self._augment is None and cache is None and options.offload is not True)
        self._whole_batches: WholeBatches | None = None

    def through_cache(self, dataset: Any) -> Any:
        """What to index in the dataset's place."""
        cache = self._files.cache
        if cache is None or not is_known(dataset):
            return dataset
        cache.has_only_photos = True
        known = KnownDataset(dataset, cache)
        if self._augment is None and not self._setup.no_offload:
            self._whole_batches = WholeBatches(known, self._setup.draws, self._setup.backend.needs_no_calls)
        return known

    def whole_batch(self, indices: Sequence[int]) -> Any:
        """What default_collate would make of these samples, if there is a quicker way to it, else None."""
        return self._whole_batches.make(indices) if self._whole_batches and self._recorder.records else None

    @contextlib.contextmanager
    def recording(self, stats: BatchStats, stack: Stack) -> Iterator[None]:
        """The hooks are in place, for this thread, while one batch is read and collated."""
        if not self._setup.backend.is_on:
            self._recorder.stop(DIFFERS)
            stats.kept_exact = True
        is_paused = self._pauses.is_due(self._recorder.stats)
        watching = hooks.WATCHING if self._pauses.has_seen_images or not is_paused else _NO_HOOKS
        recording = hooks.RECORDING if self._setup.records and not is_paused else _NO_HOOKS
        self._recorder.start_batch(stats, stack, is_paused=is_paused)
        with hooks.COLLATING, watching, recording:
            outer, active.value = active.value, self._recorder
            try:
                yield
            finally:
                active.value = outer
                self._files.end_batch()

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
