"""What a back end must do. native.py finishes a batch's images where they were read, and device.py on the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch

from ...monitor.stats import BatchStats
from ..model.payload import Slot
from ..model.recorded import RecordedImage
from .plan import Output, Plan
from .program import ImageWork

# The tensors, or with work that is left for the device, the Outputs that stand for them.
Filled = tuple[Sequence[torch.Tensor | Output], ImageWork | None]


class Backend(Protocol):
    @property
    def is_on(self) -> bool:
        """Whether images should still be recorded for it."""

    def needs_no_calls(self, image: RecordedImage) -> bool:
        """Whether it makes images like this one from their steps alone, so that they may come as a WholeBatch."""

    def fill(self, plan: Plan, slot: Slot, stats: BatchStats) -> Filled: ...
