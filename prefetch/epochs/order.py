"""The order of an epoch's tasks: torch's own, or with `seed=` one that is ours."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from .._seeding import OwnDraws, key_of
from .permutation import permuted
from .samplers import index_sampler, is_shuffled, length_of, rehearsal_of, samplers_in, stock_sampler
from .schedule import Indices

_SIGNS_OF_SHARDING = ("num_replicas", "num_processes", "world_size", "rank")


class Order(Protocol):
    """What an epoch policy needs to know about a source."""

    @property
    def draws_worker_seed(self) -> bool:
        """False if the source's own iter() does that."""

    def as_torch(self) -> Indices:
        """With the DataLoader's draws, made at the same moments."""

    def keyed(self, seed: int, rank: int, epoch: int, start: int) -> Indices: ...

    def rehearsed(self, seed: int, rank: int, epoch: int) -> Indices | None:
        """What keyed() will give if nothing is edited, leaving the user's objects as they are."""

    def exact_length(self) -> int | None: ...

    def identity(self) -> dict[str, Any]:
        """The entries of a saved state that only this kind of source has."""


class Repeated(NamedTuple):
    """The order of a source without a sampler: the same task again and again."""

    each: Any
    steps: int | None = None
    draws_worker_seed: bool = True
    worker_count: int | None = None  # If the batches depend on it.

    def as_torch(self) -> Indices:
        return self.keyed(0, 0, 0, 0)

    def keyed(self, seed: int, rank: int, epoch: int, start: int) -> Indices:
        task = (self.each, 1)
        return itertools.repeat(task) if self.steps is None else itertools.repeat(task, max(self.steps - start, 0))

    def rehearsed(self, seed: int, rank: int, epoch: int) -> Indices:
        return self.as_torch()

    def exact_length(self) -> int | None:
        return self.steps

    def identity(self) -> dict[str, Any]:
        return {"worker_count": self.worker_count}


class Grouping(NamedTuple):
    """For rows, which are read by tensors of indices: the most batches to a task, and where."""

    batches: int
    device: torch.device | None  # None gives NumPy arrays, for workers: a tensor's slice pickles the whole tensor.


class Sampled:
    """The order of a map-style dataset."""

    draws_worker_seed = True

    def __init__(self, loader: DataLoader[Any], grouping: Grouping | None = None) -> None:
        self._loader = loader
        self._grouping = grouping

    def as_torch(self) -> Indices:
        sampler, grouping = stock_sampler(self._loader), self._grouping
        if grouping and type(sampler) is SequentialSampler:
            size = len(sampler)
            return self._spans(0, lambda first, count: permuted(first, 1, count, size, None, grouping.device))
        # The state of a sampler's own generator after a `break` is the user's business.
        if type(sampler) is RandomSampler and sampler.generator is None:
            return self._torch_shuffle(len(sampler))
        return zip(iter(index_sampler(self._loader)), itertools.repeat(1))

    def _torch_shuffle(self, size: int) -> Indices:
        """RandomSampler's order without its list of Python ints."""
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))
        order = torch.randperm(size, generator=generator, device="cpu")
        values = order.numpy()

        def read(first: int, count: int) -> Any:
            return order[first : first + count] if self._grouping else values[first : first + count].tolist()

        yield from self._spans(0, read)

    def _spans(self, start: int, read: Callable[[int, int], Any]) -> Indices:
        """`read(first sample, samples)` for each task. The first is of one batch, to come soon."""
        batching = index_sampler(self._loader)
        size, total, samples = batching.batch_size, len(batching), len(batching.sampler)
        count, most = 1, self._grouping.batches if self._grouping else 1
        while start < total:
            count = min(count, most, total - start)
            index = read(start * size, min(count * size, samples - start * size))
            yield index.numpy() if self._grouping and self._grouping.device is None else index, count
            start, count = start + count, count * 4

    def keyed(self, seed: int, rank: int, epoch: int, start: int) -> Indices:
        loader, grouping = self._loader, self._grouping
        sampler = stock_sampler(loader)
        if sampler is None:
            return _on_own_draws([index_sampler(loader), *samplers_in(loader)], seed, rank, epoch, start)
        if type(sampler) is DistributedSampler:
            # The ranks must agree, even if each was given a seed= of its own.
            size, offset, step = len(sampler.dataset), sampler.rank, sampler.num_replicas  # type: ignore[arg-type]
            key = key_of("shards", sampler.seed, epoch)
        else:
            size, offset, step, key = len(sampler), 0, 1, key_of("order", seed, rank, epoch)
        shuffle, device = key if is_shuffled(sampler) else None, grouping.device if grouping else None

        def read(first: int, count: int) -> Any:
            index = permuted(offset + first * step, step, count, size, shuffle, device)
            return index if grouping else index.tolist()

        return self._spans(start, read)

    def rehearsed(self, seed: int, rank: int, epoch: int) -> Indices | None:
        if stock_sampler(self._loader) is not None:
            return self.keyed(seed, rank, epoch, 0)
        chain = rehearsal_of(self._loader)
        return None if chain is None else _on_own_draws(chain, seed, rank, epoch, 0)

    def exact_length(self) -> int | None:
        return length_of(self._loader)

    def identity(self) -> dict[str, Any]:
        chain, stock = samplers_in(self._loader), stock_sampler(self._loader)
        sizes = (getattr(holder, "batch_size", None) for holder in (self._loader, *chain))
        shards = next((sampler for sampler in chain if isinstance(sampler, DistributedSampler)), None)
        return {
            "batch_size": next((size for size in sizes if type(size) is int), None),
            "shuffle": None if stock is None else bool(is_shuffled(stock)),
            "batches": self.exact_length(),
            **({} if shards is None else {"world_size": shards.num_replicas, "sampler_seed": int(shards.seed)}),
        }


def _on_own_draws(chain: list[Any], seed: int, rank: int, epoch: int, start: int) -> Indices:
    """Iterates chain[0], a sampler that is not torch's plain shuffle. The rest are all of the loader's samplers."""
    samplers = chain[1:]
    # A sampler that shards takes its part of an order that every rank must draw alike.
    shards = any(hasattr(sampler, name) for sampler in samplers for name in _SIGNS_OF_SHARDING)
    held = (getattr(sampler, "generator", None) for sampler in samplers)
    generators = list(dict.fromkeys(value for value in held if isinstance(value, torch.Generator)))
    draws = OwnDraws(key_of("order", seed, 0 if shards else rank, epoch), generators)
    with draws:
        for sampler in samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        indices = iter(chain[0])
        for _ in zip(range(start), indices):
            pass
        index = next(indices, draws)
    while index is not draws:
        yield index, 1
        with draws:
            index = next(indices, draws)
