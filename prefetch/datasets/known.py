"""Telling a dataset whose way of reading we know from a subclass that has its own."""

from __future__ import annotations

from typing import Any


def inherits(dataset: Any, base: type) -> bool:
    """Whether the dataset reads its samples exactly as `base` does."""
    names = ("__getitem__", "__getitems__")
    return isinstance(dataset, base) and all(getattr(type(dataset), n, None) is getattr(base, n, None) for n in names)
