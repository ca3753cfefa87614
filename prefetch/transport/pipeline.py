"""The batches that are on the device, or on their way there, ahead of the caller."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._torch_private import is_profiling
from ..epochs.schedule import Schedule
from .feed import Feed
from .ring import Ring
from .staging import Staged, Stager
from .stream import NoStream

Result = TypeVar("Result")


class Pipeline:
    def __init__(self, feed: Feed, stager: Stager, ring: Ring, stream: NoStream, ahead: int) -> None:
        self.feed = feed
        self._stager = stager
        self._ring = ring
        self._stream = stream
        self._ahead = ahead
        self._staged: deque[Staged] = deque()

    def start(self, schedule: Schedule) -> None:
        self._staged.clear()
        self.feed.start(schedule)

    def pop(self) -> Staged:
        """Blocks only for the batch that is due, then stages what is ready behind it."""
        return self._guarded(self._pop)

    def is_at_end(self, *, block: bool) -> bool:
        """Whether the epoch is known to have no batch left."""
        if not self._staged:
            self._guarded(lambda: self._stage_one(block))
        return bool(self._staged) and not self._staged[0].parcel.task.batches

    def _pop(self) -> Staged:
        if not self._staged:
            self._stage_one(True)
        due = self._staged.popleft()
        if not due.parcel.task.batches:
            self.feed.schedule.epoch_delivered()
        self.feed.delivered()
        while due.parcel.task.batches and len(self._staged) < self._ahead and self._stage_one(False):
            pass
        return due

    def _stage_one(self, block: bool) -> bool:
        parcel = self._named("prefetch.load", self.feed.take, block=block)
        if parcel is not None:
            self._staged.append(self._named("prefetch.stage", self._stager.stage, parcel, self._ring))
        return parcel is not None

    def _named(self, name: str, work: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        if is_profiling():  # Under emit_nvtx too.
            with torch.profiler.record_function(name):
                return work(*args, **kwargs)
        if not self._stream.is_async:
            return work(*args, **kwargs)
        torch.cuda.nvtx.range_push(name)
        try:
            return work(*args, **kwargs)
        finally:
            torch.cuda.nvtx.range_pop()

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
        self.feed.close()
