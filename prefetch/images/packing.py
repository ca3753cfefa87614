"""Turns the stand-ins among a batch's tensors into a program. This runs where the batch was made."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..monitor.stats import BatchStats
from .pixels import Sink, Upload
from .program import Program, compile_batch, place_sources
from .record.stand_ins import Deferred, DeferredBatch
from .setup import ImageSetup

_NOT_STACKED = "the images are not stacked into a batch; use torch.stack or default_collate in collate_fn"


class Output(NamedTuple):
    """Takes the place of a tensor that the batch's ImageWork will make."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class ImageWork(NamedTuple):
    """What is left for an ImageRunner to do. The transport carries it without looking inside."""

    programs: list[Program]
    scratch: int
    uploads: list[Upload]


def pack_images(
    tensors: list[torch.Tensor], sink: Sink, stats: BatchStats, setup: ImageSetup
) -> tuple[list[torch.Tensor | Output], ImageWork | None]:
    """The same list with each stand-in replaced by an Output or by a real tensor."""
    batches = [tensor for tensor in tensors if type(tensor) is DeferredBatch and tensor.value is None]
    places = place_sources(batches, sink) if batches else {}
    leaves: list[torch.Tensor | Output] = []
    programs: list[Program] = []
    for tensor in tensors:
        if any(tensor is batch for batch in batches):
            leaves.append(Output(len(programs), tuple(tensor.shape), tensor.dtype))
            programs.append(compile_batch(tensor, places, sink, stats))  # type: ignore[arg-type]
        else:
            leaves.append(tensor.compute(_NOT_STACKED) if isinstance(tensor, Deferred) else tensor)
    return leaves, ImageWork(programs, sink.scratch, sink.uploads) if programs else None
