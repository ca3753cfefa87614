"""The main process's side of the ring. csrc/ring.h has the slots' states.

A slot is a long stretch of one sparse file, so any batch fits and only what is written takes
memory. The main process page-locks as much of each slot as its usual batches use.

A slot that was taken goes back to its writer only when the copy from it has finished, and is
never unlocked or unmapped before that.
"""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from .._errors import warn
from .._machine import size_text
from .._shared_file import SharedFile, largest_file

SLOT_BYTES = 16 << 30  # The largest batch.

_GRAIN = 1 << 16
_STATES_BYTES = 2 << 20  # At 64 a slot. It leaves the slots aligned for huge pages.
# Locking is slow and may wait for the whole GPU, so leave room: a little for batches of crops, whose sizes vary by a
# few percent, and more the more that the ring's recent batches vary.
_LEAST_HEADROOM, _MOST_HEADROOM, _RECENT_BATCHES = 1.15, 2.0, 256
# After this many locks, a batch that does not fit is copied from unlocked memory, which costs less than locking does.
# The slot is locked again only when such batches keep coming: five in a row, or more than one in eight for longer.
_FREE_LOCKS, _MISFIT_DEBT, _MOST_DEBT = 2, 8, 40
# A slot that stays this many times too large for this many batches gives its memory back.
_OVERSIZES = ((64, 8), (4, 512))


class Slots(NamedTuple):
    """A file of equal slots. Their states come before the first."""

    file: SharedFile
    slot_bytes: int

    @staticmethod
    def create(name: str, count: int) -> Slots:
        grains = (largest_file() - _STATES_BYTES) // count // _GRAIN
        slot_bytes = min(max(grains, 1) * _GRAIN, SLOT_BYTES)
        return Slots(SharedFile.create(name, _STATES_BYTES + count * slot_bytes), slot_bytes)

    def map(self, slot: int, size: int, start: int = 0) -> np.ndarray:
        return self.file.map(_STATES_BYTES + slot * self.slot_bytes + start, size)


@dataclass(slots=True)
class _Opened:
    array: np.ndarray
    tensor: torch.Tensor
    sizes: deque[int] = field(default_factory=lambda: deque(maxlen=_OVERSIZES[-1][1]))
    debt: int = 0
    overflow: int = 0  # The bytes of its current batch beyond `array`.

    @property
    def mapping(self) -> Any:
        return self.array.base

    def is_oversize(self) -> bool:
        room = len(self.array)
        if room <= max(16 * _GRAIN, _OVERSIZES[-1][0] * self.sizes[-1]):
            return False
        return any(
            len(self.sizes) >= batches and all(times * size < room for size in islice(reversed(self.sizes), batches))
            for times, batches in _OVERSIZES
        )


class Ring:
    def __init__(self, slots: int, lock_for: int | None) -> None:
        """`lock_for` is the index of the GPU to page-lock for."""
        from .. import _core  # An install may lack it, and then makes no Ring.

        self.slots = slots
        self.memory = Slots.create("prefetch-ring", slots)
        self.states = _core.Ring(self.memory.file.fd, slots)
        self.lock_for = lock_for
        self._locks_were_asked = lock_for is not None
        self._tickets = count(1)
        self._opened: dict[int, _Opened] = {}
        self._locks: Counter[int] = Counter()
        self._recent: deque[int] = deque(maxlen=_RECENT_BATCHES)
        self._copying: deque[tuple[int, Any]] = deque()

    @property
    def bytes(self) -> int:
        return sum(len(opened.array) for opened in self._opened.values())

    @property
    def is_copying(self) -> bool:
        return bool(self._copying)

    def lock_from_now(self, index: int) -> None:
        """For that GPU. No slot may be on its way there."""
        if not self._locks_were_asked:
            self.lock_for, self._locks_were_asked = index, True
            self._opened.clear()
            self._locks.clear()

    def new_ticket(self) -> int:
        return next(self._tickets)

    def drop_unread(self) -> None:
        self.states.raise_floor(self.new_ticket())

    def open(self, slot: int, size: int) -> tuple[np.ndarray, torch.Tensor]:
        """The first `size` bytes or more of a slot that was just taken."""
        self._recent.append(size)
        opened = self._opened.get(slot)
        if opened is not None and size > len(opened.array):
            opened.debt += _MISFIT_DEBT + 1
            if self.lock_for is not None and self._locks[slot] >= _FREE_LOCKS and opened.debt <= _MOST_DEBT:
                opened.overflow = size - len(opened.array)
                opened.sizes.append(size)
                array = self.memory.map(slot, size)
                return array, torch.from_numpy(array)
            opened.mapping.unlock()
            opened = None
        if opened is None:
            opened = self._opened[slot] = self._map(slot, self._room_for(size))
        opened.debt = max(opened.debt - 1, 0)
        opened.sizes.append(size)
        return opened.array, opened.tensor

    def _room_for(self, size: int) -> int:
        usual = sorted(self._recent)[:-1] or [0]  # One huge batch says nothing about the others.
        spread = usual[-1] / max(usual[len(usual) // 2], 1)
        room = max(size * _LEAST_HEADROOM, usual[-1] * min(max(spread, _LEAST_HEADROOM), _MOST_HEADROOM))
        return min(-(-int(room + 1) // _GRAIN) * _GRAIN, self.memory.slot_bytes)

    def _map(self, slot: int, size: int) -> _Opened:
        array = self.memory.map(slot, size)
        opened = _Opened(array, torch.from_numpy(array))
        self._locks[slot] += 1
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
        opened = self._opened.get(slot)
        if opened is not None and opened.overflow:
            beyond: Any = self.memory.map(slot, opened.overflow, len(opened.array)).base
            beyond.discard()
            opened.overflow = 0
        elif opened is not None and opened.is_oversize():
            self._opened.pop(slot).mapping.discard()
            self._recent.clear()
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
            self.memory.file.close()
