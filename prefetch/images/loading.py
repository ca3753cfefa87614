"""All that a reader needs from this package while it reads samples and collates them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._patching import Hooks
from ..monitor.stats import BatchStats
from .record import hooks, timm
from .record.augment import Augment
from .record.pauses import Pauses
from .record.recorder import Recorder, Settings, Stack, active
from .record.tensor.padded_batches import NewBatches
from .record.torchvision.datasets import KnownDataset, Watched, has_arrays, is_known
from .record.torchvision.whole_batches import WholeBatches
from .run.device import DIFFERS
from .run.either import EitherBackend
from .setup import ImageSetup
from .sources.files import Files


class _Reading:
    """A class, since with small batches a generator's cost would show."""

    def __init__(self, recorder: Recorder, hooks: list[Hooks]) -> None:
        self._recorder, self._hooks = recorder, hooks

    def __enter__(self) -> None:
        for at, table in enumerate(self._hooks):
            try:
                table.__enter__()
            except BaseException:
                self._leave(at)
                raise
        self._outer, active.value = active.value, self._recorder

    def __exit__(self, *_: object) -> None:
        active.value = self._outer
        self._recorder.files.end_batch()
        self._leave(len(self._hooks))

    def _leave(self, count: int) -> None:
        for table in reversed(self._hooks[:count]):
            table.__exit__()


class ImageLoading:
    def __init__(self, setup: ImageSetup) -> None:
        options = setup.options
        self._setup = setup
        self._augment = None if options.augment is None else Augment(options.augment)
        cache, max_side = (setup.cache, options.cache.max_side) if options.cache else (None, None)
        if cache is not None:
            hooks.import_formats()
        if max_side is not None:  # A dataset may import its decoder late, and even its first image has to shrink.
            hooks.WATCHING.follow_imports()
        self._files = Files(lazy=setup.records, on_gpu=setup.decodes_on_gpu, cache=cache, max_side=max_side)
        settings = Settings(
            setup.no_offload,
            setup.exact,
            not setup.exact,
            setup.exact,
            options.offload is True,
            hooks.TENSOR_RULES,
            setup.draws,
        )
        self._recorder = Recorder(settings, self._files)
        self._pauses = Pauses(is_allowed=self._augment is None and cache is None and options.offload is not True)
        self._has_seen_images = False
        self._reaches_cache = True  # Whether this batch is finished where the cache keeps its pixels.
        self._whole_batches: WholeBatches | None = None

    def indexed(self, dataset: Any, watched: Watched) -> Any:
        """What to index in the dataset's place. It also finds out whether whole batches can be made at once."""
        cache = self._files.cache
        if not (has_arrays(dataset) if cache is None else is_known(dataset)):
            return dataset
        known = KnownDataset(dataset, cache, watched)
        if self._augment is None and not self._setup.no_offload:
            self._whole_batches = WholeBatches(known, self._setup.draws, self._setup.backend.needs_no_calls)
        if cache is None:
            return dataset
        cache.has_only_photos = True
        return known

    def is_cached(self, path: str) -> bool:
        return self._files.cache is not None and self._files.cache.keeper.has(path)

    def whole_batch(self, indices: Sequence[int]) -> Any:
        """What default_collate would make of these samples, if there is a quicker way to it, else None."""
        is_possible = self._recorder.records and self._reaches_cache
        return self._whole_batches.make(indices) if self._whole_batches and is_possible else None

    def finish_where(self, host_kinds: frozenset[tuple[torch.dtype, int]] | None) -> None:
        """Before recording(), with what the task says."""
        if isinstance(backend := self._setup.backend, EitherBackend):
            is_for_device = backend.start_batch(host_kinds)
            self._recorder.record_for(device=is_for_device)
            cache = self._setup.cache
            self._reaches_cache = cache is None or cache.on_host or (is_for_device and not host_kinds)

    def recording(self, stats: BatchStats, stack: Stack, *, needs_stack: bool = True) -> _Reading:
        """A context in which one batch is read and collated, with the hooks in place for this thread."""
        recorder, last = self._recorder, self._recorder.stats
        if not self._setup.backend.is_on:
            recorder.stop(DIFFERS)
            stats.kept_exact = True
        is_paused = self._pauses.start_batch()
        self._has_seen_images = self._has_seen_images or bool(last.transforms or last.decoders)
        wanted = [hooks.WATCHING] if self._has_seen_images or not is_paused else []
        if self._files.cache is not None:
            wanted.append(hooks.CACHING)
        if self._setup.records and not is_paused:
            wanted.append(hooks.RECORDING)
        if wanted or needs_stack:
            wanted.append(hooks.COLLATING)
        recorder.start_batch(stats, stack, is_paused=is_paused)
        return _Reading(recorder, wanted)

    def before_samples(self, dataset: Any, collate: Any) -> None:
        """Inside recording(), for a collate function of the user's."""
        self._recorder.batch.ends_in_collate = timm.last_transform(dataset, collate)

    def collated(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        recorder = self._recorder
        mode = NewBatches.for_samples_of(recorder) if recorder.records else None
        recorder.batch.is_collating = True
        try:
            with mode or contextlib.nullcontext():
                return collate(samples)
        finally:
            recorder.batch.is_collating = False

    def end_sample(self) -> None:
        if self._recorder.batch.is_paused and not self._recorder.living.has_new:
            return
        self._recorder.end_sample()
        if self._pauses.end_sample():
            self._recorder.pause()

    def augment_sample(self, sample: Any) -> Any:
        assert self._augment is not None
        return self._augment.sample(sample, self._recorder)

    def augment_batch(self, batch: Any) -> Any:
        assert self._augment is not None
        return self._augment.batch(batch, self._recorder)

    def path_of(self, error: BaseException) -> str | None:
        """The image file that this error is about, if it is about one."""
        return self._files.path_of(error)
