"""Lets `seed=` reach albumentations, which draws from generators that each transform keeps for itself.

Transforms may be anywhere (globals, closures, built on first use), so we do not look for them. Their
classes get a property that gives the batch's generators to the thread that is making a seeded batch.
At all other times it is the attribute that it replaces.
"""

from __future__ import annotations

import contextlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._seeding import key_of

_GENERATORS: dict[str, Callable[[int], Any]] = {"py_random": random.Random, "random_generator": np.random.default_rng}


class _Batch(threading.local):
    seed: int | None = None
    generators: dict[tuple[int, str], tuple[Any, Any]]  # Each with its owner, which keeps the id in use.


_batch = _Batch()


class _Generator:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, transform: Any, kind: type | None = None) -> Any:
        if transform is None:
            return self
        name, seed = self._name, _batch.seed
        if name not in vars(transform):
            raise AttributeError(name)
        if seed is None:
            return vars(transform)[name]
        # Transforms that were given one seed, to stay in step, each get a generator that does the same.
        own_seed = getattr(transform, "seed", None)
        key = (0 if own_seed is None else id(transform), name)
        if key not in _batch.generators:
            _batch.generators[key] = transform, _GENERATORS[name](key_of(name, seed, str(own_seed)))
        return _batch.generators[key][1]

    def __set__(self, transform: Any, generator: Any) -> None:
        vars(transform)[self._name] = generator
        if _batch.seed is not None:  # If the dataset has just chosen a seed, as for one sample, that seed holds.
            _batch.generators[id(transform), self._name] = transform, generator


@contextlib.contextmanager
def seeding_albumentations(seed: int | None) -> Iterator[None]:
    library = sys.modules.get("albumentations")
    if seed is None or library is None:
        yield
        return
    for kind in (library.BaseCompose, library.BasicTransform):
        for name in _GENERATORS.keys() - vars(kind).keys():
            setattr(kind, name, _Generator(name))
    _batch.seed, _batch.generators = seed, {}
    try:
        yield
    finally:
        _batch.seed, _batch.generators = None, {}
