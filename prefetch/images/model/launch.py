"""What a launch of an op reads and writes on the device."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from .view import Window

# The three kinds of device memory that a kernel can read pixels from. The fourth is scratch memory that holds floats.
PACKED, SCRATCH, CACHE, FLOAT_SCRATCH = range(4)


class Placed(NamedTuple):
    """Pixel (y, x, c) is at byte `origin + y * row + x * pixel + c * channel` of `space`."""

    space: int
    origin: int
    row: int
    pixel: int
    channel: int


def interleaved(space: int, offset: int, window: Window, channels: int) -> Placed:
    row = window.width * channels
    return Placed(space, offset - window.top * row - window.left * channels, row, channels, channels // 3)


class Memory(NamedTuple):
    """What a batch's launches read. They are bytes on the device, in the order of the spaces above."""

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
