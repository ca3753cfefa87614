"""Turns the stand-ins among a batch's tensors into a program. This runs where the batch was made."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..monitor.stats import DEVICE, BatchStats
from . import self_check
from .batch import image_places
from .layout import layout_of
from .program import Output, Program, compile_program
from .record.stand_ins import Deferred
from .recorded import RecordedTensor
from .setup import ImageSetup
from .sink import DeviceJob, Sink, Slot

__all__ = ["ImageWork", "Output", "pack_images"]


class ImageWork(NamedTuple):
    """What is left for an ImageRunner to do. The transport carries it without looking inside."""

    jobs: list[DeviceJob]
    program: Program
    scratch: int
    samples: list[self_check.Sample]


def pack_images(
    tensors: list[torch.Tensor], slot: Slot, stats: BatchStats, setup: ImageSetup
) -> tuple[list[torch.Tensor | Output], list[int] | None, ImageWork | None]:
    """The same list with each stand-in replaced by an Output or by a real tensor, and the work that is left.

    Between them come the places of the tensors that get `dtype=` and `memory_format=`, if those are known by now.
    """
    leaves: list[Any] = list(tensors)
    waiting: dict[int, RecordedTensor] = {}
    for at, tensor in enumerate(tensors):
        if isinstance(tensor, Deferred):
            recorded = tensor.recorded_tensor()
            if recorded is None:
                leaves[at] = tensor.compute()
            else:
                leaves[at] = waiting[at] = recorded
    style = setup.options.dtype, setup.options.memory_format
    restyled = None if style == (None, None) or setup.has_batch_transform else image_places(leaves)
    if not waiting:
        return leaves, restyled, None
    outputs = list(waiting.values())
    layouts = [layout_of(tensor, *(style if at in (restyled or ()) else ())) for at, tensor in waiting.items()]
    if (backend := setup.worker_backend()) is not None:
        for at, real in zip(waiting, backend.make(outputs, layouts, slot, stats)):
            leaves[at] = real
        return leaves, restyled, None

    for number, (at, recorded) in enumerate(waiting.items()):
        leaves[at] = Output(number, recorded.shape, recorded.dtype, recorded.kind)
    paths = [names for tensor in outputs for names in (*(image.names for image in tensor.images), tensor.names)]
    for names in dict.fromkeys(paths):
        for name in names:
            stats.place(name, DEVICE)
    sink = Sink(slot)
    program = compile_program(outputs, layouts, sink)
    samples = self_check.samples_of(outputs, sink, setup)
    jobs = sink.seal()
    return leaves, restyled, ImageWork(jobs, program, sink.scratch, samples)
