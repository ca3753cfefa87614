"""A batch as bytes in a slot, plus a manifest that says what they are."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from .._notes import Notes
from ..augment.deferred import Deferred, DeferredBatch
from ..augment.program import Program, compile_batch, place_sources
from ..augment.source import Upload
from ..sources.schedule import Task
from .tree import Rebuild
from .writer import Writer

_NOT_STACKED = "the images are not stacked into a batch; use torch.stack or default_collate in collate_fn"


class Plain(NamedTuple):
    """A tensor whose values are in the slot."""

    offset: int
    size: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    extras: tuple[Any, dict[str, Any], bool] | None  # Subclass, attributes and requires_grad.

    def out_of(self, packed: torch.Tensor) -> torch.Tensor:
        """A copy. As a view, a small tensor that the caller keeps would keep the whole batch alive."""
        tensor: Any = packed[self.offset : self.offset + self.size].view(self.dtype)
        tensor = tensor.as_strided(self.shape, self.strides).clone()
        if self.extras is not None:
            kind, attributes, requires_grad = self.extras
            tensor = tensor.as_subclass(kind)
            vars(tensor).update(attributes)
            tensor.requires_grad = requires_grad
        return tensor


class Manifest(NamedTuple):
    leaves: list[Plain | Program | torch.Tensor]
    size: int = 0  # The bytes to copy to the device.
    scratch: int = 0
    uploads: list[Upload] | tuple[()] = ()


@dataclass(slots=True)
class Parcel:
    """A task's outcome: a batch, an error, or with neither the end of the epoch."""

    task: Task
    notes: Notes | None = None
    error: BaseException | None = None
    manifest: Manifest | None = None
    rebuild: Rebuild | None = None
    slot: int | None = None
    memory: tuple[np.ndarray, torch.Tensor] | None = None  # The slot's bytes, both ways.
    worker: int | None = None
    restarts: int = 0  # Of workers, since the parcel before.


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


def pack(tensors: list[torch.Tensor], writer: Writer, notes: Notes, direct: Any) -> Manifest:
    """`direct(tensor)` gives a tensor that is to go round the slot, or None."""
    started, itemised = time.perf_counter(), notes.itemised()
    batches = [tensor for tensor in tensors if type(tensor) is DeferredBatch and tensor.value is None]
    places = place_sources(batches, writer) if batches else {}
    leaves: list[Any] = []
    for tensor in tensors:
        if isinstance(tensor, Deferred):
            if any(tensor is batch for batch in batches):
                leaves.append(compile_batch(tensor, places, writer, notes))  # type: ignore[arg-type]
                continue
            tensor = tensor.compute(_NOT_STACKED)
        kept = direct(tensor)
        leaves.append(_plain(tensor, writer) if kept is None else kept)
    notes.collate += time.perf_counter() - started - (notes.itemised() - itemised)
    return Manifest(leaves, writer.size, writer.scratch, writer.uploads)
