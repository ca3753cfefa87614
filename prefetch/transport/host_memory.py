"""Memory for the batches that are delivered on the CPU."""

from __future__ import annotations

import torch


def copy_out(view: torch.Tensor) -> torch.Tensor:
    """A tensor of the caller's own with the values and strides of this dense view of a slot."""
    return view.clone()
