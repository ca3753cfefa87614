"""The C++ extension that keeps the ring. It is built only on Linux, and only where there is a compiler."""

from __future__ import annotations

import functools
import importlib.util


@functools.cache
def has_ring() -> bool:
    return importlib.util.find_spec("prefetch._core") is not None
