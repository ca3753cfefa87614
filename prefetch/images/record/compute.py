"""Computes what a stand-in stands for, on the CPU and to the stock result."""

from __future__ import annotations

from typing import Any

import torch

from ..backends import native
from ..recorded import RecordedImage, RecordedTensor


def pixels_of(recorded: RecordedImage) -> Any:
    """A new PIL image, or a new tensor of channels x height x width."""
    return native.compute(recorded)


def tensor_of(recorded: RecordedTensor) -> torch.Tensor:
    if recorded.mixes or not isinstance(recorded.rows, (list, tuple)):
        tensor = recorded.replay()
    else:
        rows = [pixels_of(row) if isinstance(row, RecordedImage) else row.clone() for row in recorded.rows]
        tensor = rows[0] if len(rows) == 1 else torch.stack(rows)
        if tensor.shape != recorded.shape:
            tensor = tensor.reshape(recorded.shape)
        if recorded.channels_last:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
    return tensor if type(tensor) is recorded.kind else tensor.as_subclass(recorded.kind)
