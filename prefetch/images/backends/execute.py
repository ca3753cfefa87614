"""Runs a program: with Triton on a GPU, and with the references anywhere else."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from ..._errors import warn
from ..ops import REFERENCES, erase, resample
from ..program import PARAMETERS, Launch, Program


class Memory(NamedTuple):
    """What a batch's programs read. The first three are bytes on the device, in `space` order."""

    packed: torch.Tensor
    scratch: torch.Tensor
    cache: torch.Tensor
    host: np.ndarray  # The packed bytes again, for the host to read.


def _scratch_image(memory: Memory, offset: int, height: int, width: int) -> torch.Tensor:
    return memory.scratch[offset : offset + 4 * height * width].view(height, width, 4)[..., :3]


def run_reference(launch: Launch, memory: Memory, batch: torch.Tensor) -> None:
    table = np.ndarray((launch.rows, launch.columns), np.float64, memory.host, launch.table)
    for values, row in zip(table.tolist(), table.astype(np.int64).tolist()):
        if launch.op == "erase":
            erase.reference(batch, memory.packed, row)
        elif launch.op in REFERENCES:
            source, target, height, width, *source_size = row[:PARAMETERS]
            reference: Any = REFERENCES[launch.op]
            image = reference(_scratch_image(memory, source, *source_size), height, width, *values[PARAMETERS:])
            _scratch_image(memory, target, height, width).copy_(image)
        else:
            image = resample.reference(memory[:3][row[resample.SPACE]], row)
            if launch.op == "resample":
                _scratch_image(memory, row[resample.TARGET], *image.shape[:2]).copy_(image)
                continue
            channels, offset = batch.shape[1], row[resample.LEVELS]
            levels = memory.packed[offset : offset + 1024 * channels].view(torch.float32).view(channels, 256)
            index = image.permute(2, 0, 1)[:channels].flatten(1).long()
            batch[row[resample.TARGET]].copy_(levels.gather(1, index).view(batch.shape[1:]))


class Executor:
    def __init__(self, device: torch.device) -> None:
        self.name = "Triton" if device.type == "cuda" else "PyTorch"

    def run(self, program: Program, memory: Memory, dtype: torch.dtype | None, layout: Any) -> torch.Tensor:
        dtype = dtype or program.dtype
        # Mixing comes before the cast, as it would have on the CPU.
        working = program.dtype if program.mixes else dtype
        batch = torch.empty(program.shape, dtype=working, device=memory.packed.device, memory_format=layout)
        for launch in program.launches:
            self._launch(launch, memory, batch)
        for index, offset in program.computed:
            size = batch[0].numel() * program.dtype.itemsize
            batch[index].copy_(memory.packed[offset : offset + size].view(program.dtype).view(batch.shape[1:]))
        for kind, *parameters in program.mixes:
            _mix(batch, kind, *parameters)
        return batch if working == dtype else batch.to(dtype)

    def _launch(self, launch: Launch, memory: Memory, batch: torch.Tensor) -> None:
        if self.name == "Triton":
            try:
                _run_kernel(launch, memory, batch)
                return
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.name = "PyTorch"
                warn(
                    f"Triton cannot run here ({type(error).__name__}: {error}), so images are augmented one by "
                    "one, which is much slower. Triton needs a C compiler and Python's headers: "
                    "apt install gcc python3-dev"
                )
        run_reference(launch, memory, batch)


def _run_kernel(launch: Launch, memory: Memory, batch: torch.Tensor) -> None:
    from .. import kernels  # Only here: workers and CPU-only installs have no use for Triton.

    kernels.run(launch, memory.packed, memory.scratch, memory.cache, batch)


def _mix(batch: torch.Tensor, kind: str, *parameters: Any) -> None:
    if kind == "MixUp":
        (share,) = parameters
        neighbours = batch.roll(1, 0).mul_(1.0 - share)
        batch.mul_(share).add_(neighbours)
    else:
        left, top, right, bottom = parameters
        patch = batch[..., top:bottom, left:right]
        patch.copy_(patch.roll(1, 0))
