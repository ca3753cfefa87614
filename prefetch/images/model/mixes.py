"""MixUp and CutMix. Each is a few of torch's own calls on finished images, so no back end needs a kernel.

A Mix is one of torchvision's two classes, which take a whole batch in one step. Other code does the same with
operations on tensors, which are recorded for each image as a Blending.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

# The transform's name, then its parameters.
Mix = tuple[str, tuple[float, ...]]


class Blending(NamedTuple):
    # The top, left, height and width to overwrite, then where the other image has those pixels. None adds the two.
    patch: tuple[int, int, int, int, int, int] | None
    after: tuple[torch.dtype | None, ...] = ()  # Casts, with None for rounding.

    def write(self, first: torch.Tensor, other: torch.Tensor, out: torch.Tensor) -> None:
        """For single images, or for stacks. It changes the first."""
        if self.patch is None:
            first.add_(other)
        else:
            top, left, height, width, from_top, from_left = self.patch
            patch = other[..., from_top : from_top + height, from_left : from_left + width]
            first[..., top : top + height, left : left + width] = patch
        is_cast_by_copy = self.after[-1:] == (out.dtype,)
        for dtype in self.after[: len(self.after) - is_cast_by_copy]:
            first = first.round_() if dtype is None else first.to(dtype)
        out.copy_(first)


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
