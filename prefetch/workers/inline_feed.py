"""Makes batches in the caller's own process, each at the moment it is taken."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from .._machine import run_queue_seconds
from .._tensors import copy_of, is_plain
from ..epochs.schedule import Schedule, Task
from ..images import is_recorded
from ..monitor.stats import BatchStats
from ..readers.base import Exhausted, Reader
from ..transport import tree
from ..transport.host_memory import HostMemory
from ..transport.packing import Batch, Packed, PackedElsewhere, pack, pack_in_place
from ..transport.stand_ins import Watched, bound_for
from ..transport.stream import Stream
from ..transport.writer import Writer

if TYPE_CHECKING:
    from ..transport.ring import Ring

# Seconds. For a quicker batch, asking the kernel how long it ran and waited would be a good part of its cost.
_QUICK = 1e-3


class InlineFeed:
    def __init__(self, reader: Reader, ring: Ring | None, stream: Stream, lead: int, *, waits: bool) -> None:
        """With a `lead`, the sampler is pulled that far ahead, as the workers that we skip would have it.

        If a batch `waits`, the next one is made before it is delivered.
        """
        reader.start()
        self._reader = reader
        self._ring = ring
        self._writer = None if ring is None else Writer(ring.memory)
        self._stream = stream
        # Whether all batches cross to a GPU, by way of a slot.
        self._copies = ring is not None and stream.is_async and not reader.images.follows
        self._host = HostMemory()
        self._lead, self._waits = lead, waits
        self._is_quick = False  # Whether the last batch was.
        self._pulled: deque[Task] = deque()
        self._turn = 0

    def start(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._pulled.clear()
        for _ in range(self._lead):
            self.delivered()
        self._reader.begin(schedule.epoch)

    def delivered(self) -> None:
        task = self._schedule.pull() if self._lead else None
        if task is not None:
            self._pulled.append(task)

    def take(self, *, block: bool) -> Batch | None:
        while True:
            task = (self._pulled.popleft() if self._pulled else None) if self._lead else self._schedule.pull()
            if task is None:
                return None
            if not task.is_work:
                return Batch(task, error=task.error)
            batch = self._make(task)
            if not self._reader.is_stream:
                return batch
            is_exhausted = type(batch.error) is Exhausted
            numbered = None if is_exhausted else self._schedule.number_streamed(task)
            if numbered is not None:
                batch.task = numbered
                return batch
            if self._ring and batch.slot is not None:
                self._ring.release(batch.slot)
            if is_exhausted:
                return Batch(self._schedule.end())

    def _make(self, task: Task) -> Batch:
        batch = Batch(task, stats := BatchStats(started=time.perf_counter()))
        try:
            if self._reader.runs_user_code and self._is_quick:
                self._read(batch, stats)
                stats.cpu = time.perf_counter() - stats.started
            elif self._reader.runs_user_code:
                cpu, queued = time.thread_time(), run_queue_seconds()
                self._read(batch, stats)
                stats.cpu = time.thread_time() - cpu
                stats.note_waits(stats.cpu, run_queue_seconds() - queued)
            else:
                tensors = self._read_directly(batch, stats)
                stats.dataset = stats.cpu = time.perf_counter() - stats.started
                if self._copies and any(tensor.is_cpu for tensor in tensors):
                    with self._slot_for(batch) as writer:
                        batch.packed = pack(tensors, writer, stats, self._reader.images, self._round_the_slot)
                else:
                    batch.packed = Packed(list(tensors))
            stats.finished = time.perf_counter()
            self._is_quick = stats.finished - stats.started < _QUICK
        except Exception as error:
            batch.error, batch.stats = error, None
        return batch

    def _read_directly(self, batch: Batch, stats: BatchStats) -> list[torch.Tensor]:
        if not self._reader.runs_on_device:
            tensors, batch.rebuild = tree.flatten(self._reader.read(batch.task, stats, None))
            return tensors
        with self._stream.staging(), self._stream.after_caller("Generated's sample function"):
            tensors, batch.rebuild = tree.flatten(self._reader.read(batch.task, stats, None), detached=True)
            # The source may write to them again. Those that cross to a GPU are copied into a slot anyway.
            return [tensor if self._copies and tensor.is_cpu else copy_of(tensor) for tensor in tensors]

    def _read(self, batch: Batch, stats: BatchStats) -> None:
        reader = self._reader
        if reader.images.follows:
            return self._read_as_it_is(batch, stats)
        if self._copies:
            with self._slot_for(batch) as writer:
                value = reader.read(batch.task, stats, writer)
                if type(value) is PackedElsewhere:
                    return self._receive(batch, value, writer)
                tensors, batch.rebuild = tree.flatten(value, detached=True, waits=self._waits)
                tensors = [bound_for(t, reader.images.device) if isinstance(t, Watched) else t for t in tensors]
                batch.packed = pack(tensors, writer, stats, reader.images, self._round_the_slot)
                return None
        value = reader.read(batch.task, stats, None if self._ring is None else self._host)
        if type(value) is PackedElsewhere:
            with self._slot_for(batch) as writer:
                return self._receive(batch, value, writer)
        tensors, batch.rebuild = tree.flatten(value, detached=True, waits=self._waits)
        del value
        from_workers = type(reader.dataset) is DataLoader and reader.dataset.num_workers > 0
        are_new = reader.makes_new_tensors or (from_workers and self._ring is None)  # Those sent copies.
        batch.packed = pack_in_place(tensors, self._host, stats, reader.images, are_new=are_new)
        return None

    def _read_as_it_is(self, batch: Batch, stats: BatchStats) -> None:
        """The caller gets the dataset's own objects, as it would from torch, but for the recorded tensors."""
        images, value = self._reader.images, self._reader.read(batch.task, stats, self._host)
        tensors, batch.rebuild = tree.flatten(value)
        made = [at for at, tensor in enumerate(tensors) if is_recorded(tensor)]
        if not made:
            batch.packed, batch.rebuild = Packed([]), lambda _: value
        elif batch.task.host_kinds is None:
            batch.packed = pack_in_place(tensors, self._host, stats, images, are_new=True)._replace(made=made)
        else:
            with self._slot_for(batch) as writer:
                batch.packed = pack(tensors, writer, stats, images, lambda tensor: tensor)

    def _receive(self, batch: Batch, value: PackedElsewhere, writer: Writer) -> None:
        writer.allocate(len(value.data))[1][:] = value.data.numpy()
        batch.packed, batch.rebuild = value.packed, functools.partial(tree.loads, value.structure)

    @contextlib.contextmanager
    def _slot_for(self, batch: Batch) -> Iterator[Writer]:
        ring, writer = self._ring, self._writer
        assert ring is not None and writer is not None
        slot = self._turn = (self._turn + 1) % ring.slots
        ring.reclaim()
        while not ring.states.claim(slot, 0):
            ring.reclaim(wait=True)
        try:
            writer.begin(slot)
            yield writer
            if writer.size:
                batch.memory = ring.open(slot, writer.size)
                ticket = ring.new_ticket()
                ring.states.publish(slot, ticket, writer.size)
                ring.states.take(slot, ticket)
                batch.slot = slot
        finally:
            ring.states.abandon(slot)

    def _round_the_slot(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if self._copies and tensor.is_cpu and is_plain(tensor) and tensor.numel() and not tensor.requires_grad:
            return None
        if isinstance(tensor, Watched):  # Moving it makes the copy.
            return tensor
        is_ours = self._reader.makes_new_tensors or (self._reader.runs_on_device and not tensor.is_cpu)
        return tensor if is_ours else copy_of(tensor)

    def leave_epoch(self) -> None:
        self._pulled.clear()

    def processes(self) -> list[Any]:
        return []

    def close(self) -> None:
        self._pulled.clear()
