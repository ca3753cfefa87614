"""Does a batch's ImageWork. This runs in the main process, on the side stream."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ... import _triton
from ..model.launch import Launch, Memory, Target
from ..model.payload import DeviceState, Waits
from ..model.shortcut import Shortcut
from ..sources.cache.device import DeviceCache
from .execute import allocate, by_kernel, by_reference, execute
from .program import ImageWork, Program
from .samples import ADVICE, KernelCheck


class Images(NamedTuple):
    outputs: list[torch.Tensor]  # By Output.number.
    waits: Waits | None = None  # Until these are through, the outputs are not ready.


class ImageRunner:
    def __init__(self, kernels: Shortcut, cache: DeviceCache | None) -> None:
        self._kernels, self._cache = kernels, cache
        self._state = DeviceState(kernels, {} if cache is None else {DeviceCache: cache})
        # Those that are waiting for the device. One whose batch is dropped goes with it.
        self._checks: weakref.WeakSet[KernelCheck] = weakref.WeakSet()

    @property
    def backend_name(self) -> str:
        return "Triton" if self._kernels.is_on else "PyTorch"

    def run(self, work: ImageWork, packed: torch.Tensor, host: np.ndarray) -> Images:
        """`packed` is the slot's bytes on the device, and `host` the slot itself, ours only until we return."""
        memory = Memory(packed, packed.new_empty(work.scratch) if work.scratch else packed, packed)
        jobs = [waits for job in work.jobs if (waits := job.run(memory, host, self._state)) is not None]
        targets, written = allocate(work.program, packed.device)
        made = [tensor for _, tensor in written]
        for output, _ in work.blended:
            written.append((output, output.within(packed.new_empty(output.size, dtype=output.written_as))))
        results = [
            tensor if output.dtype == output.written_as else torch.empty_like(tensor, dtype=output.dtype)
            for output, tensor in written
        ]
        samples = [sample for sample in work.samples if not sample.cases <= self._kernels.checked]
        check = KernelCheck(samples, host, made) if samples else None
        if check is not None:
            self._checks.add(check)

        def make() -> Waits:
            for waits in jobs:
                yield from waits
            yield from self._write(work.program, memory, targets, check)
            for blended in work.blended:
                blended.write(made, written[blended.output.number][1])
            for (output, tensor), result in zip(written, results):
                output.finish(tensor, result)

        waits = make()
        outputs = [output.in_class(result) for (output, _), result in zip(written, results)]
        return Images(outputs, waits if next(waits, False) else None)

    def _write(self, program: Program, memory: Memory, targets: Sequence[Target], check: KernelCheck | None) -> Waits:
        if self._cache is not None and len(self._cache.pixels):  # Only now, since a job may have moved it.
            memory = memory._replace(cache=self._cache.pixels)
        is_in_doubt = self._kernels.is_on and bool(self._checks)
        execute(program, memory, targets, self._launch)
        if is_in_doubt:
            if check is not None:
                check.collect()
            yield True  # Batches are finished in order, so after this any earlier batch's check is through.
            if check is not None:
                self._kernels.judge(check.fault(program, memory, targets), check.cases, ADVICE)
            if not self._kernels.is_on:
                execute(program, memory, targets, by_reference)
        if check is not None:
            self._kernels.judge("", check.cases)
            self._checks.discard(check)

    def _launch(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        """Triton compiles at the first launch, so only then does it show whether it can run."""
        if self._kernels.is_on:
            try:
                return by_kernel(launch, memory, target)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                fault = f"Triton cannot run here ({type(error).__name__} in the {launch.op} kernel: {error})"
                self._kernels.judge(fault, advice=f"{_triton.way_out(error)}.")
        return by_reference(launch, memory, target)
