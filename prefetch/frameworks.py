"""What Lightning and Accelerate need from a loader."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ._torch_private import copy_of_loader
from .engine import Engine
from .readers.base import is_data_loader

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


def is_prepared(loader: Any) -> bool:
    return type(loader).__module__ == "accelerate.data_loader"


def base_of_prepared(loader: Any) -> Any:
    """The DataLoader inside one of Accelerate's, if we can do the wrapper's work ourselves."""
    is_shard = is_prepared(loader) and type(loader).__name__ == "DataLoaderShard"
    return loader.base_dataloader if is_shard and not loader.use_stateful_dataloader else None


def iterate_prepared(prepared: Any, engine: Engine) -> Iterator[Any]:
    """Accelerate syncs gradients when `end_of_dataloader` is set, so it must follow delivery, not reading."""
    if engine.options.seed is None:
        if prepared.rng_types is not None:
            utilities = importlib.import_module("accelerate.utils")
            utilities.synchronize_rng_states(prepared.rng_types, prepared.synchronized_generator)
        engine.set_epoch(prepared.iteration)
    prepared.begin()
    try:
        for number, batch in enumerate(run := engine.start()):
            prepared.end_of_dataloader = run.is_at_end()
            if number >= prepared.skip_batches:
                yield batch
        prepared.iteration += 1
    finally:
        prepared.end()
