"""The contract between whatever makes batches and the pipeline that delivers them."""

from __future__ import annotations

from typing import Any, Protocol

from ..epochs.schedule import Schedule
from .packing import Batch


class Closed(BaseException):
    """close() was called, from another thread or a signal handler, while a feed was waiting."""


class Feed(Protocol):
    def start(self, schedule: Schedule) -> None:
        """Follow this schedule. Work that was done ahead is kept only if the schedule asks for the very same."""

    def take(self, *, block: bool) -> Batch | None:
        """The next batch, then the end of the epoch. None if it is not ready, or after the end."""

    def delivered(self) -> None:
        """One batch has reached the caller."""

    def leave_epoch(self) -> None:
        """The caller wants no more of this epoch, and will probably ask for the next."""

    def processes(self) -> list[Any]:
        """The workers."""

    def close(self) -> None: ...
