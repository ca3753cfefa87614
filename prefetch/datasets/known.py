"""Telling a dataset whose way of reading we know from a subclass that has its own."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

from .._stock_code import StockCode, is_stock
from .._torch_private import COLLATE_CODE

_READING = ("__getitem__", "__getitems__")
_COLLATE_CODE = StockCode(*COLLATE_CODE)


def inherits(dataset: Any, base: type) -> bool:
    """Whether the dataset reads its samples exactly as `base` does, and that as its library wrote it."""
    if not isinstance(dataset, base) or not is_stock(dataset, *_READING):
        return False
    return all(getattr(type(dataset), name, None) is getattr(base, name, None) for name in _READING)


def has_stock_collate() -> bool:
    """For a shortcut that skips default_collate."""
    return not _COLLATE_CODE.replaced()


def part_at(parts: Sequence[Any], ends: Sequence[int], index: int) -> tuple[Any, int]:
    """For a ConcatDataset: the dataset that holds this sample, and its index there."""
    index %= ends[-1]
    part = bisect.bisect_right(ends, index)
    return parts[part], index - (ends[part - 1] if part else 0)
