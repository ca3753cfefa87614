"""Writes one batch after another into slots of the ring."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from .._machine import size_text
from .ring import SLOT_BYTES, Slots

_ALIGNMENT = 64
# Addresses cost nothing until they are written, while mapping again means faulting every page in again.
_LEAST_MAPPING = 128 << 20


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


class Room:
    """Memory that a batch can be built in, so that it need not be copied there."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        raise NotImplementedError

    def stack(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """torch.stack, straight into it."""
        first = tensors[0]
        for at, tensor in enumerate(tensors):
            if tensor.shape != first.shape:
                return torch.stack([first, *tensors[1 : at + 1]])  # Raises torch's own error.
        return torch.stack(tuple(tensors), out=self.empty((len(tensors), *first.shape), first.dtype))


class Writer(Room):
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._mappings: dict[int, np.ndarray] = {}
        self.begin(0)

    def begin(self, slot: int) -> None:
        self._slot = slot
        self.size = 0
        self._tensors: dict[int, tuple[int, torch.Tensor]] = {}

    def allocate(self, size: int, least_mapping: int = _LEAST_MAPPING) -> tuple[int, np.ndarray]:
        offset = _aligned(self.size)
        end = offset + size
        memory = self._mappings.get(self._slot)
        if memory is None or end > len(memory):
            most = self._slots.slot_bytes
            if end > most:
                way = "lower batch_size"
                if most < SLOT_BYTES:
                    way = f"all slots share one file, so raise `ulimit -f`, use fewer workers or {way}"
                raise ValueError(f"a batch of at least {size_text(end)} is over the limit of {size_text(most)}; {way}")
            # Views of the old mapping stay good: both show the same pages.
            memory = self._mappings[self._slot] = self._slots.map(self._slot, min(max(2 * end, least_mapping), most))
        self.size = end
        return offset, memory[offset:end]

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A tensor in the slot. Neither it nor a view of all of it is copied again by put()."""
        offset, memory = self.allocate(math.prod(shape) * dtype.itemsize)
        tensor = torch.from_numpy(memory).view(dtype).view(shape)
        self._tensors[tensor.data_ptr()] = (offset, tensor)
        return tensor

    def holds(self, tensor: torch.Tensor) -> bool:
        known = self._tensors.get(tensor.data_ptr())
        return known is not None and known[1].nbytes == tensor.nbytes

    def put(self, tensor: torch.Tensor) -> tuple[int, tuple[int, ...]]:
        """The offset and strides of the tensor's values in the slot."""
        if self.holds(tensor):
            return self._tensors[tensor.data_ptr()][0], tensor.stride()
        strides = tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        memory = self.empty((tensor.numel(),), tensor.dtype)
        memory.as_strided(tensor.shape, strides).copy_(tensor.detach())
        return self._tensors[memory.data_ptr()][0], strides
