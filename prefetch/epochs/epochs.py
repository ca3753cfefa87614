"""Opens a loader's epochs under either contract, and keeps its samplers told."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from .._machine import rank_and_world
from .._seeding import key_of
from ..readers.kinds import Kind
from . import order
from .order import length_of
from .schedule import Epoch, Indices, Schedule


class Epochs:
    def __init__(self, loader: Any, kind: Kind, seed: int | None) -> None:
        self._loader = loader
        self._kind = kind
        self._seed = seed
        self._samplers = [sampler for sampler in order.samplers(loader) if hasattr(sampler, "set_epoch")]
        self._told: list[Any] = [0] * len(self._samplers)  # Each one's epoch, as we last left it.
        self._passes = 0
        self.base_seed = 0  # The workers'.

    def tell_samplers(self, epoch: int) -> None:
        for sampler in self._samplers:
            sampler.set_epoch(epoch)
        self._remember()

    def _remember(self) -> None:
        self._told = [getattr(sampler, "epoch", 0) for sampler in self._samplers]

    def set_on_sampler(self) -> int | None:
        """The epoch that somebody has given a sampler behind our back, as Lightning does."""
        before = self._told
        self._remember()
        return next((now for now, then in zip(self._told, before) if now != then and type(now) is int), None)

    def _steps(self, start: int) -> Indices:
        """The tasks of a source that has no sampler."""
        if self._kind is Kind.GENERATED:
            steps = length_of(self._loader)
            return itertools.repeat((None, 1)) if steps is None else itertools.repeat((None, 1), max(steps - start, 0))
        return itertools.repeat((self._loader.batch_size if self._kind is Kind.STREAM else None, 1))

    def unseeded(self, epoch: int, announce: bool, grouping: order.Grouping | None, *, fresh: bool) -> Schedule:
        """Makes the draws that iter(loader) would. `fresh` is false if it would reuse its workers."""
        loader = self._loader
        indices = order.torch_order(loader, grouping) if self._kind is Kind.MAP else self._steps(0)
        if self._kind is Kind.OPAQUE:
            self.base_seed = torch.initial_seed()
        elif fresh:
            generator = getattr(loader, "generator", None)
            self.base_seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
            if self._kind is Kind.MAP and loader.num_workers:
                indices = order.torch_order(loader, grouping)
        self._passes += 1
        key = key_of(self.base_seed, rank_and_world()[0], self._passes if self._kind is Kind.OPAQUE or not fresh else 0)
        return Schedule(Epoch.new(epoch, key, 0, announce), indices, None)

    def seeded(self, epoch: int, start: int, grouping: order.Grouping | None) -> Schedule:
        seed, rank = self._seed or 0, rank_and_world()[0]
        self.base_seed = key_of("workers", seed, rank) >> 1

        def open_epoch(number: int, start: int = 0) -> tuple[Epoch, Indices]:
            opened = Epoch.new(number, key_of("batches", seed, rank, number), start, True)
            if self._kind is not Kind.MAP:
                return opened, self._steps(start)
            return opened, self._watched(order.seeded_order(self._loader, seed, rank, number, start, grouping))

        # What we cannot take over may give its batches only once.
        return Schedule(*open_epoch(epoch, start), None if self._kind is Kind.OPAQUE else open_epoch)

    def _watched(self, indices: Indices) -> Indices:
        """Reading on into an epoch tells a custom sampler of it, which is not the user's doing."""
        if not self._samplers or order.stock_sampler(self._loader) is not None:
            yield from indices
            return
        for item in indices:
            self._remember()
            yield item
        self._remember()

    def identity(self) -> dict[str, Any]:
        """What must be the same for a saved position to mean the same."""
        loader = self._loader
        chain = order.samplers(loader) if self._kind is Kind.MAP else []
        shards = next((sampler for sampler in chain if isinstance(sampler, DistributedSampler)), None)
        sizes = (getattr(holder, "batch_size", None) for holder in (loader, *chain))
        stock = order.stock_sampler(loader) if self._kind is Kind.MAP else None
        return {
            "seed": self._seed,
            "world_size": shards.num_replicas if shards else rank_and_world()[1],
            "dataset_length": length_of(getattr(loader, "dataset", loader)),
            "batch_size": next((size for size in sizes if type(size) is int), None),
            "shuffle": None if stock is None else bool(order.is_shuffled(stock)),
            "sampler_seed": int(shards.seed) if shards else None,
            "batches": length_of(loader) if self._kind is Kind.MAP else None,
            "worker_count": max(loader.num_workers, 1) if self._kind is Kind.STREAM else None,
        }
