"""With `seed=`: every draw is a function of seed, rank, epoch and batch number."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Mapping
from typing import Any

from .._errors import warn
from .._machine import rank_and_world
from .._seeding import OwnDraws, key_of, set_epoch_seed
from .order import Order, Sampled
from .policy import announce
from .position import Position
from .samplers import SamplerEpochs, length_of
from .schedule import Epoch, Indices, Schedule

# By the id of a loader or dataset, the setups with which a prefetcher has run its epoch 0.
_first_epochs: dict[int, set[str]] = {}


class Seeded:
    restarts_iterator = False
    follows_edits = True
    keeps_workers = True

    def __init__(self, loader: Any, seed: int) -> None:
        self.position = Position()
        self._loader = loader
        self._seed = seed
        self._samplers = SamplerEpochs(loader)
        self._opened: tuple[int, int] | None = None
        self._announced: int | None = None  # The epoch that set_epoch gave the dataset for the next iter().
        self._skipped = 0
        self._setup = ""
        self._is_steered = False  # The user has chosen an epoch or loaded a state.

    def open(self, order: Order) -> Schedule:
        position, rank = self.position, rank_and_world()[0]
        position.begin()
        self._follow_samplers()
        if self._skipped:
            position.batch, position.chosen, self._skipped = self._skipped, True, 0
        if self._opened is None:
            self._setup = f"{rank} {self._identity(order)}"
            self._warn_of_a_repeat()
        epoch, start = self._opened = position.epoch, position.batch
        self._samplers.tell(epoch)
        # The sampler may ask the dataset for its length, which may depend on the epoch.
        if isinstance(order, Sampled) and self._announced != epoch:
            self._announce(epoch)
        self._announced = None
        schedule = self._schedule(epoch, start, self._watched(order.keyed(self._seed, rank, epoch, start)))
        schedule.guess_next = functools.partial(self._guess, order, epoch + 1)
        return schedule

    def reopen(self, order: Order) -> Schedule | None:
        self._follow_samplers()
        return None if self.position.upcoming() == self._opened else self.open(order)

    def skip(self, batches: int) -> None:
        self._skipped, self._is_steered = batches, True

    def _key(self, epoch: int) -> int:
        return key_of("batches", self._seed, rank_and_world()[0], epoch)

    def _schedule(self, number: int, start: int, indices: Indices) -> Schedule:
        epoch = Epoch.new(number, self._key(number), start, announce=True, repeatable=True)
        return Schedule(epoch, indices, key_of("workers", self._seed, rank_and_world()[0]) >> 1)

    def _guess(self, order: Order, epoch: int) -> Schedule | None:
        indices = order.rehearsed(self._seed, rank_and_world()[0], epoch)
        return None if indices is None else self._schedule(epoch, 0, indices)

    def _watched(self, indices: Indices) -> Indices:
        """A sampler that counts its own epochs changes them while it is iterated, which is not the user's doing."""
        if not self._samplers.samplers:
            return indices

        def pull() -> Any:
            self._samplers.notice()
            try:
                return next(indices, None)
            finally:
                self._samplers.remember()

        return iter(pull, None)

    def _follow_samplers(self) -> None:
        epoch = self._samplers.asked_for()
        if epoch is not None:
            self._is_steered = True
            self.position.set_epoch(epoch, running=False)

    def _announce(self, epoch: int) -> None:
        if hasattr(self._loader, "set_epoch") or hasattr(getattr(self._loader, "dataset", None), "set_epoch"):
            with OwnDraws(set_epoch_seed(self._key(epoch)), once=True):
                announce(self._loader, epoch)

    def _holders(self) -> list[Any]:
        return [self._loader, getattr(self._loader, "dataset", self._loader)]

    def _warn_of_a_repeat(self) -> None:
        if not self._is_steered and any(self._setup in _first_epochs.get(id(holder), ()) for holder in self._holders()):
            warn(
                f"another CudaPrefetcher has already run epoch 0 of this data with seed={self._seed}, and this one "
                "repeats its order and random draws. Wrap the loader once, before the epoch loop, or call set_epoch."
            )

    def finish(self, *, is_empty: bool) -> bool:
        # A stream's state cannot know that it was saved on the epoch's last batch.
        was_saved_at_end = is_empty and self.position.batch > 0 and not self.position.chosen
        self.position.finish()
        return was_saved_at_end

    def end(self) -> None:
        position = self.position
        if self._is_steered or (position.epoch, position.batch) < (0, 2):  # A look at one batch is no epoch.
            return
        for holder in self._holders():
            with contextlib.suppress(TypeError):  # Lists and the like take no weak reference.
                if id(holder) not in _first_epochs:
                    weakref.finalize(holder, _first_epochs.pop, id(holder), None)
                _first_epochs.setdefault(id(holder), set()).add(self._setup)

    def forget_workers(self) -> None:
        return None

    def set_epoch(self, epoch: int, *, running: bool) -> None:
        self.position.set_epoch(epoch, running=running)
        self._is_steered = True
        if running and self.position.spent:  # The sampler and the dataset hear of it when the running epoch is over.
            return
        self._samplers.tell(epoch)
        self._announce(epoch)
        self._announced = epoch

    def _identity(self, order: Order) -> dict[str, Any]:
        """What must be the same for a saved position to mean the same."""
        size = getattr(self._loader, "batch_size", None)
        return {
            "seed": self._seed,
            "world_size": rank_and_world()[1],
            "dataset_length": length_of(getattr(self._loader, "dataset", self._loader)),
            "batch_size": size if type(size) is int else None,
            **dict.fromkeys(("shuffle", "sampler_seed", "batches", "worker_count")),
            **order.identity(),
        }

    def state_dict(self, order: Order) -> dict[str, Any]:
        if self._opened is None:
            self._follow_samplers()
        return self.position.state(self._identity(order), order.exact_length())

    def load_state_dict(self, state: Mapping[str, Any], order: Order) -> bool:
        self.position.load(state, self._identity(order))
        self._is_steered = True
        self._samplers.tell(self.position.epoch)
        return True
