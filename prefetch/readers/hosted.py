"""torchdata's StatefulDataLoader. It keeps its own workers, and so its own state, and they run our hooks.

While its iter() starts the workers, its collate_fn and worker_init_fn are ours. Each worker packs
its batches as one of our own would, and sends the bytes through the loader's queue.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from .._intercepting import Serving, serve_nothing
from .._options import Options
from .._tensors import is_plain
from .._torch_private import ITERATOR_METHODS
from ..epochs.schedule import Task
from ..images import ImageSetup
from ..monitor.stats import BatchStats
from ..transport import tree
from ..transport.packing import PackedElsewhere, pack
from ..transport.ring import Slots
from ..transport.writer import Room, Writer
from .base import Reader, Source
from .opaque import OpaqueReader, OpaqueSource
from .samples import HookedReader
from .stream import Cursor

_WORKERS_STATS = (
    "transforms",
    "decoders",
    "decodes_windows",
    "can_cache",
    "warnings",
    "kept_exact",
    "samples",
    "read",
    "decode",
    "transform",
    "dataset",
    "collate",
)


def is_stateful_data_loader(loader: Any) -> bool:
    """Or a subclass that iterates as it does."""
    methods = (getattr(type(loader), name, None) for name in ITERATOR_METHODS)
    return all(getattr(method, "__module__", "").startswith("torchdata.stateful_dataloader") for method in methods)


class HostedSource(OpaqueSource):
    needs_ring = True
    is_by_sample = True

    @staticmethod
    def accepts(loader: Any, options: Options) -> bool:
        return is_stateful_data_loader(loader) and options.augment is None

    @property
    def description(self) -> str:
        return f"sample by sample, in the {type(self.loader).__name__}'s own way"

    def check(self) -> None:
        Source.check(self)

    def reader(self, images: ImageSetup) -> Reader:
        return HostedReader(self.loader, images) if images.records else super().reader(images)

    def why_nothing_moves(self) -> str:
        return ""


class _Sent:
    """Not a tuple, so that the loader's pinning leaves it alone."""

    def __init__(self, batch: PackedElsewhere, stats: BatchStats) -> None:
        self.batch, self.stats = batch, stats

    def __getitem__(self, _: Any) -> NoReturn:
        raise TypeError("this loader's persistent workers serve a CudaPrefetcher; iterate that, or make another loader")


class _InWorker(HookedReader):
    """The worker_init_fn and the collate_fn. A batch is recorded from the end of the one before."""

    def __init__(self, loader: Any, images: ImageSetup) -> None:
        super().__init__(None, images)
        self._init, self._collate = loader.worker_init_fn, loader.collate_fn

    def init(self, worker: int) -> None:
        if self._init is not None:
            self._init(worker)
        self.start(worker)
        self._memory = Slots.create("prefetch-batch", 1)
        self._writer, self._hooks = Writer(self._memory), contextlib.ExitStack()
        self._begin_batch()

    def _begin_batch(self) -> None:
        self._hooks.close()
        self._stats, self._cpu = BatchStats(), time.process_time()
        self._hooks.enter_context(self._loading.recording(self._stats, self._stack))

    def collate(self, samples: Any) -> _Sent:
        stats, writer = self._stats, self._writer
        try:
            tensors, structure = tree.dumps(self._collate(samples))
            self._loading.end_sample()
            self._hooks.close()
            writer.begin(0)
            packed = pack(tensors, writer, stats, self.images, lambda t: None if is_plain(t) and t.numel() else t)
            data = torch.from_numpy(self._memory.map(0, max(writer.size, 1))).share_memory_()
            stats.samples, stats.cpu = len(samples) if type(samples) is list else 1, time.process_time() - self._cpu
            stats.dataset += max(stats.cpu - stats.itemised(), 0.0)
            return _Sent(PackedElsewhere(packed, structure, data), stats)
        finally:
            self._begin_batch()


class _WithOurWorkers:
    def __init__(self, loader: Any, images: ImageSetup) -> None:
        self._loader, self._images = loader, images

    def __iter__(self) -> Iterator[Any]:
        loader, ours = self._loader, _InWorker(self._loader, self._images)
        theirs = loader.collate_fn, loader.worker_init_fn
        loader.collate_fn, loader.worker_init_fn = ours.collate, ours.init
        try:
            return iter(loader)
        finally:
            loader.collate_fn, loader.worker_init_fn = theirs


class HostedReader(OpaqueReader):
    def __init__(self, loader: Any, images: ImageSetup) -> None:
        super().__init__(loader, images)
        self._inside = Serving(serve_nothing)  # A launcher would report it as a loader that nobody speeds up.
        if loader.num_workers:
            self._cursor = Cursor(_WithOurWorkers(loader, images))

    def read(self, task: Task, stats: BatchStats, writer: Room | None) -> Any:
        if not self.dataset.num_workers:
            with self._loading.recording(stats, self._stack):
                batch = self._cursor.next()
                self._loading.end_sample()
                return batch
        sent = self._cursor.next()
        if type(sent) is not _Sent:  # Its workers were started before we came, by state_dict() or an earlier epoch.
            return sent
        for name in _WORKERS_STATS:
            setattr(stats, name, getattr(sent.stats, name))
        return sent.batch
