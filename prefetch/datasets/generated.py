"""Generated: batches that are computed, not loaded."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from .._moved import public
from .._options import check_count


@public
class Generated(IterableDataset[Any]):
    """Batches made by `sample(generator)`, which should draw from it and build on `generator.device`.

    Args:
        sample: Returns one whole batch. CudaPrefetcher calls it on the side stream.
        steps: Batches in an epoch. The default never ends.
    """

    def __init__(self, sample: Callable[[torch.Generator], Any], steps: int | None = None) -> None:
        if not callable(sample):
            raise TypeError(f"sample must be a function from a torch.Generator to a batch, not {sample!r}")
        if steps is not None:
            check_count("steps", steps, 0)
        self.sample = sample
        self.steps = steps

    def __len__(self) -> int:
        if self.steps is None:
            raise TypeError("this Generated never ends; give it steps= for a length")
        return self.steps

    def __iter__(self) -> Iterator[Any]:
        """Without a CudaPrefetcher, the batches are made on the CPU."""
        generator = torch.Generator().manual_seed(int(torch.randint(1 << 62, (), device="cpu")))
        info = torch.utils.data.get_worker_info()
        first, step = (info.id, info.num_workers) if info else (0, 1)
        for _ in itertools.count() if self.steps is None else range(first, self.steps, step):
            yield self.sample(generator)
