"""Other libraries' loaders, and what their trainers need from ours. None of them is imported unless it is in use."""

from __future__ import annotations

from typing import Any

from .._options import Options
from .accelerate import PreparedAdapter
from .adapter import Adapter
from .own_state import OwnStateAdapter, SeededStatefulAdapter
from .webdataset import WebLoaderAdapter

# The first that accepts a loader runs it.
_ADAPTERS: tuple[type[Adapter], ...] = (
    PreparedAdapter,
    WebLoaderAdapter,
    SeededStatefulAdapter,
    OwnStateAdapter,
    Adapter,
)


def adapter_for(loader: Any, options: Options) -> Adapter:
    return next(kind for kind in _ADAPTERS if kind.accepts(loader, options))(loader, options)
