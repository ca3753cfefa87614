"""What a tensor stand-in stands for, and which others it shares memory with.

Stand-ins that would share memory as real tensors form a family. A member may be changed in place without being
computed only if it is the last one alive. Otherwise the family is computed together, by the very calls that made
its members, so that they share what the stock tensors would.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..recorded import Call, RecordedImage, RecordedTensor
from .active import Suspended
from .compute import tensor_of
from .recorder import Handle, Names

_publishing = threading.Lock()


class _Family(NamedTuple):
    root: RecordedTensor
    members: list[weakref.ref[TensorHandle]]


class TensorHandle(Handle):
    value: torch.Tensor | None = None
    has_twin = False  # Whether another stand-in has the very same value, as contiguous() may return its input.
    family: _Family | None = None
    path: tuple[Call, ...] = ()  # From the family's root to this member.

    def __init__(self, recorded: RecordedTensor, names: Names) -> None:
        self.recorded, self.names = recorded, names

    def images(self) -> list[RecordedImage]:
        return self.recorded.images

    def hold(self, images: Iterator[RecordedImage]) -> None:
        self.leave_family()
        rows: list[Any] = [next(images) if isinstance(row, RecordedImage) else row for row in self.recorded.rows]
        self.recorded = self.recorded._replace(rows=rows)

    def relatives(self) -> list[TensorHandle]:
        """The living members of its family, itself included."""
        if self.family is None:
            return [self]
        return [member for reference in self.family.members if (member := reference()) is not None]

    def leave_family(self) -> bool:
        """Succeeds if nothing else shares its memory."""
        if len(self.relatives()) == 1:
            self.family, self.path = None, ()
        return self.family is None

    def join(self, parent: TensorHandle, call: Call) -> None:
        if parent.family is None:
            parent.family = _Family(parent.recorded, [weakref.ref(parent)])
        self.family, self.path = parent.family, (*parent.path, call)
        self.family.members.append(weakref.ref(self))

    def compute(self) -> torch.Tensor:
        if self.value is None:
            members, family = self.relatives(), self.family
            with Suspended():
                values = [tensor_of(self.recorded)] if len(members) == 1 else _values_of(family, members)
            with _publishing:  # If two threads race, both go on with the first one's values.
                if self.value is None:
                    for member, value in zip(members, values):
                        member.has_twin = sum(other is value for other in values) > 1
                        member.value = value
        return self.value  # type: ignore[return-value]


def _values_of(family: Any, members: list[TensorHandle]) -> list[torch.Tensor]:
    root, made, values = tensor_of(family.root), dict[int, torch.Tensor](), []
    for member in members:
        value = root
        for call in member.path:
            if id(call) not in made:
                made[id(call)] = call(value)
            value = made[id(call)]
        values.append(value)
    return values
