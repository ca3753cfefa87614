"""The one module that talks to CUDA streams, with script_streams.py.

All of it runs on the caller's thread, inside next(). What always holds:

- The script's streams wait for a batch's own event, never for the whole side stream.
- Every delivered tensor is recorded on the script's streams, so that the side stream does not
  reuse its memory while the model reads it.
- For the sake of streams that we cannot see, a batch is complete when it is delivered, unless the
  side stream may be behind the script's own work. And run.py holds it until the next one is asked for.
- The host gets only a few batches ahead of the caller's stream, which bounds that memory. It waits
  for the caller's stream at no other time.
- An event is recorded again only once it is complete, and on the stream that it was on. Whoever
  still holds it can then only wait too long, never too little.
"""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import cuda

from .._torch_private import current_stream_handle
from ..monitor.stats import TRACED_BATCHES, Span, Times
from .host_syncs import SyncWatch
from .script_streams import script_streams
from .stand_ins import Deferred
from .stream import NOTHING, Context, Event, Marks

_SPIN_SECONDS = 2e-4
# Each stream has a memory pool of its own, so all prefetchers share a few. With two, a training and a validation
# prefetcher do not queue behind each other.
_STREAMS_A_DEVICE = 2
# Events are read this many batches at a time, since the first reading after a step costs most.
_SETTLED_TOGETHER = 16

_shared: dict[torch.device, list[tuple[cuda.Stream, weakref.WeakSet[SideStream]]]] = {}


def _least_used(device: torch.device, user: SideStream) -> tuple[cuda.Stream, weakref.WeakSet[SideStream]]:
    streams = _shared.setdefault(device, [])
    if len(streams) < _STREAMS_A_DEVICE and all(users for _, users in streams):
        streams.append((cuda.Stream(device), weakref.WeakSet()))
    stream, users = min(streams, key=lambda entry: len(entry[1]))
    users.add(user)
    return stream, users


