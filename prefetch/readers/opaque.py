"""Any other iterable of batches. It is iterated as it is, in the caller's process."""

from __future__ import annotations

from typing import Any

from .._native import has_ring
from .._options import Options
from ..epochs.order import Order, Repeated
from ..epochs.schedule import Epoch, Task
from ..images import ImageSetup
from ..monitor.stats import BatchStats
from ..transport.writer import Room
from .base import Reader, Source, is_data_loader, is_plain_loader
from .samples import HookedReader
from .stream import Cursor


class OpaqueSource(Source):
    @staticmethod
    def accepts(loader: Any, options: Options) -> bool:
        return True

    def __init__(self, loader: Any, options: Options) -> None:
        super().__init__(loader, options)
        self.description = f"a {type(loader).__name__}, iterated as it is, because {_why_opaque(loader)}"

    def check(self) -> None:
        super().check()
        if self.options.offload is True and self.options.augment is None:
            raise ValueError(f"offload=True, but nothing can move: {self.why_nothing_moves()}.")

    @property
    def shares_draws(self) -> bool:
        return type(self.loader) not in (list, tuple) and not getattr(self.loader, "num_workers", 0)

    def order(self) -> Order:
        return Repeated(None, draws_worker_seed=False)

    def reader(self, images: ImageSetup) -> Reader:
        return OpaqueReader(self.loader, images)

    def why_nothing_moves(self) -> str:
        return f"the loader is {self.description}; wrap a plain DataLoader, or give the transforms as augment="


def _why_opaque(loader: Any) -> str:
    if not is_data_loader(loader):
        return "it is not a DataLoader, so its dataset and workers are out of reach"
    if is_plain_loader(loader) and not has_ring():
        return "cuda-prefetch was installed without its C++ extension"
    if "DataPipe" in "".join(kind.__name__ for kind in type(loader.dataset).__mro__):
        return "torch seeds and shards a DataPipe in a way of its own"
    return "its class has its own way of iterating, or torch's was replaced, which taking over the workers would skip"


class OpaqueReader(HookedReader):
    is_stream = True

    def __init__(self, loader: Any, images: ImageSetup) -> None:
        super().__init__(loader, images)
        self.makes_new_tensors = getattr(loader, "gives_new_tensors", False) is True
        self._cursor = Cursor(loader)

    def begin(self, epoch: Epoch) -> None:
        if not epoch.repeatable:  # Else __iter__ runs on the first batch's draws.
            self._cursor.enter(epoch, announce=False)

    def read(self, task: Task, stats: BatchStats, writer: Room | None) -> Any:
        epoch = task.epoch
        with self._batch_draws(epoch, *self._cursor.key_and_number(epoch, None)) as augment:
            self._cursor.enter(epoch, announce=epoch.announce)
            batch = self._cursor.next()
            if augment is None:
                return batch
            with self._loading.recording(stats, self._stack), augment:
                batch = self._loading.augment_batch(batch)
                self._loading.end_sample()
                return batch
