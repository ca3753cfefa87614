"""Hands the lazy tensors of a collated batch to the back end. This runs where the batch was made."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from ..monitor.stats import CPU, BatchStats
from .model.payload import Slot
from .model.recorded import RecordedTensor
from .model.shortcut import hand_over_warnings
from .record.tensor.lazy_tensors import LazyTensor, tensor_recording
from .run.plan import Output, output_for
from .run.program import ImageWork
from .run.stock import with_stock_layout
from .run.style import image_places
from .run.tolerance import bounds_of
from .setup import ImageSetup


def is_recorded(tensor: torch.Tensor) -> bool:
    """Whether pack_images() will make its values."""
    return tensor_recording(tensor) is not None


def _compute_what_is_shared(tensors: list[torch.Tensor], stats: BatchStats) -> None:
    """On the CPU, a change to one of two views shows in the other."""
    recordings = [recording for recording in map(tensor_recording, tensors) if recording is not None]
    counts = Counter(id(recording.aliases or recording) for recording in recordings)
    for recording in recordings if len(counts) < len(recordings) else ():
        if counts[id(recording.aliases or recording)] > 1:
            recording.real_value()
            for name in recording.names:
                stats.place(name, CPU, "two tensors of the batch share their memory")


def pack_images(
    tensors: list[torch.Tensor], slot: Slot, stats: BatchStats, setup: ImageSetup
) -> tuple[list[torch.Tensor | Output], list[int] | None, ImageWork | None]:
    """The same list with each lazy tensor replaced by an Output or by a real tensor, and the work that is left.

    Between them come the places of the tensors that get `dtype=` and `memory_format=`, if those are known by now.
    """
    leaves: list[Any] = list(tensors)
    waiting: dict[int, RecordedTensor] = {}
    if setup.follows:
        _compute_what_is_shared(tensors, stats)
    for at, tensor in enumerate(tensors):
        if isinstance(tensor, LazyTensor):
            recorded = tensor.recorded_tensor()
            if recorded is None:
                leaves[at] = tensor.real_tensor()
            else:
                leaves[at] = waiting[at] = recorded
            if recorded is not None and setup.exact and (setup.follows or setup.device.type == "cpu"):
                leaves[at] = waiting[at] = with_stock_layout(recorded)
    style = setup.options.dtype, setup.options.memory_format
    restyled = None if style == (None, None) or setup.has_batch_transform else image_places(leaves)
    work = None
    if waiting:
        plan = [
            (output_for(number, tensor, *(style if at in (restyled or ()) else ())), tensor)
            for number, (at, tensor) in enumerate(waiting.items())
        ]
        if not setup.exact:
            stats.bounds = {at: bounds for at, tensor in waiting.items() if (bounds := bounds_of(tensor))}
        filled, work = setup.backend.fill(plan, slot, stats)
        for at, leaf in zip(waiting, filled):
            leaves[at] = leaf
    hand_over_warnings(stats)
    return leaves, restyled, work
