"""Turns the stand-ins among a batch's tensors into a program. This runs where the batch was made."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..monitor.stats import DEVICE, BatchStats
from . import self_check
from .batch import image_places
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
) -> tuple[list[torch.Tensor | Output], ImageWork | None]:
    """The same list with each stand-in replaced by an Output or by a real tensor."""
    leaves: list[Any] = list(tensors)
    waiting: dict[int, RecordedTensor] = {}
    for at, tensor in enumerate(tensors):
        if isinstance(tensor, Deferred):
            recorded = tensor.recorded_tensor()
            if recorded is None:
                leaves[at] = tensor.compute()
            else:
                leaves[at] = waiting[at] = recorded
    backend = setup.worker_backend() if waiting else None
    if backend is not None:
        restyled = [] if setup.has_batch_transform else image_places(leaves)
        if not waiting.keys() >= set(restyled):
            restyled = []  # Staging tells the images by their common dtype, so it must convert all or none.
        made = backend.make(list(waiting.values()), slot, stats, [at in restyled for at in waiting])
        for at, real in zip(list(waiting), made):
            if real is not None:
                leaves[at] = real
                del waiting[at]
    if not waiting:
        return leaves, None

    for number, (at, recorded) in enumerate(waiting.items()):
        leaves[at] = Output(number, recorded.shape, recorded.dtype, recorded.kind)
    outputs = list(waiting.values())
    paths = [names for tensor in outputs for names in (*(image.names for image in tensor.images), tensor.names)]
    for names in dict.fromkeys(paths):
        for name in names:
            stats.place(name, DEVICE)
    sink = Sink(slot)
    program = compile_program(outputs, sink)
    samples = self_check.samples_of(outputs, sink, setup)
    jobs = sink.seal()
    return leaves, ImageWork(jobs, program, sink.scratch, samples)
