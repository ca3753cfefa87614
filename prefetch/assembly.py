"""Chooses the parts that suit a loader, builds them, and owns what they hold."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from . import _machine
from ._options import Options
from ._seeding import generators_of
from .epochs import order
from .images.cache.owner import ImageCache, why_not_cacheable
from .images.runner import ImageRunner
from .images.setup import ImageSetup
from .readers.kinds import Kind
from .readers.table import Table, is_table, reads_table
from .transport.feed import Feed
from .transport.pipeline import Pipeline
from .transport.ring import Ring
from .transport.staging import Stager
from .transport.stream import NoStream
from .workers.fetch import Fetcher, Job
from .workers.inline_feed import InlineFeed
from .workers.loop import Setup
from .workers.pool import Pool
from .workers.pool_feed import PoolFeed

# Gathering a smaller batch takes the caller less time than hearing from a worker does.
_WORTH_A_WORKER = 1 << 20
# Small batches of rows are read in groups, up to these bytes, which share a gather and a copy.
_GROUP_BYTES = {"cpu": 1 << 20, "cuda": 32 << 20}
_GROUP_BATCHES = 256


def check(loader: Any, kind: Kind, options: Options) -> None:
    """Refuse at construction what can never work."""
    if options.on_error == "replace" and kind is not Kind.MAP:
        raise ValueError(
            'on_error="replace" needs a DataLoader over a map-style dataset: a stream cannot go on after it has '
            "raised. Catch the error inside the stream."
        )
    if options.augment is not None and kind is Kind.GENERATED:
        raise ValueError("augment= does not apply to Generated; do that in its sample function or in batch_transform=")
    if options.offload is True and kind in (Kind.OPAQUE, Kind.GENERATED) and options.augment is None:
        raise ValueError(
            f"offload=True, but a {type(loader).__name__} is iterated as it is, so nothing can move. Wrap a plain "
            "DataLoader, or give the transforms as augment=."
        )
    cache = options.cache
    if cache is None:
        return
    if kind is not Kind.MAP:
        raise ValueError("cache= needs a DataLoader over a map-style dataset, whose samples can be looked up again")
    if not is_table(loader.dataset):
        if refusal := why_not_cacheable(loader.dataset):
            raise ValueError(refusal)
        if loader.batch_sampler is None and order.stock_sampler(loader) is not None:
            raise ValueError("cache= reads images one at a time; give the batch sampler as batch_sampler=")
    elif not reads_table(loader) or options.augment is not None or cache.max_side is not None:
        raise ValueError(
            "cached arrays are gathered a batch at a time, so they take no collate_fn, augment= or max_side=. "
            "Do that work in batch_transform=."
        )
    elif cache.max_bytes is not None:
        Table(loader.dataset).require_room(cache.max_bytes, "max_bytes")


def job_for(loader: Any, kind: Kind, options: Options, images: ImageSetup) -> Job:
    seeded = options.seed is not None
    if kind in (Kind.OPAQUE, Kind.GENERATED):
        return Job(kind, images, loader, seeded=seeded)
    sampler = order.stock_sampler(loader) if kind is Kind.MAP else None
    covered = order.length_of(sampler.dataset if type(sampler) is DistributedSampler else sampler)
    return Job(
        kind,
        images,
        loader.dataset,
        loader.collate_fn,
        batched=loader.batch_sampler is not None,
        drop_last=loader.drop_last,
        seeded=seeded,
        replace=options.on_error == "replace",
        samples_all=sampler is not None and covered == order.length_of(loader.dataset),
        gathers=kind is Kind.MAP and options.augment is None and reads_table(loader),
        is_sequential=sampler is not None and not order.is_shuffled(sampler),
    )


class Assembly:
    """From the first iter() to close(). The ring and the cache outlive any one set of workers."""

    def __init__(self, loader: Any, kind: Kind, options: Options, device: torch.device, stream: NoStream) -> None:
        self._loader, self._kind, self._options, self._device, self._stream = loader, kind, options, device, stream
        self._owner = os.getpid()
        self.pipeline: Pipeline | None = None
        self.ring: Ring | None = None
        self.cache: ImageCache | None = None
        self.table: Table | None = None
        self.grouping: order.Grouping | None = None
        self.workers = 0
        self.images = ImageSetup.of(options, device)
        if options.cache is not None:
            where = device if options.cache.where == "device" else torch.device("cpu")
            if is_table(loader.dataset):
                self.table = Table(loader.dataset)
                if self.table.device != where or self.table.is_mapped:
                    self.table.require_room(_machine.free_bytes(where), f"the free memory of {where}")
                self.table.move_to(where)
            else:
                self.cache = ImageCache(loader.dataset, self.images)
                self.images = dataclasses.replace(self.images, cache=self.cache.index)
        generated = getattr(loader, "dataset", loader) if kind is Kind.GENERATED else None
        self.runner = ImageRunner(self.images, self.cache.on_device if self.cache else None)
        self.stager = Stager(options, device, stream, self.runner, generated)

    def choose(self) -> None:
        """Read the loader's settings, as iter() does. Starts nothing and draws nothing."""
        loader, options = self._loader, self._options
        self.job = job_for(loader, self._kind, options, self.images)
        self.workers = loader.num_workers if self._kind in (Kind.MAP, Kind.STREAM) else 0
        self._lead = self.workers * loader.prefetch_factor if self.workers else 0
        if not self.job.gathers:
            return
        table = self.table = self.table if self.table and options.cache else Table(loader.dataset)
        rows = getattr(order.index_sampler(loader), "batch_size", None) or 1
        is_quick = not table.is_mapped and rows * table.row_bytes < _WORTH_A_WORKER
        # A worker_init_fn may change the workers' dataset, so they cannot be skipped.
        if (is_quick and loader.worker_init_fn is None) or table.has_gpu_columns or options.cache:
            self.workers = 0
        most = 1
        # Without seed= or cache=, the user may write to the arrays and expect later batches to show it.
        if (options.seed is not None or options.cache) and not self.workers and options.batch_transform is None:
            most = 1 if table.is_on_disk else _GROUP_BYTES[table.device.type] // max(1, rows * (table.row_bytes + 8))
        device = table.device if not self.workers else torch.device("cpu")
        self.grouping = order.Grouping(max(1, min(most, _GROUP_BATCHES)), device)

    def build(self, base_seed: int, *, read_ahead: bool) -> Pipeline:
        loader, depth, workers = self._loader, self._options.depth, self.workers
        is_gpu = self._stream.is_async
        feed: Feed
        if workers:
            ring = self._ring_of(workers * max(2, loader.prefetch_factor))
            is_kept = loader.persistent_workers and not self.job.seeded
            setup = Setup(
                self.job, self._owner, workers, base_seed, loader.worker_init_fn, ring.file, ring.slots, is_kept
            )
            pool = Pool(setup, ring, loader.multiprocessing_context)
            in_order = loader.in_order or self.job.seeded
            feed = PoolFeed(pool, ring, self.job, budget=self._lead, in_order=in_order, timeout=loader.timeout)
            # On the CPU nothing overlaps, so staging early would only hold memory.
            read_ahead = read_ahead and is_gpu
        else:
            ring = self._ring_of(depth + 2 if is_gpu else 1)
            fetcher = Fetcher(self.job, None, generators_of(self._device), self.table)
            feed = InlineFeed(fetcher, ring, copies=is_gpu, lead=0 if self.job.seeded else self._lead)
        self.pipeline = Pipeline(feed, self.stager, ring, self._stream, depth if read_ahead else 0)
        return self.pipeline

    def _ring_of(self, slots: int) -> Ring:
        if self.ring is not None and self.ring.slots != slots:
            self._close_ring()
        if self.ring is None:
            self.ring = Ring(slots, self._device.index if self._device.type == "cuda" else None)
        return self.ring

    def _close_ring(self) -> None:
        ring, self.ring = self.ring, None
        if ring is not None:
            ring.close()

    def stop(self) -> None:
        """End the workers and drop what they made."""
        pipeline, self.pipeline = self.pipeline, None
        if pipeline is not None and os.getpid() == self._owner:
            pipeline.close()

    def close(self) -> None:
        if os.getpid() != self._owner:  # A forked child has a copy of this object, and none of its duties.
            return
        self.stop()
        self._close_ring()
        cache, self.cache, self.table = self.cache, None, None
        if cache is not None:
            cache.close()
