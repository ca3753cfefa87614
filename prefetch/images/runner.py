"""Does a batch's ImageWork. This runs in the main process, on the side stream if there is one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from . import self_check
from .backends import choice
from .backends.protocol import Memory
from .cache.device import DeviceCache
from .execute import execute, target_for, tensor_of
from .mixes import mix
from .packing import ImageWork
from .setup import ImageSetup
from .sink import Context, Steps


class Images(NamedTuple):
    outputs: list[torch.Tensor]  # By Output.number.
    steps_left: Steps | None = None  # Until these are through, the outputs are not ready. They may raise.


class ImageRunner:
    def __init__(self, setup: ImageSetup, cache: DeviceCache | None) -> None:
        self._setup = setup
        self._context = Context(setup.device, choice.backend_for(setup.device), cache)
        self._is_checked = False
        self._failed_check = ""

    @property
    def backend_name(self) -> str:
        return self._context.backend.name

    def run(self, work: ImageWork, packed: torch.Tensor, host: np.ndarray) -> Images:
        """`packed` is the slot's bytes on the device, and `host` the slot itself, ours only until we return."""
        self._raise_if_wrong()
        context, program = self._context, work.program
        memory = Memory(packed, packed.new_empty(work.scratch) if work.scratch else packed, packed)
        waits = [steps for job in work.jobs if (steps := job.run(memory, host, context)) is not None]
        targets, made = [target_for(buffer, packed.device) for buffer in program.buffers], {}
        for buffer, target in zip(program.buffers, targets):
            for member in buffer.members:
                made[member.output.number] = member, tensor_of(member, target)
        members, outputs = zip(*map(made.__getitem__, range(len(made))))
        check = self_check.SelfCheck(work.samples, host) if work.samples and not self._is_checked else None
        self._is_checked |= check is not None

        def make() -> Steps:
            for steps in waits:
                yield from steps
            self._raise_if_wrong()
            cache = context.cache  # Only now, since a job may have moved it.
            sources = memory._replace(cache=cache.pixels) if cache is not None and len(cache.pixels) else memory
            execute(program, sources, targets, context.backend)
            if check is not None:
                check.collect(outputs)
            for member, output in zip(members, outputs):
                mix(output, member.mixes)
            if check is not None:
                yield True
                self_check.finish(self._setup)
                self._failed_check = check.verdict(program, sources, targets, context.backend)
                self._raise_if_wrong()

        steps = make()
        dressed = [
            output if member.output.kind is torch.Tensor else output.as_subclass(member.output.kind)
            for member, output in zip(members, outputs)
        ]
        return Images(dressed, steps if next(steps, False) else None)

    def _raise_if_wrong(self) -> None:
        if self._failed_check:
            raise RuntimeError(self._failed_check)
