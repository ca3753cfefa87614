"""What a back end is given, and what it must do."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np
import torch


class Memory(NamedTuple):
    """What a batch's launches read. They are bytes on the device, in the order of pixels.py's spaces."""

    packed: torch.Tensor
    scratch: torch.Tensor
    cache: torch.Tensor


class Launch(NamedTuple):
    """One op, for each row of a table."""

    op: str
    in_floats: bool
    table: int  # The offset of `rows` x `columns` float64 values.
    rows: int
    columns: int
    tiles: int  # The offset of two int32 values for each program: its row, and the first program of that row.
    programs: int
    extent: tuple[int, ...] = ()  # Anything else that the op needs to know without reading the table.

    def read(self, memory: Memory) -> np.ndarray:
        """The table. On a GPU this waits for the device."""
        values = memory.packed[self.table : self.table + 8 * self.rows * self.columns].cpu().numpy()
        return values.view(np.float64).reshape(self.rows, self.columns)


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
