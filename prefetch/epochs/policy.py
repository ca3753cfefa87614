"""The contract between the engine and whatever decides each epoch's number, order and seeds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from .order import Order
from .position import Position
from .schedule import Schedule


class EpochPolicy(Protocol):
    # What a second iter() does while workers are kept: starts the same iterator again, or else refuses the old one.
    restarts_iterator: bool
    follows_edits: bool  # Whether workers that are kept must be replaced once the dataset is edited.
    position: Position  # The engine counts what it delivers here.

    @property
    def keeps_workers(self) -> bool:
        """Whether one set of workers serves every epoch. If so, only one iterator runs at a time."""

    def open(self, order: Order) -> Schedule:
        """At iter()."""

    def reopen(self, order: Order) -> Schedule | None:
        """Before an iterator's first batch: another schedule, if the position was moved after iter()."""

    def skip(self, batches: int) -> None:
        """Make the next iter() leave out its epoch's first batches. It needs `seed=`."""

    def finish(self, *, is_empty: bool) -> bool:
        """The schedule has ended, maybe before any batch. Whether the same iterator goes on to the next epoch."""

    def end(self) -> None:
        """The iterator has finished, or was dropped."""

    def forget_workers(self) -> None:
        """They were ended by close() or a failure, or belong to the process that this one was forked from."""

    def set_epoch(self, epoch: int, *, running: bool) -> None: ...

    def state_dict(self, order: Order) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], order: Order) -> bool:
        """Whether the position moved."""


def announce(loader: Any, epoch: int) -> None:
    for holder in (loader, getattr(loader, "dataset", None)):
        if hasattr(holder, "set_epoch"):
            holder.set_epoch(epoch)  # type: ignore[union-attr]
