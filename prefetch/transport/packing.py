"""A batch as bytes in a slot, and the record of one batch on its way to the caller."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from .._tensors import is_plain, make_own, spread_out
from ..epochs.schedule import Task
from ..images import ImageSetup, ImageWork, Output, Waits, is_recorded, pack_images
from ..monitor.stats import BatchStats
from .host_memory import HostMemory
from .stream import Event, Marks
from .tree import Rebuild
from .writer import Writer

_NO_MARKS = Marks(None, None, None)


class Plain(NamedTuple):
    """A tensor whose values are in the slot."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    extras: tuple[Any, dict[str, Any], bool] | None  # Subclass, attributes and requires_grad.
    spread: tuple[int, ...] | None = None  # Its own strides, if it has gaps or overlaps.
    home: torch.device | None = None  # Where it came from, if not from the CPU.

    def out_of(self, packed: torch.Tensor, host: HostMemory, beyond: torch.device | None) -> torch.Tensor:
        """A copy, beside `packed` or on the device `beyond`.

        As a view, a small tensor that the caller keeps would keep the whole batch alive.
        """
        tensor: Any = packed.view(self.dtype).as_strided(self.shape, self.strides, self.offset // self.dtype.itemsize)
        if beyond is not None:
            tensor = tensor.to(beyond)
        elif not tensor.is_cpu:  # As with the stock loader's batch, the move to a GPU closes any gaps.
            tensor = tensor.clone()
        else:
            tensor = host.copy_out(tensor) if self.spread is None else spread_out(tensor, self.spread)
        if self.extras is not None:
            kind, attributes, requires_grad = self.extras
            tensor = tensor.as_subclass(kind)
            vars(tensor).update(attributes)
            tensor.requires_grad = requires_grad
        return tensor


class Within(NamedTuple):
    """A tensor that overlaps others of its batch, for a caller who gets it on the CPU."""

    span: Plain  # All of their elements, in one dimension.
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Packed(NamedTuple):
    """Says where each of a batch's tensors is."""

    leaves: list[Plain | Within | Output | torch.Tensor]
    size: int = 0  # The bytes to copy to the device.
    images: ImageWork | None = None
    restyled: Sequence[int] | None = None  # The places of the tensors that get `dtype=`, if they are known already.
    made: Sequence[int] = ()  # Without a slot: the places of the tensors that were recorded, and so are nobody else's.


class PackedElsewhere(NamedTuple):
    """What a reader gives in place of a batch if another library's worker has packed it."""

    packed: Packed
    structure: bytes  # For tree.loads.
    data: torch.Tensor  # What would have been in the slot.


@dataclass(slots=True)
class Batch:
    """A task's outcome: tensors, an error, or with neither the end of the epoch."""

    task: Task
    stats: BatchStats | None = None
    error: BaseException | None = None
    packed: Packed | None = None
    rebuild: Rebuild | None = None  # Puts tensors into the batch's structure.
    slot: int | None = None
    memory: tuple[np.ndarray, torch.Tensor] | None = None  # The slot's bytes, both ways.
    # Once it is staged: its tensors on the device, and the events around the work on them.
    tensors: list[torch.Tensor] = field(default_factory=list)
    done: Marks = _NO_MARKS
    restyled: Sequence[int] | None = None  # As in Packed.
    # Until it is finished: the event that its next step waits for, and the steps that its images still need.
    unfinished: Event | None = None
    waits: Waits | None = None
    # For following.py: the places of the tensors that we made, and of those among them that are on the GPU.
    ours: Sequence[int] = ()
    on_gpu: Container[int] = ()


def _plain(tensor: torch.Tensor, writer: Writer) -> Plain:
    extras = None
    if type(tensor) is not torch.Tensor or tensor.requires_grad or vars(tensor):
        extras = (type(tensor), dict(vars(tensor)), tensor.requires_grad)
        tensor = tensor.as_subclass(torch.Tensor)
    offset, strides = writer.put(tensor)
    spread = None if strides == tensor.stride() else tensor.stride()
    return Plain(
        offset, tensor.dtype, tuple(tensor.shape), strides, extras, spread, None if tensor.is_cpu else tensor.device
    )


def _overlapping(tensors: list[Any], writer: Writer) -> dict[int, Within]:
    """By their places."""
    views: dict[tuple[int, torch.dtype], list[int]] = defaultdict(list)
    for at, tensor in enumerate(tensors):
        if type(tensor) is torch.Tensor and is_plain(tensor) and tensor.is_cpu and tensor.numel():
            views[tensor.untyped_storage().data_ptr(), tensor.dtype].append(at)
    found = {}
    for places in (group for group in views.values() if len(group) > 1):
        for start, stop, run in _runs_of({at: tensors[at] for at in places}):
            is_bare = not any(tensors[at].requires_grad or vars(tensors[at]) for at in run)
            # Columns of a large table lie between each other, and are not worth all that is between them.
            if len(run) > 1 and is_bare and stop - start <= 2 * sum(tensors[at].numel() for at in run):
                span = _plain(tensors[run[0]].as_strided((stop - start,), (1,), start), writer)
                for at in run:
                    found[at] = Within(
                        span, tensors[at].storage_offset() - start, tuple(tensors[at].shape), tensors[at].stride()
                    )
    return found


def _runs_of(tensors: dict[int, torch.Tensor]) -> list[tuple[int, int, list[int]]]:
    """For views of one storage: the stretches of it that they cover, each with the places of those in it."""
    runs: list[tuple[int, int, list[int]]] = []
    for at, tensor in sorted(tensors.items(), key=lambda item: item[1].storage_offset()):
        start = int(tensor.storage_offset())
        stop = start + 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
        if runs and start < runs[-1][1]:
            runs[-1] = runs[-1][0], max(stop, runs[-1][1]), [*runs[-1][2], at]
        else:
            runs.append((start, stop, [at]))
    return runs


def pack_in_place(
    tensors: list[Any], memory: HostMemory, stats: BatchStats, setup: ImageSetup, *, are_new: bool
) -> Packed:
    """For a batch that is made and delivered on the CPU of one process, and so needs no slot. It takes the list."""
    real = [] if are_new else [at for at, tensor in enumerate(tensors) if not is_recorded(tensor)]
    if not real and all(type(tensor) is torch.Tensor for tensor in tensors):
        return Packed(tensors)
    started, itemised = time.perf_counter(), stats.itemised()
    leaves, restyled, _ = pack_images(tensors, memory, stats, setup)
    tensors[:] = leaves
    del leaves
    make_own(tensors, real)
    stats.collate += time.perf_counter() - started - (stats.itemised() - itemised)
    return Packed(tensors, restyled=restyled)


def pack(
    tensors: list[torch.Tensor],
    writer: Writer,
    stats: BatchStats,
    setup: ImageSetup,
    direct: Callable[[torch.Tensor], torch.Tensor | None],
) -> Packed:
    """`direct(tensor)` gives a tensor that is to go round the slot, or None."""
    started, itemised = time.perf_counter(), stats.itemised()
    images, restyled, work = pack_images(tensors, writer, stats, setup)
    leaves: list[Any] = []
    shared = _overlapping(images, writer) if setup.follows and get_worker_info() and len(images) > 1 else {}
    for at, tensor in enumerate(images):
        if isinstance(tensor, Output) or at in shared:
            leaves.append(shared.get(at, tensor))
            continue
        kept = None if is_plain(tensor) and writer.holds(tensor) else direct(tensor)
        leaves.append(_plain(tensor, writer) if kept is None else kept)
    stats.collate += time.perf_counter() - started - (stats.itemised() - itemised)
    size = writer.allocate(0, 0)[0] if writer.size else 0  # Aligned, so that any dtype can view it.
    return Packed(leaves, size, work, restyled)
