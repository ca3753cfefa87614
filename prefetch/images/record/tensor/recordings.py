"""What a lazy tensor stands for, and which others it shares memory with.

Lazy tensors that would share memory as real ones are aliases. One may be changed in place without being computed only
if it is the last of them alive. Otherwise they are computed together, by the very calls that made them, so that they
share what the stock tensors would.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from ...explain.notes import Names
from ...model.mixes import mix
from ...model.recorded import Call, RecordedImage, RecordedTensor
from ...model.unhooked import Unhooked
from ...run.stock import stock_result
from ..living import Lighter, Recording
from ..recorder import active

_publishing = threading.Lock()


class Aliases(Recording):
    """Its recorded tensor is the one from which their paths start."""

    def __init__(self, first: TensorRecording) -> None:
        self.recorded: RecordedTensor = first.recorded
        self.members = [weakref.ref(first)]
        self.layout: Any = None  # What padded_batches.py has learnt of the members.

    def living(self) -> Iterator[TensorRecording]:
        return (member for reference in self.members if (member := reference()) is not None)

    def are_several(self) -> bool:
        return len(list(itertools.islice(self.living(), 2))) > 1

    def images(self) -> list[RecordedImage]:
        return self.recorded.images if self.are_several() else []

    def hold(self, lighter: Lighter) -> None:
        if (recorded := _lighter(self.recorded, lighter)) is not None:
            self.recorded = recorded
        elif (member := next(self.living(), None)) is not None:
            member.real_value()


class TensorRecording(Recording):
    value: torch.Tensor | None = None
    shares_value = False  # Whether another lazy tensor has the very same value, as contiguous() may return its input.
    aliases: Aliases | None = None
    path: tuple[Call, ...] = ()  # From its aliases' root to this one.

    def __init__(self, recorded: RecordedTensor, names: Names) -> None:
        self.recorded, self.names = recorded, names
        self.is_inference = torch.is_inference_mode_enabled()

    def images(self) -> list[RecordedImage]:
        return self.recorded.images

    def hold(self, lighter: Lighter) -> None:
        if self.value is not None:  # With one of its aliases, just now.
            return
        self.stop_sharing()
        if (recorded := _lighter(self.recorded, lighter)) is None:
            self.real_value()
        else:
            self.recorded = recorded

    def sharers(self) -> list[TensorRecording]:
        """Its living aliases, itself included."""
        aliases = self.aliases
        return [self] if aliases is None else list(aliases.living())

    def stop_sharing(self) -> bool:
        """Succeeds if nothing else shares its memory."""
        if self.aliases is not None and not self.aliases.are_several():
            self.aliases, self.path = None, ()
        return self.aliases is None

    def join(self, parent: TensorRecording, call: Call) -> None:
        if parent.aliases is None:
            parent.aliases = Aliases(parent)
            if active.value is not None:
                active.value.living.add(parent.aliases, ())
        self.aliases, self.path = parent.aliases, (*parent.path, call)
        self.is_inference = parent.is_inference
        self.aliases.members.append(weakref.ref(self))

    def real_value(self) -> torch.Tensor:
        with _publishing:
            recorded, aliases, members = self.recorded, self.aliases, self.sharers() if self.value is None else []
        if members:
            # In the modes in which the stock tensor would have been made, and not in those of whoever reads it.
            with Unhooked(), torch.inference_mode(self.is_inference), torch.autocast("cpu", enabled=False):
                is_alone = aliases is None or len(members) == 1
                values = [_computed(recorded)] if is_alone else _values_of(aliases.recorded, members)  # type: ignore[union-attr]
            counts = Counter(map(id, values))
            with _publishing:  # If two threads race, both go on with the first one's values.
                if self.value is None:
                    for member, value in zip(members, values):
                        member.shares_value, member.value = counts[id(value)] > 1, value
                        member.recorded, member.aliases = member.recorded._replace(rows=()), None  # Frees the sources.
        return self.value  # type: ignore[return-value]


def _lighter(recorded: RecordedTensor, lighter: Lighter) -> RecordedTensor | None:
    rows: list[Any] = [lighter(row) if isinstance(row, RecordedImage) else row for row in recorded.rows]
    return None if any(row is None for row in rows) else recorded._replace(rows=rows)


def _computed(recorded: RecordedTensor) -> torch.Tensor:
    """Unlike replay(), it leaves a lone image with the strides that its calls give it."""
    is_stacked = len(recorded.rows) > 1 or bool(recorded.mixes)
    rows = [
        stock_result(row, is_only_read=is_stacked) if isinstance(row, RecordedImage) else row.clone()
        for row in recorded.rows
    ]
    tensor = torch.stack(rows) if is_stacked else rows[0]
    if recorded.mixes:
        tensor = tensor.as_subclass(torch.Tensor).contiguous()
    if tensor.shape != recorded.shape:
        tensor = tensor.reshape(recorded.shape)
    if recorded.channels_last:
        tensor = tensor.contiguous(memory_format=torch.channels_last)
    mix(tensor, recorded.mixes)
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
