"""The one hook by which we reach a DataLoader that other code iterates. It does not import torch.

Whatever a loader's class or its owner does first, it ends by making one of torch's two iterators. A server may then
give an iterator of its own instead.
"""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable
from typing import Any

# (the iterator's class, the loader) -> an instance of a subclass, or None to let torch make its own.
Serve = Callable[[type, Any], Any]


def serve_nothing(kind: type, loader: Any) -> None:
    return None


class _Servers(threading.local):
    everywhere: Serve = staticmethod(serve_nothing)
    here: Serve | None = None  # In this thread, it comes first.


_servers = _Servers()


def _new_iterator(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    loader = args[0] if args else kwargs.get("loader")
    served = None if loader is None else (_servers.here or _servers.everywhere)(kind, loader)
    return object.__new__(kind) if served is None else served


def _hook() -> None:
    base = importlib.import_module("torch.utils.data.dataloader")._BaseDataLoaderIter
    if "__new__" not in vars(base):
        base.__new__ = staticmethod(_new_iterator)


def serve_everywhere(serve: Serve) -> None:
    _hook()
    _Servers.everywhere = staticmethod(serve)


class Serving:
    """A context in which this thread's DataLoaders go to `serve`."""

    def __init__(self, serve: Serve) -> None:
        if serve is not serve_nothing:
            _hook()
        self._serve = serve
        self._outer: list[Serve | None] = []

    def __enter__(self) -> None:
        self._outer.append(_servers.here)
        _servers.here = self._serve

    def __exit__(self, *_: object) -> None:
        _servers.here = self._outer.pop()
