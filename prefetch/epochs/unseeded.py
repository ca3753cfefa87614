"""Without `seed=`: the unwrapped loader's own draws, made at its own moments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .._errors import warn
from .._machine import rank_and_world
from .._seeding import key_of
from .order import Order
from .policy import announce
from .position import NO_POSITION, VERSION, Position, check_version
from .samplers import samplers_in
from .schedule import Epoch, Schedule


class Unseeded:
    restarts_iterator = True
    follows_edits = False

    def __init__(self, loader: Any) -> None:
        self.position = Position()
        self._loader = loader
        self._announce = False  # set_epoch was called for the next iter().
        self._worker_seed = 0
        self._passes = 0
        self._is_persistent = False  # The unwrapped loader would now have persistent workers.

    @property
    def keeps_workers(self) -> bool:
        return self._is_persistent

    def open(self, order: Order) -> Schedule:
        loader, indices = self._loader, order.as_torch()
        self.position.begin()
        self._passes += 1
        is_fresh = order.draws_worker_seed and not self._is_persistent
        if is_fresh:
            generator = getattr(loader, "generator", None)
            self._worker_seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
            if getattr(loader, "num_workers", 0):  # Then torch calls iter(sampler) a second time.
                indices, self._is_persistent = order.as_torch(), loader.persistent_workers
        elif not order.draws_worker_seed:
            self._worker_seed = torch.initial_seed()
        key = key_of(self._worker_seed, rank_and_world()[0], 0 if is_fresh else self._passes)
        epoch, self._announce = Epoch.new(self.position.epoch, key, announce=self._announce, repeatable=False), False
        return Schedule(epoch, indices, self._worker_seed)

    def reopen(self, order: Order) -> None:
        return None

    def skip(self, batches: int) -> None:
        raise ValueError("leaving batches out without reading them needs seed=")

    def finish(self, *, is_empty: bool) -> bool:
        self.position.finish()
        return False

    def end(self) -> None:
        return None

    def forget_workers(self) -> None:
        self._is_persistent = False

    def set_epoch(self, epoch: int, *, running: bool) -> None:
        self.position.set_epoch(epoch, running=running)
        self._announce = True
        for sampler in samplers_in(self._loader):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        announce(self._loader, epoch)

    def state_dict(self, order: Order) -> dict[str, Any]:
        return {"version": VERSION, "seed": None}

    def load_state_dict(self, state: Mapping[str, Any], order: Order) -> bool:
        check_version(state)
        if state.get("seed") is not None:
            raise ValueError(f"the state is from another setup: seed was {state['seed']!r} and is now None. Pass it.")
        warn(f"{NO_POSITION}. The epoch starts again.")
        return False
