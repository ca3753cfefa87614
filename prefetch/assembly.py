"""Builds the parts that suit a source, and owns what they hold, from the first iter() to close()."""

from __future__ import annotations

import dataclasses
import os
import threading
from typing import TYPE_CHECKING

import torch

from ._native import has_ring
from .epochs.schedule import Schedule
from .images import ImageCache, ImageRunner, ImageSetup
from .readers.ahead.seen import SeenFiles
from .readers.base import DataCache, Source
from .transport.feed import Feed
from .transport.following import Follower, FollowingPipeline, FollowingStager
from .transport.pipeline import Pipeline
from .transport.staging import Stager
from .transport.stream import Stream
from .workers.inline_feed import InlineFeed

if TYPE_CHECKING:
    from .transport.ring import Ring


class Assembly:
    def __init__(self, source: Source, device: torch.device, stream: Stream, closing: threading.Event) -> None:
        options = source.options
        self._stream = stream
        has_images = source.is_by_sample or options.augment is not None
        follower = self._follower = stream if isinstance(stream, Follower) else None
        self.images = ImageSetup.of(options, device, may_have_images=has_images, follows=follower is not None)
        if follower is not None:
            self.images = dataclasses.replace(self.images, is_hidden=follower.is_hidden)
            follower.has_images = has_images and self.images.records
            follower.no_triton = self.images.no_triton if device.type == "cuda" and follower.has_images else None
            follower.follow()
        self.cache: DataCache | None = None
        self.runner: ImageRunner | None = None
        self._options = options
        self._device = device
        self._closing = closing
        self._pipelines: list[Pipeline] = []
        self._seen_files: SeenFiles | None = None
        self._spare: Ring | None = None  # Page-locking is slow, so a ring outlives its workers.

    @property
    def rings(self) -> list[Ring]:
        return [ring for ring in (*(pipeline.ring for pipeline in self._pipelines), self._spare) if ring is not None]

    @property
    def ring(self) -> Ring | None:
        return next(iter(self.rings), None)

    def prepare(self, source: Source) -> None:
        before = self.cache
        self.cache = source.open_cache(self.images, before)
        if self.runner is None or self.cache is not before:
            cache = self.cache if isinstance(self.cache, ImageCache) else None
            self.images = dataclasses.replace(self.images, cache=cache.index if cache else None)
            self.runner = ImageRunner(self.images.kernels, cache.on_device if cache else None)
            self._stager = (
                Stager(self._options, self._device, self._stream, self.runner)
                if self._follower is None
                else FollowingStager(self._options, self._follower, self.runner)
            )

    def build(self, source: Source, schedule: Schedule, *, keeps_workers: bool, reads_ahead: bool) -> Pipeline:
        """The ring stops being the spare at once, since the collector may end an old pipeline at any moment."""
        if source.workers:
            slots = source.workers * max(2, source.loader.prefetch_factor or 2)
        else:
            slots = self._options.depth + 2 if self._stream.is_async or self._follower else 1
        ring = self._take_ring(slots)
        try:
            pipeline = self._pipeline_on(ring, source, schedule, keeps_workers, reads_ahead)
        except BaseException:
            self._replace_spare(ring)
            raise
        self._pipelines.append(pipeline)
        return pipeline

    def _pipeline_on(
        self, ring: Ring | None, source: Source, schedule: Schedule, keeps_workers: bool, reads_ahead: bool
    ) -> Pipeline:
        loader, depth, is_async = source.loader, self._options.depth, self._stream.is_async
        reader, workers, repeatable = source.reader(self.images), source.workers, schedule.epoch.repeatable
        if source.knows_coming_samples and self._options.read_files_ahead:
            reader.seen_files = self._seen_files = self._seen_files or SeenFiles()
        feed: Feed
        if workers:
            from .workers.loop import WorkerSetup  # These need Linux and the extension.
            from .workers.pool import Pool
            from .workers.pool_feed import PoolFeed

            assert ring is not None
            seed, init, draws_on = schedule.worker_seed, loader.worker_init_fn, keeps_workers and not repeatable
            setup = WorkerSetup(reader, os.getpid(), workers, seed, init, ring.memory, ring.slots, draws_on)
            feed = PoolFeed(Pool(setup, ring, loader.multiprocessing_context), ring, loader, self._closing)
            # On the CPU nothing overlaps, so staging early would only hold memory.
            reads_ahead = reads_ahead and is_async
        else:
            skipped = loader.num_workers if source.takes_over and not repeatable else 0
            reads_ahead = reads_ahead and (repeatable or not source.shares_draws)
            feed = InlineFeed(
                reader, ring, self._stream, skipped and skipped * loader.prefetch_factor, waits=reads_ahead
            )
        if self._follower is None:
            return Pipeline(feed, self._stager, ring, self._stream, depth if reads_ahead else 0)
        return FollowingPipeline(feed, self._stager, ring, self._follower, depth if workers else 0)

    def _take_ring(self, slots: int) -> Ring | None:
        ring, self._spare = self._spare, None
        if ring is not None and ring.slots != slots:
            ring.close()
            ring = None
        if ring is None and has_ring():
            from .transport.ring import Ring

            return Ring(slots, self._device.index if self._device.type == "cuda" else None)
        return ring

    def _replace_spare(self, ring: Ring | None) -> None:
        old, self._spare = self._spare, ring
        if old is not None:
            old.close()

    def stop(self, pipeline: Pipeline) -> None:
        """End its workers and drop what they made."""
        if pipeline in self._pipelines:
            self._pipelines.remove(pipeline)
            try:
                pipeline.close()
            finally:
                self._replace_spare(pipeline.ring)

    def close(self) -> None:
        while self._pipelines:
            self.stop(self._pipelines[-1])
        self._replace_spare(None)
        seen_files, self._seen_files = self._seen_files, None
        if seen_files is not None:
            seen_files.close()
        cache, self.cache, self.runner = self.cache, None, None
        if cache is not None:
            cache.close()
