"""One file for each kind of source. base.py has the contract that they meet."""

from __future__ import annotations

from typing import Any

from .._native import has_ring
from .._options import Options
from .base import Inside, Source
from .generated import GeneratedSource
from .hosted import HostedSource
from .map import MapSource
from .opaque import OpaqueSource
from .rows import RowsSource
from .stream import StreamSource

# The first that accepts a loader reads it.
_SOURCES: tuple[type[Source], ...] = (GeneratedSource, RowsSource, StreamSource, MapSource, HostedSource, OpaqueSource)


def source_of(loader: Any, options: Options, inside: Inside | None = None) -> Source:
    kinds = (kind for kind in _SOURCES if has_ring() or not kind.needs_ring)
    return next(kind for kind in kinds if kind.accepts(loader, options))(loader, options, inside)
