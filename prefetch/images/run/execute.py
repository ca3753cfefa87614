"""Runs a program's launches, by their kernels or by their references."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from ...monitor.stats import BatchStats
from ..model.launch import Launch, Memory, Target
from ..model.levels import carrier
from ..model.payload import Payload
from ..model.recorded import RecordedTensor
from ..ops import OPS
from .plan import Output, output_for
from .program import Program, compile_program

# Queues a launch. With no target, that writes scratch memory.
Launcher = Callable[[Launch, Memory, Target | None], None]


def by_kernel(launch: Launch, memory: Memory, target: Target | None) -> None:
    """In Triton, for the whole batch at once."""
    OPS[launch.op].run_kernel(launch, memory, target)


def by_reference(launch: Launch, memory: Memory, target: Target | None) -> None:
    """In plain PyTorch, image by image, on any device."""
    OPS[launch.op].run_reference(launch, memory, target)


def allocate(program: Program, device: torch.device) -> tuple[list[Target], list[tuple[Output, torch.Tensor]]]:
    """A target for each buffer, and in the plan's order each output with the part of one that it is written to."""
    targets, written = [], {}
    for buffer in program.buffers:
        like = buffer.outputs[0][0]
        flat = torch.empty(buffer.size, dtype=like.written_as, device=device)
        targets.append(Target(flat, like.image_shape[0], not like.channels_last, carrier(like.recorded_as)))
        for output, offset in buffer.outputs:
            # As a plain view, a change to it would count as a change to its neighbours, which autograd may have saved.
            written[output.number] = output, output.within(flat, offset).data
    return targets, [written[number] for number in range(len(written))]


def execute(program: Program, memory: Memory, targets: Sequence[Target], launcher: Launcher) -> None:
    for launch in program.launches:
        launcher(launch, memory, None)
    for buffer, target in zip(program.buffers, targets):
        for launch in buffer.launches:
            launcher(launch, memory, target)
        for place, offset in buffer.computed:
            image, dtype = target.image(*place), buffer.outputs[0][0].recorded_as
            image.copy_(memory.packed[offset : offset + image.numel() * dtype.itemsize].view(dtype).view(image.shape))


class _Bytes:
    """A slot in ordinary memory."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []
        self._size = 0

    def allocate(self, size: int) -> tuple[int, np.ndarray]:
        offset, part = self._size, np.zeros(-(-size // 64) * 64, np.uint8)
        self._parts.append(part)
        self._size += len(part)
        return offset, part[:size]

    def joined(self) -> np.ndarray:
        return np.concatenate(self._parts)


def run_now(
    tensors: Sequence[RecordedTensor], launcher: Launcher = by_reference, device: str = "cpu"
) -> list[torch.Tensor]:
    """The tensors before their mixes, from their steps. Their sources must need no device job."""
    slot = _Bytes()
    payload = Payload(slot, BatchStats())
    program = compile_program([(output_for(number, tensor), tensor) for number, tensor in enumerate(tensors)], payload)
    assert not payload.jobs()
    packed = torch.from_numpy(slot.joined()).to(device)
    targets, written = allocate(program, packed.device)
    execute(program, Memory(packed, packed.new_empty(max(payload.scratch, 4)), packed), targets, launcher)
    return [tensor for _, tensor in written]
