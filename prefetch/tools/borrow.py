"""Lets a tool iterate a loader without moving the user's own."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from .._torch_private import copy_of_loader
from ..epochs.samplers import samplers_in
from ..prefetcher import CudaPrefetcher
from ..readers.base import is_data_loader


@contextlib.contextmanager
def borrowed(loader: Any) -> Iterator[Any]:
    """A loader like this one, with workers of its own. Its generators and epochs are put back afterwards."""
    holders = [loader, *samplers_in(loader)]
    generators = [
        holder.generator for holder in holders if isinstance(getattr(holder, "generator", None), torch.Generator)
    ]
    states = [generator.get_state() for generator in generators]
    epochs = [
        (sampler, sampler.epoch)
        for sampler in holders[1:]
        if hasattr(sampler, "set_epoch") and hasattr(sampler, "epoch")
    ]
    try:
        if isinstance(loader, CudaPrefetcher):
            with copy.copy(loader) as other:
                yield other
        else:
            yield copy_of_loader(loader) if is_data_loader(loader) else loader
    finally:
        for generator, state in zip(generators, states):
            generator.set_state(state)
        for sampler, epoch in epochs:
            sampler.set_epoch(epoch)
