"""What every op provides, and the usual kind of op."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from ..model.launch import Launch, Memory, Target
from ..model.payload import Payload
from .kernels.common import HEIGHT, PARAMETERS, TARGET, WIDTH
from .kernels.lazy import Kernel

BLOCK_PIXELS = 512


class Op:
    sides = (HEIGHT, WIDTH)  # The table's columns that have the height and width of what a row writes.

    def __init__(self, name: str) -> None:
        self.name = name

    def launch_of(self, table: np.ndarray, in_floats: bool, payload: Payload) -> Launch:
        """Each row gets the programs that it needs and no more, so that a large image costs the small ones nothing."""
        counts = self.programs(table)
        tiles = np.stack([np.arange(len(table)), counts.cumsum() - counts], 1).astype(np.int32).repeat(counts, 0)
        places = payload.put(table), len(table), table.shape[1], payload.put(tiles), len(tiles)
        return Launch(self.name, in_floats, *places, self.extent(table))

    def programs(self, table: np.ndarray) -> np.ndarray:
        """How many each row needs."""
        return -(-table[:, self.sides].prod(1).astype(np.int64) // BLOCK_PIXELS)

    def extent(self, table: np.ndarray) -> tuple[int, ...]:
        return ()

    def results(self, launch: Launch, memory: Memory) -> list[torch.Tensor]:
        """The scratch images that the launch writes."""
        rows = launch.read(memory)[:, [TARGET, *self.sides]].astype(np.int64).tolist()
        return [scratch_image(memory, launch.in_floats, *row) for row in rows]

    def run_reference(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        raise NotImplementedError

    def run_kernel(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        raise NotImplementedError


def pixel_bytes(in_floats: bool) -> int:
    return 12 if in_floats else 4


def scratch_image(memory: Memory, in_floats: bool, offset: int, height: int, width: int) -> torch.Tensor:
    pixels = memory.scratch[offset : offset + pixel_bytes(in_floats) * height * width]
    return pixels.view(torch.float32 if in_floats else torch.uint8).view(height, width, -1)[..., :3]


class PixelOp(Op):
    """Reads one scratch image and writes another, a tile to a program. The two never overlap.

    It may also write to the one that it reads, which nothing needs afterwards.

    `reference(image, height, width, *parameters)` takes and returns uint8 tensors of height x width x 3. A step's
    data, if any, comes as the keyword `data`, in bytes. An op that `takes_floats` may also be given float32 levels,
    and returns those unrounded. Its kernel then has a last argument that says so.
    """

    def __init__(
        self, name: str, reference: Callable[..., torch.Tensor], kernel: Kernel, *, takes_floats: bool = False
    ) -> None:
        super().__init__(name)
        self.reference = reference
        self.kernel = kernel
        self.takes_floats = takes_floats

    def run_reference(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        for row in launch.read(memory).tolist():
            source, result, height, width, source_height, source_width, at, size = map(int, row[:PARAMETERS])
            image = scratch_image(memory, launch.in_floats, source, source_height, source_width)
            data = {"data": memory.packed[at : at + size]} if size else {}
            image = self.reference(image, height, width, *row[PARAMETERS:], **data)
            scratch_image(memory, launch.in_floats, result, height, width).copy_(image)

    def run_kernel(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        arguments = (memory.packed, launch.table, memory.scratch, launch.tiles, launch.columns, BLOCK_PIXELS)
        self.kernel.launch((launch.programs,), *arguments, *[launch.in_floats] * self.takes_floats)
