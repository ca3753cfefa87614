"""What every op provides, and the usual kind of op."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from ..backends.protocol import Launch, Memory, Target
from ..kernels.common import HEIGHT, PARAMETERS, TARGET, WIDTH
from ..kernels.lazy import Kernel

BLOCK_PIXELS = 512

OPS: dict[str, Op] = {}


class Op:
    def __init__(self, name: str) -> None:
        self.name = name
        OPS[name] = self

    def extent(self, table: np.ndarray) -> tuple[int, ...]:
        """Launch.extent. The worker works it out, so that the main process need not read the table."""
        raise NotImplementedError

    def results(self, launch: Launch, memory: Memory) -> list[torch.Tensor]:
        """The scratch images that the launch writes."""
        rows = launch.read(memory)[:, [TARGET, HEIGHT, WIDTH]].astype(np.int64).tolist()
        return [scratch_image(memory, *row) for row in rows]

    def run_reference(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        raise NotImplementedError

    def run_kernel(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        raise NotImplementedError


def tiles_of(launch: Launch) -> int:
    return -(-launch.extent[0] // BLOCK_PIXELS)


def scratch_image(memory: Memory, offset: int, height: int, width: int) -> torch.Tensor:
    return memory.scratch[offset : offset + 4 * height * width].view(height, width, 4)[..., :3]


class PixelOp(Op):
    """Reads one scratch image and writes another, a tile to a program. It may overwrite the one that it reads.

    `reference(image, height, width, *parameters)` takes and returns uint8 tensors of height x width x 3. A step's
    data, if any, comes as the keyword `data`, in bytes.
    """

    def __init__(self, name: str, reference: Callable[..., torch.Tensor], kernel: Kernel) -> None:
        super().__init__(name)
        self.reference = reference
        self.kernel = kernel

    def extent(self, table: np.ndarray) -> tuple[int, ...]:
        return (int((table[:, HEIGHT] * table[:, WIDTH]).max()),)

    def run_reference(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        for row in launch.read(memory).tolist():
            source, result, height, width, source_height, source_width, at, size = map(int, row[:PARAMETERS])
            image = scratch_image(memory, source, source_height, source_width)
            data = {"data": memory.packed[at : at + size]} if size else {}
            image = self.reference(image, height, width, *row[PARAMETERS:], **data)
            scratch_image(memory, result, height, width).copy_(image)

    def run_kernel(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        tiles = tiles_of(launch)
        arguments = (memory.packed, launch.table, memory.scratch, tiles, launch.columns, BLOCK_PIXELS)
        self.kernel.launch((launch.rows * tiles,), *arguments)
