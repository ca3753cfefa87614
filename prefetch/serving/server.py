"""Gives each DataLoader that it is asked about an engine, and an iterator over that.

An engine holds a loader's settings and never the loader, and only while one of its iterators lives. So a loader that
is dropped takes its workers along at once, as it does under torch.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import Subset, get_worker_info

from .._native import has_ring
from .._torch_private import InlineIterator, Settings, WorkersIterator, is_streamed
from ..datasets.generated import Generated
from ..engine import Engine
from ..readers.base import why_torch_must_read
from .iterators import Served, ServedByWorkers, ServedInline

# An engine keeps its ring and what it has learnt for its loader's next epoch. A program may have thousands of loaders.
_MOST_ENGINES = 8


@dataclass
class _Entry:
    loader: weakref.ref[Any]
    engine: Engine
    iterators: weakref.WeakSet[Served] = field(default_factory=weakref.WeakSet)
    users: int = 0  # The collector may end an iterator at any moment, even while the next is being made.


def why_not_served(kind: type, loader: Any) -> str:
    """Or ""."""
    if kind not in (InlineIterator, WorkersIterator):
        return f"it has an iterator of its own, {kind.__name__}"
    if not has_ring():
        return "cuda-prefetch was installed without its C++ extension"
    if isinstance(loader.dataset, Generated):
        return "a Generated needs CudaPrefetcher to put it on the device"
    is_odd = (kind is WorkersIterator) != (loader.num_workers > 0) or (kind is InlineIterator and loader.timeout)
    if is_odd or not Settings.can_describe(loader):
        return "its settings are not ones that DataLoader makes"
    return why_torch_must_read(loader.dataset)


def likeness(loader: Any) -> tuple[Any, ...]:
    """Equal for loaders that count as one, since a script may make its loader again for each epoch."""
    dataset = inner = loader.dataset
    while isinstance(inner, Subset):
        inner = inner.dataset
    transform = getattr(inner, "__dict__", {}).get("transform")
    steps = getattr(transform, "__dict__", {}).get("transforms")
    recipe = tuple(map(type, steps)) if isinstance(steps, list) else type(transform)
    size = None
    with contextlib.suppress(Exception):  # With a sampler of the script's own, torch never asks.
        size = None if is_streamed(loader) else len(dataset)
    order = type(getattr(loader, "sampler", None)), getattr(loader._index_sampler, "batch_size", None)
    return type(loader).__name__, type(dataset).__name__, size, recipe, *order, loader.num_workers


class Server:
    """A subclass says what its engines are like."""

    def __init__(self) -> None:
        self._entries: OrderedDict[int, _Entry] = OrderedDict()
        self._lock, self._pid = threading.RLock(), os.getpid()

    def new_engine(self, loader: Any, settings: Settings) -> Engine:
        raise NotImplementedError

    def notes_for(self, loader: Any) -> dict[str, None] | None:
        """Where its warnings are to go, if not to the user."""
        return None

    def decline(self, loader: Any, reason: str) -> None:
        raise NotImplementedError

    def after_last_iterator(self, engine: Engine) -> None: ...

    @staticmethod
    def may_serve(loader: Any) -> bool:
        return get_worker_info() is None and hasattr(loader, "_index_sampler")

    @torch.compiler.disable
    def serve(self, kind: type, loader: Any) -> Served | None:
        if not self.may_serve(loader):
            return None
        if reason := why_not_served(kind, loader):
            self.decline(loader, reason)
            return None
        if self._pid != os.getpid():  # Another thread may have held it at the fork.
            self._lock, self._pid = threading.RLock(), os.getpid()
        iterator = object.__new__(ServedInline if kind is InlineIterator else ServedByWorkers)
        with self._lock:
            entry = self._entry_for(loader, is_for_iterator=True)
            entry.iterators.add(iterator)
        return iterator.start(loader, entry.engine, self.notes_for(loader), functools.partial(self._end, entry))

    def _entry_for(self, loader: Any, *, is_for_iterator: bool = False) -> _Entry:
        entries, key = self._entries, id(loader)
        entry = entries.pop(key, None)
        # Persistent workers belong to their iterator, and torch would start others for a second one.
        is_taken = is_for_iterator and entry is not None and entry.engine.policy.keeps_workers
        if entry is None or entry.loader() is not loader or is_taken:
            engine = self.new_engine(loader, Settings().take_from(loader))
            entry = _Entry(weakref.ref(loader, functools.partial(_forget, weakref.ref(self), key)), engine)
        entry.users += is_for_iterator
        entry.engine.loader.take_from(loader)
        entries[key] = entry
        spare = [key for key, other in list(entries.items()) if other.engine.options.cache is None]
        for key in spare[:-_MOST_ENGINES]:
            entries.pop(key, None)
        return entry

    def _end(self, entry: _Entry) -> None:
        if self._pid == os.getpid():
            with self._lock:
                entry.users -= 1
                if not entry.users:
                    self.after_last_iterator(entry.engine)


def _forget(server: weakref.ref[Server], key: int, loader: object) -> None:
    if (living := server()) is not None:
        living._entries.pop(key, None)
