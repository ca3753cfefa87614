"""A Generated, alone or in a DataLoader that does not batch."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import default_convert

from .._options import Options
from .._seeding import batch_seed, key_of
from ..datasets.generated import Generated
from ..epochs.order import Order, Repeated
from ..epochs.schedule import Task
from ..images import ImageSetup
from ..monitor.stats import BatchStats
from ..transport.writer import Room
from .base import Reader, Source, is_plain_loader


class GeneratedSource(Source):
    description = "generated on the device"

    @staticmethod
    def accepts(loader: Any, options: Options) -> bool:
        if is_plain_loader(loader) and loader.batch_size is None and loader.collate_fn is default_convert:
            loader = loader.dataset
        return isinstance(loader, Generated)

    @property
    def _generated(self) -> Generated:
        return getattr(self.loader, "dataset", self.loader)

    def check(self) -> None:
        super().check()
        if self.options.augment is not None:
            raise ValueError("augment= does not apply to Generated; do that in its sample function or batch_transform=")
        if self.options.offload is True:
            raise ValueError(f"offload=True, but nothing can move: {self.why_nothing_moves()}.")

    @property
    def shares_draws(self) -> bool:
        """Its function is given a generator of its own."""
        return False

    def order(self) -> Order:
        return Repeated(None, self._generated.steps)

    def reader(self, images: ImageSetup) -> Reader:
        return GeneratedReader(self._generated, images)

    def why_nothing_moves(self) -> str:
        return "a Generated makes its batches on the device already"


class GeneratedReader(Reader):
    runs_on_device = True

    def __init__(self, generated: Generated, images: ImageSetup) -> None:
        super().__init__(generated, images)
        self._generator = torch.Generator(images.device)

    def read(self, task: Task, stats: BatchStats, writer: Room | None) -> Any:
        epoch = task.epoch
        self._generator.manual_seed(batch_seed(epoch.key, task.number))
        if not epoch.repeatable:
            return self.dataset.sample(self._generator)
        # For code that ignores its generator, as distributions do.
        with self._draws(epoch, batch_seed(key_of("generated", epoch.key), task.number)):
            return self.dataset.sample(self._generator)
