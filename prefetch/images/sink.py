"""A batch under construction, and the work that a source of pixels may leave for the device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
import torch

from .backends.protocol import Backend, Memory

if TYPE_CHECKING:
    from .cache.device import DeviceCache

_ALIGNMENT = 64

# Work that has to hear from the device. It yields True whenever it cannot go on until the device has finished what is
# queued, and is taken up again in a later next(), with the side stream current.
Steps = Iterator[bool]


@dataclass(frozen=True)
class Context:
    """What lasts from batch to batch in the main process."""

    device: torch.device
    backend: Backend
    cache: DeviceCache | None
    kept: dict[type, Any] = field(default_factory=dict)  # For jobs, each under its own class.


class DeviceJob(Protocol):
    """Runs on the side stream before the batch's launches. It is pickled, so its table belongs in the slot."""

    def run(self, memory: Memory, host: np.ndarray, context: Context) -> Steps | None:
        """`host` is the slot, which may be read only until this returns. The launches wait for the steps."""


class Prelude(Protocol):
    """Collects, image by image, what one kind of source needs done for the whole batch."""

    def seal(self, sink: Sink) -> DeviceJob: ...


Kind = TypeVar("Kind", bound=Prelude)


class Bytes(Protocol):
    """Bytes that will be copied to the device."""

    def allocate(self, size: int) -> tuple[int, np.ndarray]: ...


class Slot(Bytes, Protocol):
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A tensor that lies in those bytes, so that packing need not copy it."""


class Sink:
    def __init__(self, slot: Bytes) -> None:
        self.allocate = slot.allocate
        self.scratch = 0
        self._preludes: dict[type, Any] = {}

    def put(self, values: np.ndarray) -> int:
        offset, memory = self.allocate(values.nbytes)
        memory.view(values.dtype).reshape(values.shape)[:] = values
        return offset

    def allocate_scratch(self, size: int) -> int:
        offset = -(-self.scratch // _ALIGNMENT) * _ALIGNMENT
        self.scratch = offset + size
        return offset

    def prelude(self, kind: type[Kind]) -> Kind:
        if kind not in self._preludes:
            self._preludes[kind] = kind()
        return self._preludes[kind]

    def seal(self) -> list[DeviceJob]:
        return [prelude.seal(self) for prelude in self._preludes.values()]
