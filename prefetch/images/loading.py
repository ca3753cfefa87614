"""All that a reader needs from this package while it reads samples and collates them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..monitor.stats import BatchStats
from .cache.batches import CachedBatches
from .cache.reader import Cached
from .decode.files import Files
from .record.augment import Augment
from .record.hook import Hooked
from .record.recorder import Recorder
from .setup import ImageSetup

# Stacks real tensors for default_collate, or gives None to leave them to torch.
Stack = Callable[[Sequence[torch.Tensor]], torch.Tensor | None]


class ImageLoading:
    def __init__(self, setup: ImageSetup) -> None:
        options = setup.options
        self._setup = setup
        self._augment = None if options.augment is None else Augment(options.augment)
        self._recorder = Recorder(off=setup.no_offload, keep_pil=self._augment is not None)
        self._files = Files(self._recorder, lazy=setup.records)
        self._whole_batches: CachedBatches | None = None

    def through_cache(self, dataset: Any) -> Any:
        """What to index in the dataset's place."""
        setup = self._setup
        if setup.cache is None:
            return dataset
        cached = Cached(dataset, setup.cache, setup.options.cache.max_side, self._files)
        if self._augment is None and not setup.no_offload:
            self._whole_batches = CachedBatches(cached)
        return cached

    def whole_batch(self, indices: Sequence[int], stats: BatchStats) -> Any:
        """What default_collate would make of these samples, if there is a quicker way to it, else None."""
        return self._whole_batches and self._whole_batches.make(indices, stats)

    def recording(self, stats: BatchStats, stack: Stack) -> contextlib.AbstractContextManager[None]:
        """The hooks are in place, for this thread, while one batch is read and collated."""
        self._recorder.stats = stats
        return Hooked(self._recorder, self._files.open, stack)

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
