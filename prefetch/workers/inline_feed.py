"""Makes batches in the caller's own process, each at the moment it is taken."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

import torch
from torch.utils.data import default_collate

from ..epochs.schedule import Schedule, Task
from ..monitor.stats import BatchStats
from ..readers.kinds import Kind
from ..transport import tree
from ..transport.feed import Feed
from ..transport.packing import Manifest, Parcel, is_plain, pack
from ..transport.ring import Ring
from ..transport.writer import Writer
from .fetch import Exhausted, Fetcher


class InlineFeed(Feed):
    def __init__(self, fetcher: Fetcher, ring: Ring, *, copies: bool, lead: int) -> None:
        """`copies` is whether batches cross to a GPU.

        With a `lead`, the sampler is pulled that far ahead, as the workers that we skip would have it.
        """
        job = fetcher.job
        self._fetcher = fetcher
        self._ring = ring
        self._writer = Writer(ring.file)
        self._copies = copies
        self._lead = lead
        self._pulled: deque[Task] = deque()
        self._turn = 0
        self._is_stream = job.kind in (Kind.STREAM, Kind.OPAQUE)
        # Any other source may write to its tensors again before the caller has had them.
        self._makes_new_tensors = job.gathers or (job.batched and job.collate_fn is default_collate)
        self._needs_no_slot = job.gathers and (not copies or not fetcher.table.has_host_columns)  # type: ignore[union-attr]

    def start(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._pulled.clear()
        for _ in range(self._lead):
            self.delivered()
        if self._is_stream and not self._fetcher.job.seeded:
            self._fetcher.open_stream(schedule.epoch.serial)

    def delivered(self) -> None:
        task = self.schedule.pull() if self._lead else None
        if task is not None:
            self._pulled.append(task)

    def take(self, *, block: bool) -> Parcel | None:
        while True:
            task = (self._pulled.popleft() if self._pulled else None) if self._lead else self.schedule.pull()
            if task is None:
                return None
            if not task.batches or self._fetcher.job.kind is Kind.GENERATED:
                return Parcel(task)
            parcel = self._make(task)
            if not self._is_stream:
                return parcel
            numbered = None if type(parcel.error) is Exhausted else self._numbered(task)
            if numbered is not None:
                parcel.task = numbered
                return parcel
            if parcel.slot is not None:
                self._ring.release(parcel.slot)
            if type(parcel.error) is Exhausted:
                return Parcel(self.schedule.end_epoch())

    def _make(self, task: Task) -> Parcel:
        parcel = Parcel(task, stats := BatchStats(started=time.perf_counter()))
        try:
            if self._needs_no_slot:
                tensors, parcel.rebuild = tree.flatten(self._fetcher.fetch(task, stats, None))
                parcel.manifest = Manifest(tensors)
                stats.finished = time.perf_counter()
                stats.dataset = stats.cpu = stats.finished - stats.started
            else:
                self._make_in_slot(parcel, stats)
        except Exception as error:
            parcel.error, parcel.stats = error, None
        return parcel

    def _make_in_slot(self, parcel: Parcel, stats: BatchStats) -> None:
        ring, writer, cpu = self._ring, self._writer, time.thread_time()
        slot = self._turn = (self._turn + 1) % ring.slots
        ring.reclaim()
        while not ring.states.claim(slot, 0):
            ring.reclaim(wait=True)
        try:
            writer.begin(slot)
            tensors, parcel.rebuild = tree.flatten(
                self._fetcher.fetch(parcel.task, stats, writer if self._copies else None)
            )
            parcel.manifest = pack(tensors, writer, stats, self._fetcher.job.images, self._round_the_slot)
            if writer.size:
                parcel.memory = ring.open(slot, writer.size)
                ticket = ring.new_ticket()
                ring.states.publish(slot, ticket, writer.size)
                ring.states.take(slot, ticket)
                parcel.slot = slot
        finally:
            ring.states.abandon(slot)
        stats.finished, stats.cpu = time.perf_counter(), time.thread_time() - cpu

    def _round_the_slot(self, tensor: torch.Tensor) -> Any:
        if self._copies and tensor.is_cpu and is_plain(tensor) and tensor.numel() and not tensor.requires_grad:
            return None
        return tensor if self._makes_new_tensors else tensor.clone()

    def close(self) -> None:
        self._pulled.clear()
