"""Times a loader, with or without a step."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

from ..epochs.samplers import length_of


def queued_batches(loader: Any) -> int:
    return max(getattr(loader, "num_workers", 0) * (getattr(loader, "prefetch_factor", None) or 2), 1)


def _finish() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_batches(
    loader: Any, step: Callable[[Any], Any], count: int, queued: int, *, fewest: int = 2
) -> tuple[float, float]:
    """The wait for the first batch, and the seconds a batch after it.

    Workers finish their first batches together, so the clock starts when `queued` have come.
    """
    started = _finish()
    stamps: list[float] = []
    last = min(length_of(loader) or queued + count, queued + count) - 1
    for batch in itertools.islice(loader, queued + count):
        if not stamps:
            first = time.perf_counter() - started
        step(batch)
        stamps.append(_finish() if len(stamps) in (0, queued - 1, last) else time.perf_counter())
    if len(stamps) < fewest:
        least = "two batches" if fewest > 1 else "a batch"
        raise ValueError(f"timing needs a loader that gives {least} or more at every iter(); this gave {len(stamps)}")
    if len(stamps) == 1:
        return first, first
    if len(stamps) <= last:  # A stream that ended early.
        stamps[-1] = _finish()
    skipped = queued - 1 if len(stamps) >= 2 * queued else 0
    return first, (stamps[-1] - stamps[skipped]) / (len(stamps) - 1 - skipped)
