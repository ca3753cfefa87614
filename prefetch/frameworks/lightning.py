"""Lightning rebuilds a loader from its attributes, and expects to find a DataLoader's on any."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .._torch_private import copy_of_loader
from ..readers.base import is_data_loader

LOADER_ARGUMENTS = frozenset(inspect.signature(DataLoader.__init__).parameters) - {"self"}


def rebuilt(loader: Any, changes: dict[str, Any]) -> Any:
    """The loader with other DataLoader arguments: how Lightning puts in its distributed sampler."""
    unknown = sorted(changes.keys() - LOADER_ARGUMENTS)
    if unknown:
        raise TypeError(f"CudaPrefetcher got an unexpected argument {unknown[0]!r}")
    if not {"sampler", "batch_sampler"} <= changes.keys():
        raise TypeError(f"{min(changes)}= is an argument of the DataLoader; give it there, not to CudaPrefetcher")
    if not is_data_loader(loader) or isinstance(loader.dataset, IterableDataset):
        return loader
    settings = {
        name: getattr(loader, name) for name in ("dataset", "batch_size", "drop_last", "collate_fn", "generator")
    }
    ordering = (*settings, "sampler", "batch_sampler", "shuffle")
    stock = DataLoader(**{**settings, **{name: value for name, value in changes.items() if name in ordering}})
    return copy_of_loader(loader, **{name: getattr(stock, name) for name in ordering[:-1]})


class Batches(IterableDataset[Any]):
    """Shows an iterable that is no DataLoader to code that expects to find a dataset."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)
