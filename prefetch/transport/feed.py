"""The contract between whatever makes batches and the pipeline that delivers them."""

from __future__ import annotations

from ..epochs.schedule import Schedule, Task
from .packing import Parcel


class Feed:
    schedule: Schedule
    _serial = -1
    _count = 0

    def start(self, schedule: Schedule) -> None:
        """Drop whatever was read ahead, and follow this schedule."""
        raise NotImplementedError

    def take(self, *, block: bool) -> Parcel | None:
        """The next parcel, or None if it is not ready or the schedule has no more."""
        raise NotImplementedError

    def delivered(self) -> None:
        """One parcel has reached the caller."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def _numbered(self, task: Task) -> Task | None:
        """A stream's batch with its place in the epoch, or None if a resumed run has had it."""
        if task.epoch.serial != self._serial:
            self._serial, self._count = task.epoch.serial, 0
        self._count += 1
        return task._replace(number=self._count - 1) if self._count > task.epoch.start else None
