"""The back end for batches that may be wanted on either side. Each task says which tensors the GPU is to finish."""

from __future__ import annotations

from typing import Any

import torch

from ...monitor.stats import CPU, BatchStats
from ..model.payload import Slot
from ..model.recorded import RecordedImage, RecordedTensor, WholeBatch
from .backend import Filled
from .device import DeviceBackend
from .native import NOT_EXACT, NativeBackend
from .plan import Plan
from .stock import stock_result


class EitherBackend:
    is_on = True

    def __init__(self, native: NativeBackend, device: DeviceBackend) -> None:
        self._native, self._device = native, device
        self._host_kinds: frozenset[tuple[torch.dtype, int]] | None = None

    def start_batch(self, host_kinds: frozenset[tuple[torch.dtype, int]] | None) -> bool:
        """Whether the GPU is to finish any of it."""
        self._host_kinds = host_kinds if self._device.is_on else None
        return self._host_kinds is not None

    def needs_no_calls(self, image: RecordedImage) -> bool:
        return self._native.needs_no_calls(image) and (self._host_kinds is None or self._device.needs_no_calls(image))

    def fill(self, plan: Plan, slot: Slot, stats: BatchStats) -> Filled:
        there = [at for at, (_, tensor) in enumerate(plan) if self._is_for_the_device(tensor)]
        if not there:
            return self._native.fill(plan, slot, stats)
        here = sorted(set(range(len(plan))).difference(there))
        made: dict[int, Any] = dict(zip(here, self._native.fill([plan[at] for at in here], slot, stats)[0]))
        sent = [(plan[at][0]._replace(number=n), self._exact(plan[at][1], stats)) for n, at in enumerate(there)]
        outputs, work = self._device.fill(sent, slot, stats)
        made.update(zip(there, outputs))
        return [made[at] for at in range(len(plan))], work

    def _is_for_the_device(self, tensor: RecordedTensor) -> bool:
        if self._host_kinds is None or (tensor.dtype, len(tensor.shape)) in self._host_kinds:
            return False
        return not self._native.exact or isinstance(tensor.rows, WholeBatch) or any(row.exact for row in tensor.images)

    def _exact(self, tensor: RecordedTensor, stats: BatchStats) -> RecordedTensor:
        if not self._native.exact or isinstance(tensor.rows, WholeBatch):
            return tensor
        rows = list(tensor.rows)
        for at, row in enumerate(rows):
            if isinstance(row, RecordedImage) and not row.exact:
                rows[at] = stock_result(row, is_only_read=True)
                for name in row.names:
                    stats.place(name, CPU, NOT_EXACT)
        return tensor._replace(rows=rows)
