"""Does a batch's ImageWork. This runs in the main process, on the side stream if there is one."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import torch

from . import self_check
from .backends import choice
from .backends.protocol import Memory, Target
from .cache.device import DeviceCache
from .execute import execute, target_for, tensor_of
from .mixes import mix
from .packing import ImageWork
from .program import Buffer, Program
from .setup import ImageSetup
from .sink import Context


class Images(NamedTuple):
    outputs: list[torch.Tensor]  # By Output.number.
    # If given, it is called once the device has finished all that run() queued, before batch_transform= and
    # delivery, with the side stream current. It may mend the outputs in place, or raise.
    confirm: Callable[[], None] | None = None


class ImageRunner:
    def __init__(self, setup: ImageSetup, cache: DeviceCache | None) -> None:
        self._setup = setup
        self._context = Context(setup.device, choice.backend_for(setup.device), cache)
        self._is_checked = False
        self._failed_check = ""

    @property
    def backend_name(self) -> str:
        return self._context.backend.name

    def run(self, work: ImageWork, packed: torch.Tensor, host: np.ndarray, restyled: Collection[int]) -> Images:
        """`packed` is the slot's bytes on the device, and `host` the slot itself, which is ours only until we return.

        The outputs whose numbers are in `restyled` are written in the dtype and layout of the options, where that
        saves a pass. The caller still has to convert those that were not.
        """
        if self._failed_check:
            raise RuntimeError(self._failed_check)
        context, program = self._context, work.program
        memory = Memory(packed, packed.new_empty(work.scratch) if work.scratch else packed, self._cached(packed), host)
        menders = [mend for job in work.jobs if (mend := job.run(memory, context)) is not None]
        if work.jobs:  # One may have moved the cache.
            memory = memory._replace(cache=self._cached(packed))
        targets, made = [], {}
        for buffer in program.buffers:
            targets.append(target := self._target(buffer, packed.device, restyled))
            for member in buffer.members:
                made[member.output.number] = member, tensor_of(member, target)
        members, outputs = zip(*map(made.__getitem__, range(len(made))))
        check = self_check.SelfCheck(work.samples, host) if work.samples and not self._is_checked else None
        self._is_checked |= check is not None

        def make(memory: Memory) -> None:
            execute(program, memory, targets, context.backend)
            if check is not None:
                check.collect(list(outputs))
            for member, output in zip(members, outputs):
                if member.mixes:
                    mix(output, member.mixes)

        def confirm() -> None:
            if [mend for mend in menders if mend()]:
                make(memory._replace(host=packed.cpu().numpy()))
                if check is not None:
                    packed[:1].cpu()  # Waits for the copies that `collect` queued.
            if check is not None:
                self._judge(check, program, memory, targets)

        make(memory)
        dressed = list(outputs)
        for member in members:
            if member.output.kind is not torch.Tensor:
                dressed[member.output.number] = outputs[member.output.number].as_subclass(member.output.kind)
        return Images(dressed, confirm if menders or check else None)

    def _cached(self, packed: torch.Tensor) -> torch.Tensor:
        cache = self._context.cache
        return cache.pixels if cache is not None and len(cache.pixels) else packed

    def _target(self, buffer: Buffer, device: torch.device, restyled: Collection[int]) -> Target:
        if not restyled or not all(member.output.number in restyled for member in buffer.members):
            return target_for(buffer, device)
        options = self._setup.options
        # Mixing comes before the cast, as it would have on the CPU. And torch rounds a float64 twice to narrow it.
        is_direct = not any(member.mixes for member in buffer.members) and buffer.dtype != torch.float64
        return target_for(buffer, device, options.dtype if is_direct else None, options.memory_format)

    def _judge(self, check: self_check.SelfCheck, program: Program, memory: Memory, targets: list[Target]) -> None:
        self_check.finish(self._setup)
        self._failed_check = check.verdict(program, memory, targets, self._context.backend)
        if self._failed_check:
            raise RuntimeError(self._failed_check)
