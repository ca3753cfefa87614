"""ToTensor, dtype changes and Normalize, as a table of what each of the 256 levels becomes.

The table is made by running torchvision's own functions on a ramp, so its values are theirs to the bit.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch

# A recipe has a few tables. One that changes its mean for every sample must not fill the memory.
_MOST_REMEMBERED = 64


class Levels:
    def __init__(self, table: torch.Tensor) -> None:
        self.table = table  # channels x 1 x 256
        self.dtype = table.dtype
        self.values = table.float().numpy().ravel()
        self._next: dict[Hashable, Levels] = {}

    def then(self, key: Hashable, function: Callable[[torch.Tensor], torch.Tensor]) -> Levels:
        levels = self._next.get(key)
        if levels is None:
            table = function(self.table.clone())
            unchanged = table.dtype == self.dtype and torch.equal(table, self.table)
            if len(self._next) >= _MOST_REMEMBERED:
                self._next.clear()
            levels = self._next[key] = self if unchanged else Levels(table)
        return levels


with torch.inference_mode(False):
    RAW = {n: Levels(torch.arange(256, dtype=torch.uint8, device="cpu").repeat(n, 1, 1)) for n in (1, 3)}
