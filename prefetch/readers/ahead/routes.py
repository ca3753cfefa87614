"""Ways from a dataset and an index to a value that the dataset holds, such as `dataset.samples[index][0]`.

Following one runs none of the user's code. Only the containers of Python, NumPy, torch, pandas and Arrow are indexed,
by their own methods, and only attributes that are stored are read.
"""

from __future__ import annotations

import contextlib
import itertools
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from ...datasets.known import part_at

_MOST_PARTS = 64  # A container with more is one of samples, and is only indexed.
_MOST_VALUES, _MOST_CONTAINERS = 1000, 200
_MOST_HOLDERS = 16
_DEPTH = 3
_NOT_DATA = (type, types.ModuleType, types.FunctionType, torch.nn.Module)

Key = int | str
Holders = list[tuple[Any, Key]]  # The dataset and those within it, each with the index that it is probably given.


class Route(NamedTuple):
    """With no steps, it leads to the holder's index. A step is a key, a name, or the route to one."""

    holder: int
    steps: tuple[Any, ...] = ()

    def then(self, step: Any) -> Route:
        return Route(self.holder, (*self.steps, step))

    def value(self, holders: Holders) -> Key | None:
        value, key = holders[self.holder]
        for step in self.steps:
            value = _item(value, step.value(holders) if type(step) is Route else step)
        return as_key(value) if self.steps else key


def _is(value: Any, kinds: Any) -> bool:
    return issubclass(type(value), kinds)  # isinstance() would ask for a __class__ of the user's.


def _library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def as_key(value: Any) -> Key | None:
    kind = type(value)
    if kind in (int, str):
        return value
    if kind is torch.Tensor:
        return int(value) if value.is_cpu and value.ndim == 0 and not value.is_floating_point() else None
    if _is(value, np.integer):
        return int(value)
    if kind in (bytes, np.bytes_):
        return bytes(value).decode(errors="surrogateescape") if len(value) < 4096 else None
    return str(value) if kind is np.str_ or (_is(value, PurePath) and _library_of(value) == "pathlib") else None


def _attributes(value: Any) -> dict[str, Any]:
    """Those in its dict, or else in its slots."""
    kinds, found = type(value).__mro__, {}
    for kind in kinds:
        if type(slot := vars(kind).get("__dict__")) is types.GetSetDescriptorType:
            return slot.__get__(value)
    for name, slot in itertools.chain(*(vars(kind).items() for kind in kinds)):
        if type(slot) is types.MemberDescriptorType and not name.startswith("__"):
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(value)
    return found


def _item(value: Any, key: Any) -> Any:
    """It may raise anything if there is none."""
    if _is(value, np.ndarray):
        return np.asarray(value)[key]
    for kind in (list, tuple, range, np.void):
        if _is(value, kind):
            return kind.__getitem__(value, key)  # type: ignore[index]
    if _is(value, dict):
        return dict.get(value, key)
    library = _library_of(value)
    if type(value) is torch.Tensor:
        return value[key] if value.is_cpu and type(key) is int else None
    if library == "pandas":  # A table gives its column, and a column its value by position.
        return value[key] if value.ndim == 2 else value.array[key]
    if library == "pyarrow":
        return value.column(key) if hasattr(value, "column_names") else value[key].as_py()
    return _attributes(value)[key]


def _names_in(value: Any) -> list[Any]:
    """Those of its parts, unless it has one for each sample."""
    library = _library_of(value)
    if library in ("pandas", "pyarrow"):
        return list(getattr(value, "columns" if library == "pandas" else "column_names", ()))[:_MOST_VALUES]
    for kind in (list, tuple, dict):
        if _is(value, kind):
            size = kind.__len__(value)
            return [] if size > _MOST_PARTS else list(dict.keys(value) if kind is dict else range(size))
    if _is(value, (np.ndarray, np.void)):
        value = np.asarray(value)
        is_row = value.ndim == 1 and value.size <= _MOST_PARTS
        return list(value.dtype.names or (range(value.size) if is_row else ()))
    return [] if _is(value, (*_NOT_DATA, torch.Tensor)) or as_key(value) is not None else list(_attributes(value))


def _within(route: Route, value: Any) -> Iterator[tuple[Route, Any]]:
    """The value and its parts, the nearest first."""
    level = [(route, value)]
    for depth in range(_DEPTH + 1):
        yield from level
        below: list[tuple[Route, Any]] = []
        for route, value in level if depth < _DEPTH else ():
            with contextlib.suppress(Exception):
                names = [name for name in _names_in(value) if type(name) in (int, str)]
                below += ((route.then(name), _item(value, name)) for name in names[: _MOST_VALUES - len(below)])
        level = below


def _is_indexed(value: Any) -> bool:
    is_table = _library_of(value) in ("pandas", "pyarrow")
    return not _names_in(value) if is_table else _is(value, (list, tuple, range, dict, np.ndarray, torch.Tensor))


def holders_of(dataset: Any, index: Key) -> Holders:
    """A dataset of the user's own is taken to hand its index on to those that it wraps."""
    holders: Holders = [(dataset, index)]
    for holder, key in holders:
        if len(holders) >= _MOST_HOLDERS:
            break
        if _is(holder, Subset):
            fields = _attributes(holder)
            inner = as_key(_item(fields["indices"], key))
            holders += [] if inner is None else [(fields["dataset"], inner)]
        elif _is(holder, ConcatDataset) and type(key) is int:
            fields = _attributes(holder)
            holders.append(part_at(fields["datasets"], fields["cumulative_sizes"], key))
        else:
            holders += [(part, key) for part in _attributes(holder).values() if _is(part, Dataset)]
    return holders


def routes_from(holders: Holders) -> Iterator[list[Route]]:
    """Ever more of them: first the settings and what the index finds, then what that finds in turn, as an id does."""
    parts = [part for at, (holder, _) in enumerate(holders) for part in _within(Route(at), holder) if part[0].steps]
    containers = [(route, value) for route, value in parts if _is_indexed(value)][:_MOST_CONTAINERS]
    keys = {Route(at): key for at, (_, key) in enumerate(holders)}
    others = [*(route for route, value in parts if type(as_key(value)) is str), *keys]
    routes: list[Route] = []
    for _ in range(_DEPTH):
        found: dict[Route, Key] = {}
        for (key_route, key), (route, container) in itertools.product(keys.items(), containers):
            if len(found) >= _MOST_VALUES:
                break
            with contextlib.suppress(Exception):
                if type(key) is int or _is(container, dict):
                    items = _within(route.then(key_route), _item(container, key))
                    found.update((way, leaf) for way, value in items if (leaf := as_key(value)) is not None)
        routes += found
        yield [*routes, *others]
        keys = dict(itertools.islice(found.items(), _MOST_PARTS))
