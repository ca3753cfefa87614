"""The pixels of an image cache that is kept on the device.

A batch that brings new images reads them from its own bytes, so the cache is free to turn any of
them down. It is one buffer, used only on the side stream, so an image is there before any later
batch reads it. While it grows, the old and the new buffer together stay within the budget.
"""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

import numpy as np
import torch

from ...model.launch import Memory
from ...model.payload import DeviceState, Payload
from .backing import Entry
from .index import CacheIndex

# Without max_bytes, the cache takes only this share of the free memory until the model has run.
_EARLY_SHARE = 16
_STEPS_TO_SETTLE = 3
# Images this close together in a batch are copied as one run, with the padding between them.
_GAP = 64


class Upload(NamedTuple):
    entry: int  # Its place in the table.
    offset: int  # In the batch.
    size: int


class Uploads(list[Upload]):
    """The new images of one batch. A worker collects them, and the main process runs it."""

    def build(self, payload: Payload) -> Uploads:
        return self

    def run(self, memory: Memory, host: np.ndarray, state: DeviceState) -> None:
        if DeviceCache in state.kept:
            state.kept[DeviceCache].store(self, memory.packed)


def unclaimed_bytes(device: torch.device) -> int:
    """What torch has reserved does not count, since between two steps that is where the activations were."""
    return torch.cuda.mem_get_info(device)[0]


class DeviceCache:
    def __init__(self, index: CacheIndex, device: torch.device, samples: int, depth: int, *, settled: bool) -> None:
        """Unless it is `settled`, the index's limit is only a first guess at the budget."""
        self._index = index
        self._samples = samples
        self._budget = index.limit if settled else 2 * index.limit // _EARLY_SHARE
        # The first `depth` batches are staged before the training loop has seen any.
        self._batches_to_settle = 0 if settled else depth + _STEPS_TO_SETTLE + 1
        self.pixels = torch.empty(0, dtype=torch.uint8, device=device)

    def store(self, uploads: list[Upload], packed: torch.Tensor) -> None:
        index = self._index
        self._count_batch()
        entries = {found.at: found for upload in uploads if (found := index.entry_at(upload.entry)) and not found.ready}
        fresh = list({upload.entry: upload for upload in uploads if upload.entry in entries}.values())
        start = used = index.used
        self._grow(start + sum(upload.size + _GAP for upload in fresh), index.images + len(fresh))
        runs: list[list[int]] = []
        placed: list[Entry] = []
        for entry, offset, size in fresh:
            joins = bool(runs) and 0 <= offset - runs[-1][1] < _GAP
            place = used + (offset - runs[-1][1] if joins else 0)
            if place + size > len(self.pixels):
                continue
            if joins:
                runs[-1][1] = offset + size
            else:
                runs.append([offset, offset + size])
            placed.append(entries[entry]._replace(ready=1, offset=place))
            used = place + size
        if runs:
            torch.cat([packed[first:end] for first, end in runs], out=self.pixels[start:used])
            index.mark(placed, used)

    def _count_batch(self) -> None:
        self._batches_to_settle -= 1
        if self._batches_to_settle == 0:
            self._budget = len(self.pixels) + unclaimed_bytes(self.pixels.device) // 2
            self._index.limit = self._most()

    def _most(self) -> int:
        return max(len(self.pixels), self._budget - len(self.pixels))

    def _grow(self, needed: int, images: int) -> None:
        held = len(self.pixels)
        if needed <= held or needed == self._index.used:
            return
        # Take what the images so far suggest for all, with a margin that narrows as more are seen.
        to_come = max(self._samples - images, 0) * (1.1 + 1.5 / math.sqrt(images))
        size = min(max(int(needed * (1 + to_come / images)), 2 * held), self._most())
        if size > held:
            budget, self._budget = self._budget, held  # If the device is full, this is as far as it goes.
            with contextlib.suppress(torch.OutOfMemoryError), torch.inference_mode(False):
                grown = self.pixels.new_empty(size)
                grown[:held].copy_(self.pixels)
                self.pixels, self._budget = grown, budget
        if self._batches_to_settle <= 0:
            self._index.limit = self._most()
