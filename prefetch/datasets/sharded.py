"""Sharded: a stream that is split over ranks and workers before anything is parsed."""

from __future__ import annotations

import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from .._errors import warn
from .._machine import rank_and_world
from .._moved import public
from .._options import check_count
from .._seeding import key_of


class _Part(NamedTuple):
    """Samples start, start + step, ... before stop, of one source."""

    source: int
    start: int = 0
    stop: int | None = None
    step: int = 1


def _deal(parts: list[_Part], reader: int, readers: int) -> list[_Part]:
    """Whole parts if there are enough; else the readers of a part take turns at its samples."""
    if len(parts) >= readers or not parts:
        return parts[reader::readers]
    turn, place = divmod(reader, len(parts))
    part, sharing = parts[place], len(range(place, readers, len(parts)))
    return [part._replace(start=part.start + turn * part.step, step=part.step * sharing)]


def _cut(order: list[int], counts: Sequence[int], first: int, size: int) -> list[_Part]:
    """Samples first to first + size of the sources laid end to end."""
    parts = []
    for source in order:
        if first < counts[source] and first + size > 0 and size > 0:
            parts.append(_Part(source, max(first, 0), min(first + size, counts[source])))
        first -= counts[source]
    return parts


def _shuffled(samples: Iterator[Any], size: int, draws: random.Random) -> Iterator[Any]:
    buffer = list(itertools.islice(samples, size))
    for sample in samples:
        at = draws.randrange(size)
        yield buffer[at]
        buffer[at] = sample
    draws.shuffle(buffer)
    yield from buffer


