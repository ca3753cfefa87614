"""Runs each op as Triton kernels, for the whole batch at once."""

from __future__ import annotations

from ..ops import OPS
from .protocol import Launch, Memory, Target


class TritonBackend:
    name = "Triton"

    def launch(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        OPS[launch.op].run_kernel(launch, memory, target)
