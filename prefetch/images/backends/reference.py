"""Runs each op in plain PyTorch, image by image, on any device. The other back ends are tested against it."""

from __future__ import annotations

from ..ops import OPS
from .protocol import Launch, Memory, Target


class ReferenceBackend:
    name = "PyTorch"

    def launch(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        OPS[launch.op].run_reference(launch, memory, target)
