"""Memory for the batches that are delivered on the CPU.

malloc gives a large tensor fresh pages, and faulting them in costs several times as much as filling
them. So a large batch's memory is used again, but only once its storage has died: as long as any view
of a batch lives, nothing else writes to it.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import torch

from .writer import Room

# Below this, malloc uses its memory again by itself.
LARGE = 4 << 20
_HUGE_PAGE = 2 << 20
# Spare memory is kept up to this many times the largest tensor so far. That covers the views of one batch.
_SPARE_TENSORS = 4

_everyone: weakref.WeakSet[HostMemory] = weakref.WeakSet()


class HostMemory(Room):
    """Its spare memory goes back to the system with it. The tensors that it made live on."""

    def __init__(self) -> None:
        # Any thread appends, at any moment, when it drops a batch. Only the loader's thread takes.
        self._spare: deque[mmap.mmap] = deque()
        self._limit = 0
        _everyone.add(self)

    def copy_out(self, view: torch.Tensor) -> torch.Tensor:
        """A tensor of the caller's own with the values and strides of this dense view of a slot."""
        if view.nbytes < LARGE:
            return view.clone()
        memory = self._bytes(view.nbytes)
        # One thread's memcpy: torch's copy would wake its thread pool, which then spins on the workers' cores.
        memory[:] = view.as_strided((view.numel(),), (1,)).view(torch.uint8).numpy()
        return view.new_empty(0).set_(torch.from_numpy(memory).untyped_storage(), 0, view.shape, view.stride())

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < LARGE:
            return torch.empty(shape, dtype=dtype, device="cpu")
        storage = torch.from_numpy(self._bytes(size)).untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(
            storage, 0, shape, torch.empty(shape, device="meta").stride()
        )

    def allocate(self, size: int) -> NoReturn:
        raise AssertionError("only a batch for a GPU has bytes that are no tensor")

    def _bytes(self, size: int) -> np.ndarray:
        block = self._take(size)
        memory = np.frombuffer(block, np.uint8, size)
        weakref.finalize(memory, _give_back, weakref.ref(self), block).atexit = False
        return memory

    def _take(self, size: int) -> mmap.mmap:
        size = -(-size // _HUGE_PAGE) * _HUGE_PAGE
        spare = self._spare
        for _ in range(len(spare)):
            block = spare.popleft()
            if size <= len(block) <= 1.25 * size:
                return block
            spare.append(block)
        if spare:  # The sizes have changed, so one that no longer fits makes room.
            spare.popleft()
        self._limit = max(self._limit, _SPARE_TENSORS * size)
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # A kernel without huge pages refuses.
            block.madvise(mmap.MADV_HUGEPAGE)
        return block

    def _keep(self, block: mmap.mmap) -> None:
        if sum(map(len, self._spare.copy())) + len(block) <= self._limit:
            self._spare.append(block)


def _give_back(owner: weakref.ref[HostMemory], block: mmap.mmap) -> None:
    memory = owner()
    if memory is not None:
        memory._keep(block)


def _before_fork() -> None:
    """A worker would keep the spare pages alive, and each would be copied at our next write."""
    for memory in list(_everyone):
        memory._spare = deque()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
