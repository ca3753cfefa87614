"""What a back end is given, and what it must do."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np
import torch


class Memory(NamedTuple):
    """What a batch's launches read. The first three are bytes on the device, in the order of pixels.py's spaces."""

    packed: torch.Tensor
    scratch: torch.Tensor
    cache: torch.Tensor
    host: np.ndarray  # The packed bytes again, for the host to read.


class Launch(NamedTuple):
    """One op, for each row of a table."""

    op: str
    table: int  # The offset of `rows` x `columns` float64 values.
    rows: int
    columns: int
    extent: tuple[int, ...]  # What the op needs to size its grid. The first is the most pixels that a row writes.

    def read(self, memory: Memory) -> np.ndarray:
        return np.ndarray((self.rows, self.columns), np.float64, memory.host, self.table)


class Target(NamedTuple):
    """Where finished images go."""

    flat: torch.Tensor
    channels: int
    planar: bool
    carrier: torch.dtype  # Of the output values in the packed bytes.

    def image(self, offset: int, height: int, width: int) -> torch.Tensor:
        values = self.flat[offset : offset + self.channels * height * width]
        return values.view(-1, height, width) if self.planar else values.view(height, width, -1).permute(2, 0, 1)


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def launch(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        """Queue the launch. With no target, it writes scratch memory."""
