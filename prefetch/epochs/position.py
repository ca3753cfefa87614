"""Where a run stands, and the saved form of that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

VERSION = 1
NO_POSITION = "the state was saved without seed=, so it holds no position; exact resume needs seed="


class Position:
    """`batch` batches of `epoch` have been delivered."""

    def __init__(self) -> None:
        self.epoch = 0
        self.batch = 0
        self.spent = False  # A batch was taken, so the next iter() is the next epoch.
        self.chosen = False  # By set_epoch, so the epoch counts even if nothing is left of it.
        self._wanted: int | None = None
        self._ended_at: int | None = None  # The last epoch's length, if the state was saved at its end.

    def upcoming(self) -> tuple[int, int]:
        """Where the next iter() would start."""
        if self._wanted is not None:
            return self._wanted, 0
        return (self.epoch + 1, 0) if self.spent else (self.epoch, self.batch)

    def begin(self) -> None:
        if self.spent or self._wanted is not None:
            self._move_to(*self.upcoming())

    def finish(self) -> None:
        self.spent = True
        self.begin()

    def _move_to(self, epoch: int, batch: int) -> None:
        self.epoch, self.batch = epoch, batch
        self.spent = self.chosen = False
        self._wanted = self._ended_at = None

    def set_epoch(self, epoch: int, *, running: bool) -> None:
        if running and self.spent:
            self._wanted = epoch
            return
        if not self.spent and self._ended_at is not None and epoch == self.epoch - 1:
            self._move_to(epoch, self._ended_at)
        elif self.spent or epoch != self.epoch:
            self._move_to(epoch, 0)
        self.chosen = True

    def state(self, identity: dict[str, Any], length: int | None) -> dict[str, Any]:
        epoch, batch, ended_at = self.epoch, self.batch, None if self.spent else self._ended_at
        if length and batch >= length:
            epoch, batch, ended_at = epoch + 1, 0, batch
        return {"version": VERSION, **identity, "epoch": epoch, "batch": batch, "ended_at": ended_at}

    def load(self, state: Mapping[str, Any], identity: dict[str, Any]) -> None:
        """A state that is refused changes nothing."""
        check_version(state)
        if state.get("seed") is None:
            raise ValueError(f"{NO_POSITION} in the run that saves it as well")
        differences = [
            f"{name.replace('_', ' ')} was {state.get(name)!r} and is now {value!r}"
            for name, value in identity.items()
            if state.get(name) != value
        ]
        if differences:
            raise ValueError(
                f"the state is from another setup: {'; '.join(differences)}. Restore these, or leave the state "
                f"out and call set_epoch({state.get('epoch')}) to start that epoch again."
            )
        numbers = [state.get("epoch"), state.get("batch"), state.get("ended_at") or 0]
        if not all(type(number) is int and number >= 0 for number in numbers):
            raise ValueError(f"the state is damaged: its epoch and batch are {numbers[0]!r} and {numbers[1]!r}")
        self._move_to(state["epoch"], state["batch"])
        self._ended_at = state.get("ended_at")


def check_version(state: Any) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is not a CudaPrefetcher state: give what state_dict() returned")
    if state["version"] != VERSION:
        raise ValueError(
            f"the state has version {state['version']!r}, and this release reads version {VERSION}. "
            "Upgrade cuda-prefetch."
        )
