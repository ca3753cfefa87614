"""A shuffle that takes no memory: the value at any position is computed from a key."""

from __future__ import annotations

import numpy as np
import torch

from .. import _triton


def permuted(
    first: int, step: int, count: int, size: int, key: int | None, device: torch.device | None
) -> torch.Tensor:
    """The values at positions first, first + step, ..., taken modulo `size`. No key, no shuffle."""
    if device is not None and device.type == "cuda":
        if key is None:
            return torch.arange(first, first + step * count, step, device=device) % size
        if _triton.why_not(device):  # The host takes nanoseconds a value, which is too little to warn of.
            return permuted(first, step, count, size, key, None).pin_memory().to(device, non_blocking=True)
        from .permutation_kernel import permuted_on

        return permuted_on(device, first, step, count, size, key)
    positions = np.arange(first, first + step * count, step, dtype=np.int64)
    if first + step * (count - 1) >= size:
        positions %= size
    if key is not None:
        from .._core import permute  # Without the extension, the loader's own sampler runs.

        permute(positions, size, key)
    return torch.from_numpy(positions)
