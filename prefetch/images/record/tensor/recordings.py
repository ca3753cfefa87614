"""What a lazy tensor stands for, and which others it shares memory with.

Lazy tensors that would share memory as real ones are aliases. One may be changed in place without being computed only
if it is the last of them alive. Otherwise they are computed together, by the very calls that made them, so that they
share what the stock tensors would.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...explain.notes import Names
from ...model.recorded import Call, RecordedImage, RecordedTensor, Row
from ...model.unhooked import Unhooked
from ...run.native import stock_result
from ..recorder import Recording

_publishing = threading.Lock()


class _Aliases(NamedTuple):
    root: RecordedTensor
    members: list[weakref.ref[TensorRecording]]


class TensorRecording(Recording):
    value: torch.Tensor | None = None
    shares_value = False  # Whether another lazy tensor has the very same value, as contiguous() may return its input.
    aliases: _Aliases | None = None
    path: tuple[Call, ...] = ()  # From its aliases' root to this one.

    def __init__(self, recorded: RecordedTensor, names: Names) -> None:
        self.recorded, self.names = recorded, names
        self.is_inference = torch.is_inference_mode_enabled()

    def images(self) -> list[RecordedImage]:
        return self.recorded.images

    def hold(self, images: Iterator[RecordedImage]) -> None:
        self.stop_sharing()
        rows: list[Row] = [next(images) if isinstance(row, RecordedImage) else row for row in self.recorded.rows]
        self.recorded = self.recorded._replace(rows=rows)

    def sharers(self) -> list[TensorRecording]:
        """Its living aliases, itself included."""
        if self.aliases is None:
            return [self]
        return [member for reference in self.aliases.members if (member := reference()) is not None]

    def stop_sharing(self) -> bool:
        """Succeeds if nothing else shares its memory."""
        if len(self.sharers()) == 1:
            self.aliases, self.path = None, ()
        return self.aliases is None

    def join(self, parent: TensorRecording, call: Call) -> None:
        if parent.aliases is None:
            parent.aliases = _Aliases(parent.recorded, [weakref.ref(parent)])
        self.aliases, self.path = parent.aliases, (*parent.path, call)
        self.is_inference = parent.is_inference
        self.aliases.members.append(weakref.ref(self))

    def real_value(self) -> torch.Tensor:
        if self.value is None:
            members, aliases = self.sharers(), self.aliases
            # In the modes in which the stock tensor would have been made, and not in those of whoever reads it.
            with Unhooked(), torch.inference_mode(self.is_inference), torch.autocast("cpu", enabled=False):
                is_alone = aliases is None or len(members) == 1
                values = [_computed(self.recorded)] if is_alone else _values_of(aliases.root, members)  # type: ignore[union-attr]
            with _publishing:  # If two threads race, both go on with the first one's values.
                if self.value is None:
                    for member, value in zip(members, values):
                        member.shares_value = sum(other is value for other in values) > 1
                        member.value = value
        return self.value  # type: ignore[return-value]


def _computed(recorded: RecordedTensor) -> torch.Tensor:
    """Unlike replay(), it leaves a lone image with the strides that its calls give it."""
    if recorded.mixes:
        tensor = recorded.replay()
    else:
        rows = [stock_result(row) if isinstance(row, RecordedImage) else row.clone() for row in recorded.rows]
        tensor = rows[0] if len(rows) == 1 else torch.stack(rows)
        if tensor.shape != recorded.shape:
            tensor = tensor.reshape(recorded.shape)
        if recorded.channels_last:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
    return tensor if type(tensor) is recorded.kind else tensor.as_subclass(recorded.kind)


def _values_of(root: RecordedTensor, members: list[TensorRecording]) -> list[torch.Tensor]:
    first, made, values = _computed(root), dict[int, torch.Tensor](), []
    for member in members:
        value = first
        for call in member.path:
            if id(call) not in made:
                made[id(call)] = call(value)
            value = made[id(call)]
        values.append(value)
    return values
