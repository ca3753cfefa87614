"""A shuffle that takes no memory: the value at any position is computed from a key."""

from __future__ import annotations

import numpy as np
import torch

from .. import _core


def permuted(
    first: int, step: int, count: int, size: int, key: int | None, device: torch.device | None
) -> torch.Tensor:
    """The values at positions first, first + step, ..., taken modulo `size`. No key, no shuffle."""
    if device is not None and device.type == "cuda":
        if key is None:
            return torch.arange(first, first + step * count, step, device=device) % size
        from .permutation_kernel import permuted_on

        return permuted_on(device, first, step, count, size, key)
    positions = np.arange(first, first + step * count, step, dtype=np.int64)
    if first + step * (count - 1) >= size:
        positions %= size
    if key is not None:
        _core.permute(positions, size, key)
    return torch.from_numpy(positions)
