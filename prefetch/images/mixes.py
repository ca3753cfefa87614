"""MixUp and CutMix. Each is a few of torch's own calls on the finished batch, so no back end needs a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch


def _mix_up(batch: torch.Tensor, share: float) -> None:
    neighbours = batch.roll(1, 0).mul_(1.0 - share)
    batch.mul_(share).add_(neighbours)


def _cut_mix(batch: torch.Tensor, left: int, top: int, right: int, bottom: int) -> None:
    patch = batch[..., top:bottom, left:right]
    patch.copy_(patch.roll(1, 0))


_MIXES: dict[str, Callable[..., None]] = {"MixUp": _mix_up, "CutMix": _cut_mix}


def mix(batch: torch.Tensor, mixes: Sequence[tuple[Any, ...]]) -> None:
    """In place. Each mix is the transform's name, then its parameters."""
    for name, *parameters in mixes:
        _MIXES[name](batch, *parameters)
