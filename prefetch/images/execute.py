"""Runs a program with a back end."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from .backends.protocol import Backend, Memory, Target
from .backends.reference import ReferenceBackend
from .layout import layout_of
from .levels import carrier
from .program import Buffer, Member, Program, compile_program
from .recorded import RecordedTensor
from .sink import Sink


def target_for(buffer: Buffer, device: torch.device) -> Target:
    flat = torch.empty(buffer.size, dtype=buffer.layout.written_as, device=device)
    return Target(flat, buffer.image_channels, not buffer.layout.channels_last, carrier(buffer.dtype))


def execute(program: Program, memory: Memory, targets: Sequence[Target], backend: Backend) -> None:
    """All but the mixes."""
    for launch in program.launches:
        backend.launch(launch, memory, None)
    for buffer, target in zip(program.buffers, targets):
        for launch in buffer.launches:
            backend.launch(launch, memory, target)
        for place, offset in buffer.computed:
            image = target.image(*place)
            values = memory.packed[offset : offset + image.numel() * buffer.dtype.itemsize]
            image.copy_(values.view(buffer.dtype).view(image.shape))


@functools.lru_cache(256)
def _strides(shape: tuple[int, ...], planar: bool) -> tuple[int, ...]:
    strides = [math.prod(shape[at + 1 :]) for at in range(len(shape))]
    if not planar:
        strides[-3:] = 1, shape[-1] * shape[-3], shape[-3]
    return tuple(strides)


def tensor_of(member: Member, target: Target) -> torch.Tensor:
    shape = member.output.shape
    # As a plain view, a change to it would count as a change to its neighbours, which autograd may have saved.
    return target.flat.as_strided(shape, _strides(shape, target.planar), member.offset).data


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


def compute(
    tensors: Sequence[RecordedTensor], backend: Backend | None = None, device: str = "cpu"
) -> list[torch.Tensor]:
    """The tensors before their mixes, made here and now. Their origins must need no device job."""
    slot, backend = _Bytes(), backend or ReferenceBackend()
    sink = Sink(slot)
    program = compile_program(tensors, [*map(layout_of, tensors)], sink)
    assert not sink.seal()
    packed = torch.from_numpy(slot.joined()).to(device)
    targets = [target_for(buffer, packed.device) for buffer in program.buffers]
    execute(program, Memory(packed, packed.new_empty(max(sink.scratch, 4)), packed), targets, backend)
    made = {m.output.number: tensor_of(m, t) for buffer, t in zip(program.buffers, targets) for m in buffer.members}
    return [made[number] for number in range(len(tensors))]
