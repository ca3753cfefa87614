"""MixUp and CutMix. Each is a few of torch's own calls on the finished batch, so no back end needs a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

# The transform's name, then its parameters.
Mix = tuple[str, tuple[float, ...]]


def _mix_up(batch: torch.Tensor, share: float) -> None:
    neighbours = batch.roll(1, 0).mul_(1.0 - share)
    batch.mul_(share).add_(neighbours)


def _cut_mix(batch: torch.Tensor, left: int, top: int, right: int, bottom: int) -> None:
    patch = batch[..., top:bottom, left:right]
    patch.copy_(patch.roll(1, 0))


_MIXES: dict[str, Callable[..., None]] = {"MixUp": _mix_up, "CutMix": _cut_mix}


def mix(batch: torch.Tensor, mixes: Sequence[Mix]) -> None:
    """In place."""
    for name, parameters in mixes:
        _MIXES[name](batch, *parameters)
