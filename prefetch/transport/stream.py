"""What staging needs from a device's queue of work, and the plain case in which there is no such queue."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from ..monitor.stats import Span, Times

NOTHING = contextlib.nullcontext()
Context = contextlib.AbstractContextManager[object]


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Marks(NamedTuple):
    """The events around one batch's work. With `done` the batch is whole."""

    started: Event | None
    copied: Event | None
    done: Event | None


class Stream(Protocol):
    times: Times

    @property
    def is_async(self) -> bool: ...

    def guard(self) -> Context:
        """Makes the device current."""

    def staging(self) -> Context:
        """Makes this stream current."""

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        """A slot's bytes, where the images are to be made."""

    def move(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Any other tensors, on the device and ready for this stream to read."""

    def mark(self) -> Event | None:
        """An event after what has been queued here, or None if that is finished already."""

    def wait_for(self, event: Event) -> None: ...

    def after_caller(self, name: str) -> Context:
        """For the user's function of this name, which may read what the caller's stream wrote."""

    def arrive(self) -> None:
        """The caller has queued its step and wants the next batch."""

    def hand_over(self, marks: Marks, tensors: Sequence[torch.Tensor], *, counted: bool) -> None:
        """Lets the caller use the tensors. A wait that is `counted` goes into `times`."""

    def is_same_caller(self) -> bool: ...

    def settle(self) -> None:
        """Bring `times` up to what the device has finished, without waiting for more."""

    def spans(self) -> list[Span]:
        """The latest work on the device, on the host's clock."""


class NoStream:
    """For any device but CUDA's. Batches are finished on the CPU, and torch's own calls move them in order."""

    is_async = False

    def __init__(self, device: torch.device | None = None) -> None:
        self.times = Times()
        self._device = device or torch.device("cpu")

    def guard(self) -> Context:
        return NOTHING

    def staging(self) -> Context:
        return NOTHING

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        return host

    def move(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor if tensor.device == self._device else tensor.to(self._device) for tensor in tensors]

    def mark(self) -> None:
        return None

    def wait_for(self, event: Event) -> None: ...

    def after_caller(self, name: str) -> Context:
        return NOTHING

    def arrive(self) -> None: ...

    def hand_over(self, marks: Marks, tensors: Sequence[torch.Tensor], *, counted: bool) -> None: ...

    def is_same_caller(self) -> bool:
        return True

    def settle(self) -> None: ...

    def spans(self) -> list[Span]:
        return []
