"""What the readers that run the user's code share: the hooks, `augment=`, collating and the clock."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from .._errors import about_file, is_out_of_resources
from .._seeding import OwnDraws, batch_seed, key_of
from .._tensors import is_plain
from ..epochs.schedule import Epoch, Task
from ..images import ImageLoading, ImageSetup
from ..monitor.stats import BatchStats
from ..transport.host_memory import LARGE
from ..transport.stream import NOTHING
from ..transport.writer import Room
from .albumentations_seed import seeding_albumentations
from .base import Reader

# With augment=, this many samples are read and then augmented: few enough to hold at full size,
# and enough to make changing the generators cheap.
_CHUNK = 16


class HookedReader(Reader):
    runs_user_code = True
    _way_past_a_bad_file = "Mend or remove it."

    def start(self, worker: int | None = None, before_sample: Callable[[int], None] | None = None) -> None:
        super().start(worker, before_sample)
        self._loading = ImageLoading(self.images)
        self._slot: Room | None = None
        # Small tensors that stay on this process's CPU are as well stacked by torch.
        self._needs_stack = worker is not None or self.images.device.type == "cuda"

    def _batch_draws(self, epoch: Epoch, key: int, number: int) -> contextlib.AbstractContextManager[OwnDraws | None]:
        """It gives the draws of `augment=`, which are apart from the dataset's."""
        has_own = epoch.repeatable or self.images.options.augment is not None
        return self._own_draws(epoch, key, number) if has_own else NOTHING

    @contextlib.contextmanager
    def _own_draws(self, epoch: Epoch, key: int, number: int) -> Iterator[OwnDraws | None]:
        seed, augments = batch_seed(key, number), self.images.options.augment is not None
        with self._draws(epoch, seed), seeding_albumentations(seed if epoch.repeatable else None):
            yield OwnDraws(batch_seed(key_of("augment", key), number)) if augments else None

    def _stack(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        first = tensors[0]
        kind = first.dtype
        if not is_plain(first) or not all(isinstance(t, torch.Tensor) and t.dtype == kind for t in tensors):
            return None
        self._needs_stack = self._needs_stack or first.nbytes * len(tensors) >= LARGE
        fits = self._slot is not None and first.is_cpu and first.numel() and first.is_contiguous()
        if self._slot and fits and all(type(t) is torch.Tensor and not t.requires_grad for t in tensors):
            return self._slot.stack(tensors)
        if self.worker is not None:  # There torch stacks into shared memory, and so always gives this layout.
            return torch.stack(tuple(tensors)).contiguous()
        return torch.stack(tuple(tensors))

    def _named(self, error: Exception, index: Any = None) -> Exception:
        """The error, with the name of the image file that it is about, if any."""
        path = self._loading.path_of(error)
        if path is None or self.images.is_hidden or is_out_of_resources(error):
            return error
        sample = "" if index is None else f" (sample {index})"
        return about_file(
            error, f"{path}{sample} cannot be read: {str(error).rstrip('.')}. {self._way_past_a_bad_file}"
        )


class SampleReader(HookedReader):
    """Reads a DataLoader's dataset as torch's fetchers do."""

    def __init__(self, loader: DataLoader[Any], images: ImageSetup) -> None:
        super().__init__(loader.dataset, images)
        self._collate = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None  # torch's "automatic batching".
        self.makes_new_tensors = self._is_batched and self._collate is default_collate

    def _samples(self, task: Task, stats: BatchStats) -> Iterator[Any]:
        """The batch's samples, or without automatic batching the one item."""
        raise NotImplementedError

    def _data(self, task: Task, stats: BatchStats, augment: OwnDraws | None) -> Any:
        """What the collate function is given."""
        samples: list[Any] = []
        fresh: list[Any] = []
        for sample in self._samples(task, stats):
            fresh.append(sample)
            if augment is not None and len(fresh) == _CHUNK:
                samples += self._augmented(fresh, augment)
                fresh = []
        samples += self._augmented(fresh, augment if self._is_batched else None)
        stats.samples = len(samples)
        return samples if self._is_batched else samples[0]

    def _augmented(self, samples: list[Any], draws: OwnDraws | None) -> list[Any]:
        if draws is None:
            return samples
        with draws:
            return [self._loading.augment_sample(sample) for sample in samples]

    def _collated(self, task: Task, stats: BatchStats, writer: Room | None, augment: OwnDraws | None) -> Any:
        started, itemised = time.perf_counter(), stats.itemised()
        is_default = self._collate is default_collate
        if not is_default and augment is None:
            self._loading.before_samples(self.dataset, self._collate)
        data = self._data(task, stats, augment)
        read = time.perf_counter()
        stats.dataset += read - started - (stats.itemised() - itemised)
        itemised = stats.itemised()
        # Another collate_fn might keep what it stacked, and the slot will be used again.
        self._slot = writer if is_default else None
        try:
            batch = self._collate(data) if is_default else self._loading.collated(self._collate, data)
        finally:
            self._slot = None
            stats.collate += time.perf_counter() - read - (stats.itemised() - itemised)
        if augment is not None and not self._is_batched:
            with augment:
                batch = self._loading.augment_batch(batch)
        self._loading.end_sample()
        return batch
