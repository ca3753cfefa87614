"""Any other iterable of batches. It is iterated as it is, in the caller's process."""

from __future__ import annotations

from typing import Any

from .._options import Options
from ..epochs.order import Order, Repeated
from ..epochs.schedule import Epoch, Task
from ..images import ImageSetup
from ..monitor.stats import BatchStats
from ..transport.stream import NOTHING, Context
from ..transport.writer import Room
from .base import Inside, Reader, Source
from .samples import HookedReader
from .stream import Cursor


class OpaqueSource(Source):
    @staticmethod
    def accepts(loader: Any, options: Options) -> bool:
        return True

    @property
    def description(self) -> str:
        return f"a {type(self.loader).__name__}, iterated as it is, because {self._why()}"

    def _why(self) -> str:
        return (
            self.inside and self.inside.why_not
        ) or "it is not a DataLoader, so its dataset and workers are out of reach"

    def check(self) -> None:
        super().check()
        if self.options.offload is True and self.options.augment is None:
            raise ValueError(f"offload=True, but nothing can move: {self.why_nothing_moves()}.")

    @property
    def shares_draws(self) -> bool:
        if self.inside is not None and self.inside.is_expected:  # Its own code may draw, and its workers read ahead.
            return True
        return type(self.loader) not in (list, tuple) and not getattr(self.loader, "num_workers", 0)

    def order(self) -> Order:
        return Repeated(None, draws_worker_seed=False)

    def reader(self, images: ImageSetup) -> Reader:
        if self.inside is not None:
            self.inside.start(images.device)
        return OpaqueReader(self.loader, images, self.inside)

    def after_batch(self, delivered: int) -> None:
        if self.inside is not None and delivered == 1:
            self.inside.check_served()

    def why_nothing_moves(self) -> str:
        return f"the loader is {self.description}; give the transforms as augment="


class OpaqueReader(HookedReader):
    is_stream = True

    def __init__(self, loader: Any, images: ImageSetup, inside: Inside | None = None) -> None:
        super().__init__(loader, images)
        self._inside: Context = inside or NOTHING
        self.makes_new_tensors = inside is not None and inside.gives_new_tensors
        self._cursor = Cursor(loader)

    def begin(self, epoch: Epoch) -> None:
        if not epoch.repeatable:  # Else __iter__ runs on the first batch's draws.
            with self._inside:
                self._cursor.enter(epoch, announce=False)

    def read(self, task: Task, stats: BatchStats, writer: Room | None) -> Any:
        epoch = task.epoch
        with self._batch_draws(epoch, *self._cursor.key_and_number(epoch, None)) as augment:
            with self._inside:
                self._cursor.enter(epoch, announce=epoch.announce)
                batch = self._cursor.next()
            if augment is None:
                return batch
            with self._loading.recording(stats, self._stack), augment:
                batch = self._loading.augment_batch(batch)
                self._loading.end_sample()
                return batch
