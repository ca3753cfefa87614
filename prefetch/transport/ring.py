"""The main process's side of the ring. csrc/ring.h has the slots' states.

A slot is a long stretch of one sparse file, so any batch fits and only what is written takes
memory. The main process page-locks as much of each slot as its batches use.

A slot that was taken goes back to its writer only when the copy from it has finished, and is
never unlocked or unmapped before that.
"""

from __future__ import annotations

import itertools
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .. import _core
from .._errors import warn
from .._machine import size_text
from .._shared_file import SharedFile

SLOT_BYTES = 16 << 30  # The largest batch. The slots' states take the place of a slot before the first.

# Locking is slow, so leave room for batches of crops, whose sizes vary by a few percent.
_HEADROOM = 1.15
_GRAIN = 1 << 16
# A slot that stays this many times too large for this many batches gives its memory back.
_OVERSIZE, _PATIENCE = 3, 8


def slot_offset(slot: int) -> int:
    return (slot + 1) * SLOT_BYTES


@dataclass(slots=True)
class _Opened:
    array: np.ndarray
    tensor: torch.Tensor
    small_batches: int = 0

    @property
    def mapping(self) -> Any:
        return self.array.base


class Ring:
    def __init__(self, slots: int, lock_for: int | None) -> None:
        """`lock_for` is the index of the GPU to page-lock for."""
        self.slots = slots
        self.file = SharedFile.create("prefetch-ring", slot_offset(slots))
        self.states = _core.Ring(self.file.fd, slots)
        self.lock_for = lock_for
        self._tickets = itertools.count(1)
        self._opened: dict[int, _Opened] = {}
        self._copying: deque[tuple[int, Any]] = deque()

    @property
    def bytes(self) -> int:
        return sum(len(opened.array) for opened in self._opened.values())

    @property
    def is_copying(self) -> bool:
        return bool(self._copying)

    def new_ticket(self) -> int:
        return next(self._tickets)

    def drop_unread(self) -> None:
        self.states.raise_floor(self.new_ticket())

    def open(self, slot: int, size: int) -> tuple[np.ndarray, torch.Tensor]:
        """The first `size` bytes or more of a slot that was just taken."""
        opened = self._opened.get(slot)
        if opened is None or size > len(opened.array):
            if opened is not None:
                opened.mapping.unlock()
            opened = self._opened[slot] = self._map(slot, size)
        oversize = len(opened.array) > max(_OVERSIZE * size, 16 * _GRAIN)
        opened.small_batches = opened.small_batches + 1 if oversize else 0
        return opened.array, opened.tensor

    def _map(self, slot: int, size: int) -> _Opened:
        array = self.file.map(slot_offset(slot), min(-(-int(size * _HEADROOM + 1) // _GRAIN) * _GRAIN, SLOT_BYTES))
        opened = _Opened(array, torch.from_numpy(array))
        refusal = "" if self.lock_for is None else opened.mapping.lock(self.lock_for)
        if refusal:
            self.lock_for = None
            warn(
                f"could not page-lock {size_text(len(array))} ({refusal}), so copies to the GPU will hold up the "
                "training loop. Raise `ulimit -l` (in Docker: --ulimit memlock=-1), or use fewer workers."
            )
        return opened

    def release(self, slot: int, copied: Any = None) -> None:
        """The copy may still be reading this slot; its event, not the caller, says when it is free."""
        if copied is not None:
            self._copying.append((slot, copied))
            return
        if slot in self._opened and self._opened[slot].small_batches >= _PATIENCE:
            self._opened.pop(slot).mapping.discard()
        self.states.release(slot)

    def reclaim(self, *, wait: bool = False) -> None:
        """Release the slots whose copies have finished. With `wait`, at least one if any is copying."""
        if wait and self._copying:
            self._copying[0][1].synchronize()
        while self._copying and self._copying[0][1].query():
            self.release(self._copying.popleft()[0])

    def close(self) -> None:
        try:
            while self._copying:
                self.reclaim(wait=True)
        finally:
            while self._opened:
                self._opened.popitem()[1].mapping.unlock()
            del self.states
            self.file.close()
