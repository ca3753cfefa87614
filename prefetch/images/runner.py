"""Does a batch's ImageWork. This runs in the main process, on the side stream if there is one."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import torch

from .backends.execute import Executor, Memory
from .cache.device import DeviceCache
from .packing import ImageWork
from .setup import ImageSetup


class Images(NamedTuple):
    outputs: list[torch.Tensor]  # By Output.number.
    # If given, it is called once the device has finished all that run() queued, before batch_transform= and
    # delivery, with the side stream current. It may mend the outputs in place, or raise.
    confirm: Callable[[], None] | None = None


class ImageRunner:
    def __init__(self, setup: ImageSetup, cache: DeviceCache | None) -> None:
        self._options = setup.options
        self._cache = cache
        self._executor = Executor(setup.device)

    @property
    def backend_name(self) -> str:
        return self._executor.name

    def run(self, work: ImageWork, packed: torch.Tensor, host: np.ndarray, restyled: Collection[int]) -> Images:
        """`packed` is the slot's bytes on the device, and `host` the slot itself, which is ours only until we return.

        The outputs whose numbers are in `restyled` are written in the dtype and layout of the options.
        """
        options = self._options
        scratch = packed.new_empty(work.scratch) if work.scratch else packed
        cache = packed if self._cache is None else self._cache.store(work.uploads, packed)
        memory = Memory(packed, scratch, cache, host)
        outputs = []
        for number, program in enumerate(work.programs):
            dtype, layout = (options.dtype, options.memory_format) if number in restyled else (None, None)
            outputs.append(self._executor.run(program, memory, dtype, layout or torch.contiguous_format))
        return Images(outputs)
