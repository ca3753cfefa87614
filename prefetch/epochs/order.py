"""The order of a map-style dataset's samples: torch's own, or with `seed=` one that is ours."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from .._seeding import OwnDraws, key_of
from .permutation import permuted
from .schedule import Indices


class Grouping(NamedTuple):
    """For rows, which are read by tensors of indices: the most batches to a task, and where."""

    batches: int
    device: torch.device


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def samplers(loader: Any) -> list[Any]:
    """The loader's sampler, its batch sampler, and the samplers that they wrap."""
    found: list[Any] = []
    queue = [loader]
    while queue:
        holder = queue.pop()
        for name in ("batch_sampler", "sampler"):
            inner = getattr(holder, name, None)
            if inner is not None and not any(inner is known for known in found):
                found.append(inner)
                queue.append(inner)
    return found


def stock_sampler(loader: DataLoader[Any]) -> Any:
    """The sampler, if it is torch's own and takes each sample once, in batches made by torch."""
    batches = index_sampler(loader)
    sampler = batches.sampler if type(batches) is BatchSampler else None
    if type(sampler) is RandomSampler:
        whole = not sampler.replacement and sampler.num_samples == len(sampler.data_source)
        return sampler if whole else None
    return sampler if type(sampler) in (SequentialSampler, DistributedSampler) else None


def is_shuffled(sampler: Any) -> bool:
    return type(sampler) is RandomSampler or (type(sampler) is DistributedSampler and sampler.shuffle)


def _spans(loader: DataLoader[Any], start: int, most: int, read: Callable[[int, int], Any]) -> Indices:
    """`read(first sample, samples)` for tasks of up to `most` batches. The first is of one, to come soon."""
    batching = index_sampler(loader)
    size, total, samples = batching.batch_size, len(batching), len(batching.sampler)
    count = 1
    while start < total:
        count = min(count, most, total - start)
        yield read(start * size, min(count * size, samples - start * size)), count
        start, count = start + count, count * 4


def torch_order(loader: DataLoader[Any], grouping: Grouping | None) -> Indices:
    """The batches of `iter(index_sampler)`, with its draws made at the same moments."""
    sampler = stock_sampler(loader)
    if grouping is None or type(sampler) not in (RandomSampler, SequentialSampler):
        return ((index, 1) for index in iter(index_sampler(loader)))
    if type(sampler) is SequentialSampler:
        size, device = len(sampler), grouping.device
        return _spans(loader, 0, grouping.batches, lambda first, count: permuted(first, 1, count, size, None, device))
    if sampler.generator is not None:  # Its state after a `break` is the user's business.
        return ((index, 1) for index in iter(index_sampler(loader)))
    return _torch_shuffle(loader, len(sampler), grouping.batches)


def _torch_shuffle(loader: DataLoader[Any], size: int, most: int) -> Indices:
    """RandomSampler's order without its list of Python ints."""
    generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))
    order = torch.randperm(size, generator=generator, device="cpu")
    yield from _spans(loader, 0, most, lambda first, count: order[first : first + count])


def seeded_order(
    loader: DataLoader[Any], seed: int, rank: int, epoch: int, start: int, grouping: Grouping | None
) -> Indices:
    sampler = stock_sampler(loader)
    if sampler is None:
        return ((index, 1) for index in _seeded_sampler(loader, seed, rank, epoch, start))
    if type(sampler) is DistributedSampler:
        # The ranks must agree, even if each was given a seed= of its own.
        size, offset, step = len(sampler.dataset), sampler.rank, sampler.num_replicas  # type: ignore[arg-type]
        key = key_of("shards", sampler.seed, epoch)
    else:
        size, offset, step, key = len(sampler), 0, 1, key_of("order", seed, rank, epoch)
    most, device = grouping or (1, None)

    def read(first: int, count: int) -> Any:
        index = permuted(offset + first * step, step, count, size, key if is_shuffled(sampler) else None, device)
        return index if grouping else index.tolist()

    return _spans(loader, start, most, read)


def _seeded_sampler(loader: DataLoader[Any], seed: int, rank: int, epoch: int, start: int) -> Iterator[Any]:
    chain = samplers(loader)
    # A sampler that shards takes its part of an order that every rank must draw alike.
    shards = any(hasattr(s, name) for s in chain for name in ("num_replicas", "num_processes", "world_size", "rank"))
    generators = {s.generator for s in chain if isinstance(getattr(s, "generator", None), torch.Generator)}
    ordered = sorted(generators, key=[getattr(s, "generator", None) for s in chain].index)
    draws = OwnDraws(key_of("order", seed, 0 if shards else rank, epoch), ordered)
    with draws:
        for sampler in chain:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        indices = iter(index_sampler(loader))
        for _ in zip(range(start), indices):
            pass
        index = next(indices, draws)
    while index is not draws:
        yield index
        with draws:
            index = next(indices, draws)
