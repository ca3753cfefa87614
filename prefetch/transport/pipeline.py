"""The batches that are on the device, or on their way there, ahead of the caller. They are all of one epoch."""

from __future__ import annotations

import contextlib
import operator
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from .._torch_private import is_profiling
from ..epochs.schedule import Schedule
from .feed import Feed
from .packing import Batch
from .staging import Stager
from .stream import Stream

if TYPE_CHECKING:
    from .ring import Ring

Result = TypeVar("Result")

_UNFINISHED = operator.attrgetter("unfinished")


def _profiled(name: str, work: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    with torch.profiler.record_function(name):  # Under emit_nvtx too.
        return work(*args, **kwargs)


def _ranged(name: str, work: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    torch.cuda.nvtx.range_push(name)
    try:
        return work(*args, **kwargs)
    finally:
        torch.cuda.nvtx.range_pop()


def _unnamed(name: str, work: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    return work(*args, **kwargs)


class Pipeline:
    def __init__(self, feed: Feed, stager: Stager, ring: Ring | None, stream: Stream, ahead: int) -> None:
        self.feed = feed
        self.ring = ring
        self.is_closed = False
        self._stager = stager
        self._stream = stream
        self._ahead = ahead
        self._staged: deque[Batch] = deque()

    def start(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._staged.clear()
        self.feed.start(schedule)

    def leave_epoch(self) -> None:
        self._staged.clear()
        self.feed.leave_epoch()

    def pop(self) -> Batch:
        """Blocks only for the batch that is due, then stages what is ready behind it."""
        return self._guarded(self._pop)

    def is_at_end(self) -> bool:
        """Whether the epoch has no batch left. It waits to find out."""
        if not self._staged:
            self._guarded(lambda: self._stage_one(True))
        return not self._staged or not self._staged[0].task.batches

    def _pop(self) -> Batch:
        staged = self._staged
        if not staged:
            self._stage_one(True)
        due = staged.popleft()
        self.feed.delivered()
        while due.unfinished is not None:
            self._stream.wait_for(due.unfinished)
            self._stager.finish(due)
        # Batches are finished in order, and before later ones are queued in front of their last events.
        for batch in staged:
            if batch.unfinished is not None and (batch.waits is None or batch.unfinished.query()):
                self._stager.finish(batch)
            if batch.unfinished is not None:
                break
        while due.task.batches and len(staged) < self._ahead and self._stage_one(False):
            pass
        return due

    def _stage_one(self, block: bool) -> bool:
        batch = self._load(block)
        if batch is not None:
            self._stage(batch)
        return batch is not None

    def _naming(self) -> Callable[..., Any]:
        return _profiled if is_profiling() else _ranged if self._stream.is_async else _unnamed

    def _load(self, block: bool) -> Batch | None:
        return self._naming()("prefetch.load", self.feed.take, block=block)

    def _stage(self, batch: Batch) -> None:
        staged, named = self._staged, self._naming()
        named("prefetch.stage", self._stager.stage, batch, self.ring, finishes=not any(map(_UNFINISHED, staged)))
        staged.append(batch)

    def _guarded(self, work: Callable[[], Result]) -> Result:
        """The caller's modes would leak into batches that it gets later, in other modes."""
        with self._stream.guard():
            if not (
                torch.is_inference_mode_enabled()
                or torch.is_autocast_enabled("cuda")
                or torch.is_autocast_enabled("cpu")
            ):
                return work()
            with contextlib.ExitStack() as modes:
                needs_grad = torch.is_grad_enabled()
                modes.enter_context(torch.inference_mode(False))
                modes.enter_context(torch.set_grad_enabled(needs_grad))
                for kind in ("cuda", "cpu"):
                    if torch.is_autocast_enabled(kind):
                        modes.enter_context(torch.autocast(kind, enabled=False))
                return work()

    def close(self) -> None:
        self._staged.clear()
        self.is_closed = True
        self.feed.close()
