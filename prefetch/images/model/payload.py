"""What a worker sends to the device for a batch's images: bytes, room in scratch memory, and jobs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from ...monitor.stats import BatchStats
from .launch import Memory
from .shortcut import Shortcut

_ALIGNMENT = 64

# Work that has to hear from the device. It yields True whenever it cannot go on until the device has finished what is
# queued, and is taken up again in a later next(), with the side stream current.
Waits = Iterator[bool]


@dataclass(frozen=True)
class DeviceState:
    """What lasts from batch to batch in the main process."""

    kernels: Shortcut  # It is off if Triton's are not in use.
    kept: dict[type, Any] = field(default_factory=dict)  # For jobs, each under its own class.


class DeviceJob(Protocol):
    """Runs on the side stream before the batch's launches. It is pickled, so its table belongs in the slot."""

    def run(self, memory: Memory, host: np.ndarray, state: DeviceState) -> Waits | None:
        """`host` is the slot, which may be read only until this returns. The launches follow the waits."""


class JobBuilder(Protocol):
    """Collects, image by image, what one kind of source needs done for the whole batch."""

    def build(self, payload: Payload) -> DeviceJob: ...


Builder = TypeVar("Builder", bound=JobBuilder)


class Bytes(Protocol):
    """Bytes that will be copied to the device."""

    def allocate(self, size: int) -> tuple[int, np.ndarray]: ...


class Slot(Bytes, Protocol):
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A tensor that lies in those bytes, so that packing need not copy it."""


class Payload:
    def __init__(self, slot: Bytes, stats: BatchStats) -> None:
        self.allocate = slot.allocate
        self.stats = stats  # Which also tell this batch from any other.
        self.scratch = 0
        self._builders: dict[type, Any] = {}

    def put(self, values: np.ndarray) -> int:
        offset, memory = self.allocate(values.nbytes)
        memory.view(values.dtype).reshape(values.shape)[:] = values
        return offset

    def allocate_scratch(self, size: int) -> int:
        offset = -(-self.scratch // _ALIGNMENT) * _ALIGNMENT
        self.scratch = offset + size
        return offset

    def job(self, kind: type[Builder]) -> Builder:
        """The batch's one builder of this class."""
        if kind not in self._builders:
            self._builders[kind] = kind()
        return self._builders[kind]

    def jobs(self) -> list[DeviceJob]:
        return [builder.build(self) for builder in self._builders.values()]