class SideStream:
    is_async = True
    follows_caller = False  # Whether it has ever made the side stream wait for the caller's.

    def __init__(self, device: torch.device, depth: int) -> None:
        self.times = Times()
        self._device = device
        self._index = device.index
        self._side, self._sharers = _least_used(device, self)
        self._script = script_streams(device)
        self._caller = cuda.current_stream(device)
        self._caller_handle = self._caller.cuda_stream
        self._lead = depth + 2
        self._arrived: cuda.Event | None = None
        self._spare_marks: list[cuda.Event] = []
        self._spare_arrivals: list[cuda.Event] = []
        # The caller's arrival, the batch's marks and whether the wait counts, for those not yet in `times`.
        self._deliveries: deque[tuple[cuda.Event, Any, bool]] = deque()
        self._watches: dict[str, SyncWatch] = {}
        # The device's clock: an event, and its time in seconds. `_recent` is on that clock.
        self._anchor: cuda.Event | None = None
        self._anchor_time = 0.0
        self._served: float | None = None
        self._recent: deque[Span] = deque(maxlen=3 * TRACED_BATCHES)

    def guard(self) -> Context:
        return NOTHING if cuda.current_device() == self._index else cuda.device(self._index)

    def staging(self) -> Context:
        return self

    def __enter__(self) -> None:
        self._see_caller()
        self._script.staging.on = self._side.cuda_stream
        cuda.set_stream(self._side)

    def __exit__(self, *_: object) -> None:
        cuda.set_stream(self._caller)
        self._script.staging.on = None

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        return host.to(self._device, non_blocking=True, copy=True)

    def move(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if not all(tensor.is_cpu for tensor in tensors):
            self._follow_caller()  # It may still be writing them.
            for part in self._parts_here(tensors):
                part.record_stream(self._side)
        return [(_pinned(part) if part.is_cpu else part).to(self._device, non_blocking=True) for part in tensors]

    def mark(self) -> cuda.Event:
        event = self._spare_marks.pop() if self._spare_marks else cuda.Event(enable_timing=True)
        event.record(self._side)
        return event

    def wait_for(self, event: Event) -> None:
        """synchronize() would spin, on a core that the workers can use."""
        since = time.perf_counter()
        while not event.query():
            waited = time.perf_counter() - since
            if waited > _SPIN_SECONDS:
                time.sleep(min(waited / 4, 0.005))

    def after_caller(self, name: str) -> Context:
        self._follow_caller()
        return self._watches.get(name) or self._watches.setdefault(name, SyncWatch(name))

    def arrive(self) -> None:
        self._see_caller()
        spare, deliveries = self._spare_arrivals, self._deliveries
        arrived = self._arrived = spare.pop() if spare else cuda.Event(enable_timing=True)
        arrived.record(self._caller)
        if len(deliveries) >= self._lead:
            oldest = deliveries[-self._lead][0]
            if not oldest.query():
                self.wait_for(oldest)  # The GPU has steps queued meanwhile.
            if len(deliveries) >= self._lead + _SETTLED_TOGETHER:
                self.settle()

    def hand_over(self, marks: Marks, tensors: Sequence[torch.Tensor], *, counted: bool) -> None:
        self._see_caller()
        done: Any = marks.done
        self._caller.wait_event(done)
        parts = self._parts_here(tensors)
        for part in parts:
            part.record_stream(self._caller)
        self._script.hand_over(self._side, done, parts)
        if not (self._script.has(self._side) or any(sharer.follows_caller for sharer in self._sharers)):
            self.wait_for(done)
        if self._arrived is not None:
            self._deliveries.append((self._arrived, marks, counted))
            self._arrived = None

    def is_same_caller(self) -> bool:
        return current_stream_handle(self._index) == self._caller_handle

    def settle(self) -> None:
        deliveries, times = self._deliveries, self.times
        while deliveries and deliveries[0][0].query() and deliveries[0][1].done.query():
            arrived, (started, copied, done), counted = deliveries.popleft()
            anchor = self._anchor or done
            # Each time is taken from a recent event, since elapsed_time() is a float32.
            at_arrived, at_started, at_copied, at_done = (
                self._anchor_time + anchor.elapsed_time(event) / 1000 for event in (arrived, started, copied, done)
            )
            times.copy += at_copied - at_started
            times.augment += at_done - at_copied
            self._recent.append(Span("GPU: side stream", "copy", at_started, at_copied))
            self._recent.append(Span("GPU: side stream", "augment", at_copied, at_done))
            if counted:
                times.starved += max(at_done - at_arrived, 0)
                since = at_arrived if self._served is None else self._served
                self._recent.append(Span("GPU: caller's stream", "step", since, at_arrived))
            self._served = max(at_arrived, at_done)
            self._spare_marks += {started, copied, anchor} - {done}
            self._spare_arrivals.append(arrived)
            self._anchor, self._anchor_time = done, at_done

    def spans(self) -> list[Span]:
        self._caller.synchronize()
        self._side.synchronize()
        self.settle()
        if self._anchor is None:
            return []
        now = self.mark()
        now.synchronize()
        shift = time.perf_counter() - self._anchor_time - self._anchor.elapsed_time(now) / 1000
        return [span._replace(start=span.start + shift, end=span.end + shift) for span in self._recent]

    def _see_caller(self) -> None:
        if current_stream_handle(self._index) != self._caller_handle:
            self._caller = cuda.current_stream(self._device)
            self._caller_handle = self._caller.cuda_stream

    def _follow_caller(self) -> None:
        self.follows_caller = True
        self._side.wait_stream(self._caller)

    def _parts_here(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [part for tensor in tensors if tensor.device == self._device for part in _parts(tensor)]


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """A copy from memory that is not pinned makes the host wait."""
    if isinstance(tensor, Deferred):  # It is there already.
        return tensor
    if tensor.is_quantized or not _parts(tensor)[0].numel():  # torch cannot pin these.
        return tensor
    if tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_contiguous() or tensor.is_pinned()):
        tensor = tensor.clone()  # With gaps, it would cross by way of a dense copy that is not pinned.
    return tensor.pin_memory()


def _parts(tensor: Any) -> Sequence[torch.Tensor]:
    """Dense tensors that share all of this one's memory. Only those have record_stream()."""
    if type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__"):  # Such as a jagged tensor.
        return [part for name in tensor.__tensor_flatten__()[0] for part in _parts(getattr(tensor, name))]
    layout = tensor.layout
    if layout is torch.strided:
        if not (tensor.is_nested or tensor.is_quantized):
            return (tensor,)
        parts = [torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())]
        if tensor.is_quantized and tensor.qscheme() not in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            scales = (tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points())
            parts += [part for part in scales if part.device == tensor.device]
        return parts
    if layout is torch.sparse_coo:
        return tensor._values(), tensor._indices()
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.values(), tensor.crow_indices(), tensor.col_indices()
    return tensor.values(), tensor.ccol_indices(), tensor.row_indices()
