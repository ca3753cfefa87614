"""A batch as bytes in a slot, and the record of one batch on its way to the caller."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ..epochs.schedule import Task
from ..images.packing import ImageWork, Output, pack_images
from ..images.setup import ImageSetup
from ..monitor.stats import BatchStats
from .host_memory import HostMemory
from .tree import Rebuild
from .writer import Writer


class Plain(NamedTuple):
    """A tensor whose values are in the slot."""

    offset: int
    size: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    extras: tuple[Any, dict[str, Any], bool] | None  # Subclass, attributes and requires_grad.

    def out_of(self, packed: torch.Tensor, host: HostMemory) -> torch.Tensor:
        """A copy. As a view, a small tensor that the caller keeps would keep the whole batch alive."""
        tensor: Any = packed[self.offset : self.offset + self.size].view(self.dtype)
        tensor = tensor.as_strided(self.shape, self.strides)
        tensor = host.copy_out(tensor) if tensor.is_cpu else tensor.clone()
        if self.extras is not None:
            kind, attributes, requires_grad = self.extras
            tensor = tensor.as_subclass(kind)
            vars(tensor).update(attributes)
            tensor.requires_grad = requires_grad
        return tensor


class Packed(NamedTuple):
    """Says where each of a batch's tensors is."""

    leaves: list[Plain | Output | torch.Tensor]
    size: int = 0  # The bytes to copy to the device.
    images: ImageWork | None = None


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
    # Once it is staged: its tensors on the device, and the event after which they are whole.
    tensors: list[torch.Tensor] = field(default_factory=list)
    done: Any = None


def is_plain(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def _plain(tensor: torch.Tensor, writer: Writer) -> Plain:
    extras = None
    if type(tensor) is not torch.Tensor or tensor.requires_grad or vars(tensor):
        extras = (type(tensor), dict(vars(tensor)), tensor.requires_grad)
        tensor = tensor.as_subclass(torch.Tensor)
    offset, strides = writer.put(tensor)
    return Plain(offset, tensor.nbytes, tensor.dtype, tuple(tensor.shape), strides, extras)


def pack(tensors: list[torch.Tensor], writer: Writer, stats: BatchStats, setup: ImageSetup, direct: Any) -> Packed:
    """`direct(tensor)` gives a tensor that is to go round the slot, or None."""
    started, itemised = time.perf_counter(), stats.itemised()
    images, work = pack_images(tensors, writer, stats, setup)
    leaves: list[Any] = []
    for tensor in images:
        if isinstance(tensor, Output):
            leaves.append(tensor)
            continue
        kept = None if is_plain(tensor) and writer.holds(tensor) else direct(tensor)
        leaves.append(_plain(tensor, writer) if kept is None else kept)
    stats.collate += time.perf_counter() - started - (stats.itemised() - itemised)
    return Packed(leaves, writer.size, work)