@public
class Sharded(IterableDataset[Any]):
    """Each sample of `sources` once an epoch, over all ranks and workers.

    Args:
        sources: File paths, or anything else that `read` takes. The same list on every rank.
        read: Yields the samples of one source, in the same order every time.
        shuffle: The size of each worker's shuffle buffer. Above 0 the sources are shuffled too.
        length: Gives every rank as many samples. A list of the samples in each source splits them
            exactly. With only their total, a worker that runs short repeats samples of its own.
    """

    def __init__(
        self,
        sources: Iterable[Any],
        read: Callable[[Any], Iterable[Any]],
        *,
        shuffle: int = 0,
        length: int | Sequence[int] | None = None,
    ) -> None:
        if isinstance(sources, (str, bytes, os.PathLike)):
            raise TypeError(f"sources must be a list, not the one path {sources!r}; use sorted(glob(...))")
        if isinstance(sources, (set, frozenset)):
            raise TypeError("sources must have the same order on every rank, and a set does not; sort it")
        self.sources = list(sources)
        if not self.sources:
            raise ValueError("sources is empty; check the path or pattern that it came from")
        if not callable(read):
            raise TypeError(f"read must be a function that yields the samples of one source, not {read!r}")
        check_count("shuffle, the size of the shuffle buffer,", shuffle, 0)
        self._counts = [int(count) for count in length] if isinstance(length, Iterable) else None
        if self._counts is not None and (len(self._counts) != len(self.sources) or min(self._counts) < 0):
            raise ValueError(f"length must be a total, or one count for each of the {len(self.sources)} sources")
        self._total: Any = length if self._counts is None else sum(self._counts)
        if self._total is not None:
            check_count("length", self._total)
        self.read = read
        self.shuffle = shuffle
        self._shared_epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()
        self._own_epoch: int | None = None
        self._ranks = (0, 1)
        self._warned = False
        self._warn_of_uneven_ranks()

    def set_epoch(self, epoch: int) -> None:
        """Deals the sources out anew. It reaches a DataLoader's persistent workers too."""
        if get_worker_info() is None:
            self._shared_epoch.fill_(epoch)
        else:  # One worker may be an epoch ahead of another.
            self._own_epoch = epoch

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group to ask."""
        return {**vars(self), "_ranks": self._rank_and_world()}

    def _rank_and_world(self) -> tuple[int, int]:
        return self._ranks if get_worker_info() is not None and self._ranks[1] > 1 else rank_and_world()

    def _warn_of_uneven_ranks(self) -> None:
        if self._total is None and self._rank_and_world()[1] > 1 and not self._warned:
            self._warned = True
            warn(
                "Sharded has no length=, so ranks may get different numbers of batches, and DDP hangs when one "
                "runs out. Pass length=, best as the number of samples in each source."
            )

    def __len__(self) -> int:
        """The samples of one rank."""
        if self._total is None:
            raise TypeError("this Sharded does not know its length; pass length=")
        return self._total // self._rank_and_world()[1]

    def _quotas(self, workers: int) -> list[int] | None:
        """Exactly how many samples each worker of a rank yields, if that is fixed."""
        if self._total is None or (self._counts is None and self._rank_and_world()[1] == 1):
            return None
        return [len(range(worker, len(self), workers)) for worker in range(workers)]

    def __iter__(self) -> Iterator[Any]:
        rank, world = self._rank_and_world()
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if worker == 0:
            self._warn_of_uneven_ranks()
        epoch = int(self._shared_epoch) if self._own_epoch is None else self._own_epoch
        order = list(range(len(self.sources)))
        if self.shuffle:  # Every reader must deal alike, so this takes nothing from their own seeds.
            random.Random(key_of("sources", epoch)).shuffle(order)

        quotas = self._quotas(workers)
        if self._counts is not None and quotas is not None:
            parts = _cut(order, self._counts, rank * len(self) + sum(quotas[:worker]), quotas[worker])
        else:
            parts = _deal(_deal([_Part(source) for source in order], rank, world), worker, workers)
        draws = random.Random(key_of(int(torch.randint(1 << 62, (), device="cpu")), rank, epoch) if self.shuffle else 0)
        if self.shuffle:
            draws.shuffle(parts)

        if quotas is None:
            samples: Iterator[Any] = itertools.islice(self._read_parts(parts), self._total)
        elif self._counts is not None:
            samples = self._read_parts(parts)
        else:
            samples = itertools.islice(self._repeated(parts, order, quotas[worker]), quotas[worker])
        return _shuffled(samples, self.shuffle, draws) if self.shuffle else samples

    def _repeated(self, parts: list[_Part], order: list[int], quota: int) -> Iterator[Any]:
        count = 0
        for count, sample in enumerate(self._read_parts(parts), 1):  # noqa: B007
            yield sample
        warn(
            f"a worker's share of the stream has {count:,} samples and length= asks for {quota:,}, so it repeats "
            "some while others are left out. Pass length= as the number of samples in each source to split exactly."
        )
        again = parts if count else [_Part(source) for source in order]
        while True:
            before = count
            for count, sample in enumerate(self._read_parts(again), before + 1):  # noqa: B007
                yield sample
            if count == before:
                raise ValueError("read() yields no sample for any source, so length= cannot be met")

    def _read_parts(self, parts: list[_Part]) -> Iterator[Any]:
        for part in parts:
            source, count = self.sources[part.source], 0
            try:
                samples = iter(self.read(source))
                for count, sample in enumerate(itertools.islice(samples, *part[1:]), 1):  # noqa: B007
                    yield sample
                has_more = self._counts is not None and part.stop == self._counts[part.source]
                has_more = has_more and next(samples, self) is not self
            except Exception as error:
                _name_source(error, source)
                raise
            if part.stop is not None and (has_more or count < part.stop - part.start):
                raise ValueError(
                    f"source {source!r} has {'more' if has_more else 'fewer'} samples than length= says; count it again"
                )


def batches_of(loader: Any) -> int | None:
    """A loader's exact length over a Sharded. torch's overlooks that each worker batches alone."""
    dataset = getattr(loader, "dataset", None)
    quotas = dataset._quotas(max(loader.num_workers, 1)) if type(dataset) is Sharded else None
    if quotas is None:
        return None
    size = loader.batch_size or 1
    return sum(quota // size if loader.drop_last else -(-quota // size) for quota in quotas)


def _name_source(error: Exception, source: Any) -> None:
    """Put the source into the error's message, keeping its type."""
    where = f"in source {os.fspath(source) if isinstance(source, os.PathLike) else source!r:.300}"
    if isinstance(error, UnicodeError) and hasattr(error, "reason"):
        error.reason = f"{error.reason} ({where})"
        error.args = (*error.args[:-1], error.reason)  # What a worker pickles.
    elif isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror} ({where})"
    else:
        error.args = (f"{error.args[0] if error.args else ''} ({where})", *error.args[1:])
