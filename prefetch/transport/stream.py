"""The one module that talks to CUDA streams.

All of it runs on the caller's thread, inside next(). There is one side stream for the prefetcher's
life, since each stream has a memory pool of its own. What always holds:

- The caller's stream waits for a batch's own event, never for the whole side stream.
- Every delivered tensor is recorded on the stream that gets it, so that the side stream does not
  reuse its memory while the model reads it.
- The host gets only a few batches ahead of the caller's stream, which bounds that memory.
"""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import cuda

from .._torch_private import current_stream_handle
from ..monitor.stats import TRACED_BATCHES, Span, Times

_SPIN_SECONDS = 2e-4


class Stream(Protocol):
    is_async: bool
    times: Times

    def guard(self) -> contextlib.AbstractContextManager[Any]: ...

    def staging(self) -> contextlib.AbstractContextManager[Any]: ...

    def upload(self, host: torch.Tensor) -> torch.Tensor: ...

    def mark(self) -> Any: ...

    def follow_caller(self, tensors: Sequence[torch.Tensor]) -> None: ...

    def note_times(self, started: Any, copied: Any, done: Any) -> None: ...

    def arrive(self) -> None: ...

    def hand_over(self, done: Any, tensors: Sequence[torch.Tensor], *, counted: bool) -> None: ...

    def is_same_caller(self) -> bool: ...

    def settle(self) -> None: ...

    def spans(self) -> list[Span]: ...


class NoStream:
    """For the CPU, where work is done when the call returns."""

    is_async = False

    def __init__(self) -> None:
        self.times = Times()
        self._nothing = contextlib.nullcontext()

    def guard(self) -> contextlib.AbstractContextManager[Any]:
        return self._nothing

    def staging(self) -> contextlib.AbstractContextManager[Any]:
        return self._nothing

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        return host

    def mark(self) -> Any:
        return None

    def follow_caller(self, tensors: Sequence[torch.Tensor]) -> None: ...

    def note_times(self, started: Any, copied: Any, done: Any) -> None: ...

    def arrive(self) -> None: ...

    def hand_over(self, done: Any, tensors: Sequence[torch.Tensor], *, counted: bool) -> None: ...

    def is_same_caller(self) -> bool:
        return True

    def settle(self) -> None: ...

    def spans(self) -> list[Span]:
        return []


class SideStream:
    is_async = True

    def __init__(self, device: torch.device, depth: int) -> None:
        self.times = Times()
        self._device = device
        self._side = cuda.Stream(device)
        self._caller = cuda.current_stream(device)
        self._lead = depth + 2
        self._arrived: Any = None
        self._deliveries: deque[tuple[Any, Any, bool]] = deque()
        self._stagings: deque[tuple[Any, Any, Any]] = deque()
        self._served: Any = None
        self._recent: deque[tuple[str, str, Any, Any]] = deque(maxlen=3 * TRACED_BATCHES)

    def guard(self) -> contextlib.AbstractContextManager[Any]:
        return cuda.device(self._device.index)

    @contextlib.contextmanager
    def staging(self) -> Iterator[None]:
        self._see_caller()
        cuda.set_stream(self._side)
        try:
            yield
        finally:
            cuda.set_stream(self._caller)

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        return host.to(self._device, non_blocking=True, copy=True)

    def mark(self) -> Any:
        return _event_on(self._side)

    def follow_caller(self, tensors: Sequence[torch.Tensor]) -> None:
        """Before reading what the caller's stream wrote: these tensors, or a model's weights."""
        self._side.wait_event(_event_on(self._caller))
        self._record(tensors, self._side)

    def note_times(self, started: Any, copied: Any, done: Any) -> None:
        self._stagings.append((started, copied, done))

    def arrive(self) -> None:
        """The caller has queued its step and wants the next batch."""
        self._see_caller()
        self._arrived = _event_on(self._caller)
        while len(self._deliveries) >= self._lead:
            self._settle_delivery()
        while len(self._stagings) > self._lead and self._stagings[0][2].query():
            self._settle_staging()

    def hand_over(self, done: Any, tensors: Sequence[torch.Tensor], *, counted: bool) -> None:
        self._see_caller()
        self._caller.wait_event(done)
        self._record(tensors, self._caller)
        if self._arrived is not None:
            self._deliveries.append((self._arrived, _event_on(self._caller), counted))
            self._arrived = None

    def is_same_caller(self) -> bool:
        return current_stream_handle(self._device.index) == self._caller.cuda_stream

    def settle(self) -> None:
        """Bring `times` up to what the device has finished, without waiting for more."""
        while self._deliveries and self._deliveries[0][1].query():
            self._settle_delivery()
        while self._stagings and self._stagings[0][2].query():
            self._settle_staging()

    def spans(self) -> list[Span]:
        """The latest work on both streams, on the host's clock."""
        self._caller.synchronize()
        self._side.synchronize()
        self.settle()
        anchor = _event_on(self._side)
        anchor.synchronize()
        now = time.perf_counter()
        return [
            Span(track, name, now - first.elapsed_time(anchor) / 1000, now - last.elapsed_time(anchor) / 1000)
            for track, name, first, last in self._recent
        ]

    def _see_caller(self) -> None:
        if not self.is_same_caller():
            self._caller = cuda.current_stream(self._device)

    def _record(self, tensors: Sequence[torch.Tensor], stream: Any) -> None:
        for tensor in tensors:
            if tensor.device == self._device:
                for part in _dense_parts(tensor):
                    part.record_stream(stream)

    def _settle_delivery(self) -> None:
        arrived, served, counted = self._deliveries.popleft()
        # synchronize() would spin, on a core that the workers can use. The GPU has steps queued meanwhile.
        since = time.perf_counter()
        while not served.query():
            waited = time.perf_counter() - since
            if waited > _SPIN_SECONDS:
                time.sleep(min(waited / 4, 0.005))
        if counted:
            self.times.starved += max(arrived.elapsed_time(served), 0) / 1000
            self._recent.append(("GPU: caller's stream", "step", self._served or arrived, arrived))
        self._served = served

    def _settle_staging(self) -> None:
        started, copied, done = self._stagings.popleft()
        self.times.copy += started.elapsed_time(copied) / 1000
        self.times.augment += copied.elapsed_time(done) / 1000
        self._recent += (("GPU: side stream", "copy", started, copied), ("GPU: side stream", "augment", copied, done))


def _event_on(stream: Any) -> Any:
    event = cuda.Event(enable_timing=True)
    event.record(stream)
    return event


def _dense_parts(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    if tensor.layout == torch.strided:
        return (tensor,)
    if tensor.layout == torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout == torch.jagged:
        return tensor.offsets(), tensor.values()  # type: ignore[attr-defined]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def stream_for(device: torch.device, depth: int) -> Stream:
    return SideStream(device, depth) if device.type == "cuda" else NoStream()
