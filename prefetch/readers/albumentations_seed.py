"""Lets `seed=` reach albumentations, which draws from generators that each transform keeps for itself.

Transforms may be anywhere (globals, closures, built on first use), so we do not look for them. Where the generators
are plain attributes, the classes get a property that gives the batch's own to the thread that is making a seeded
batch. At all other times it is the attribute that it replaces.

AlbumentationsX, under the same import name, has come to keep them in a way of its own. There a transform is given the
batch's generators at its first call, through the documented set_random_state().
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._errors import warn
from .._patching import Hook, Hooks, Original, Switch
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


class _Calls:
    """The transforms that one batch has called, or whose seed the dataset has chosen meanwhile."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.seeded: dict[int, Any] = {}


_calls: Switch[_Calls] = Switch()


def _call(calls: _Calls, original: Original, transform: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(transform) not in calls.seeded:
        own_seed = getattr(transform, "seed", None)
        which = f"seed {own_seed}" if own_seed is not None else len(calls.seeded)
        made = {name: make(key_of(name, calls.seed, which)) for name, make in _GENERATORS.items()}
        calls.seeded[id(transform)] = transform
        _unseen(transform.set_random_state, **made)
    return _unseen(original, transform, *args, **kwargs)


def _set_seed(calls: _Calls, original: Original, transform: Any, /, seed: int | None) -> Any:
    if seed is not None:
        calls.seeded[id(transform)] = transform
    return _unseen(original, transform, seed)


def _unseen(function: Original, /, *args: Any, **kwargs: Any) -> Any:
    """The transforms within another draw from that one's generators."""
    calls, _calls.value = _calls.value, None
    try:
        return function(*args, **kwargs)
    finally:
        _calls.value = calls


@functools.cache
def _warn_of_missing(name: str) -> None:
    warn(f"seed= does not reach this version of albumentations, which has no {name}. Seed its transforms yourself.")


def _defining(library: Any, method: str) -> list[str]:
    """The public classes that have a version of this method of their own."""
    bases = library.BaseCompose, library.BasicTransform
    kinds = {kind: name for name, kind in vars(library).items() if isinstance(kind, type) and issubclass(kind, bases)}
    return [f"{name}.{method}" for kind, name in kinds.items() if method in vars(kind)]


@functools.cache
def _hooks(library: Any) -> contextlib.AbstractContextManager[None]:
    """Makes the library ready, and gives what has to be in place for each batch."""
    if not hasattr(library.Compose, "set_random_seed"):  # Up to 1.4.20 it draws from the global generators.
        return contextlib.nullcontext()
    if not any(hasattr(kind, name) for kind in (library.Compose, library.BasicTransform) for name in _GENERATORS):
        for kind in (library.BaseCompose, library.BasicTransform):
            for name in _GENERATORS:
                setattr(kind, name, _Generator(name))
        return contextlib.nullcontext()
    if not all(hasattr(kind, "set_random_state") for kind in (library.Compose, library.BasicTransform)):
        _warn_of_missing("set_random_state")
        return contextlib.nullcontext()
    handlers = {"__call__": _call, "set_random_seed": _set_seed}
    hooks = [
        Hook(library.__name__, name, handlers[method]) for method in handlers for name in _defining(library, method)
    ]
    return Hooks(_calls, hooks, _warn_of_missing)


@contextlib.contextmanager
def seeding_albumentations(seed: int | None) -> Iterator[None]:
    library = sys.modules.get("albumentations")
    if seed is None or library is None:
        yield
        return
    with _hooks(library):
        _batch.seed, _batch.generators, _calls.value = seed, {}, _Calls(seed)
        try:
            yield
        finally:
            _batch.seed, _batch.generators, _calls.value = None, {}, None
