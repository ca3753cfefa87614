"""The dtype and memory format in which a recorded tensor is written. Every back end takes them from here."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from .recorded import Bulk, RecordedImage, RecordedTensor


class Layout(NamedTuple):
    dtype: torch.dtype  # What the caller is to get.
    written_as: torch.dtype  # What the images are written as. If it is another, a cast follows the mixes.
    channels_last: bool


def row_shape(tensor: RecordedTensor) -> tuple[int, int, int]:
    if isinstance(tensor.rows, Bulk):
        return tensor.shape[-3:]  # type: ignore[return-value]
    row = tensor.rows[0]
    channels = row.channels if isinstance(row, RecordedImage) else row.numel() // math.prod(tensor.shape[-2:])
    return channels, tensor.shape[-2], tensor.shape[-1]


def layout_of(
    tensor: RecordedTensor, dtype: torch.dtype | None = None, memory_format: torch.memory_format | None = None
) -> Layout:
    """As much of the `dtype` and `memory_format` as costs no pass of its own. Staging converts what is left."""
    dtype = dtype or tensor.dtype
    # Mixing comes before the cast, as it would have on the CPU. And torch rounds a float64 twice to narrow it.
    written_as = tensor.dtype if tensor.mixes or tensor.dtype == torch.float64 else dtype
    channels_last = tensor.channels_last if memory_format is None else memory_format == torch.channels_last
    # Planes that were recorded one by one are written one by one, so they cannot be interleaved.
    return Layout(dtype, written_as, channels_last and row_shape(tensor) == tensor.shape[-3:])
