"""Which back end runs the launches in the main process."""

from __future__ import annotations

import torch

from ..._errors import warn
from .protocol import Backend, Launch, Memory, Target
from .reference import ReferenceBackend
from .triton import TritonBackend


def backend_for(device: torch.device) -> Backend:
    return WithFallback(TritonBackend()) if device.type == "cuda" else ReferenceBackend()


def fallback() -> Backend:
    return ReferenceBackend()


class WithFallback:
    """Triton compiles at the first launch, so only then does it show whether it can run."""

    def __init__(self, first: Backend) -> None:
        self._backend = self._first = first

    @property
    def name(self) -> str:
        return self._backend.name

    def launch(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        try:
            self._backend.launch(launch, memory, target)
        except Exception as error:
            if self._backend is not self._first or isinstance(error, torch.OutOfMemoryError):
                raise
            self._backend = fallback()
            warn(
                f"Triton cannot run here ({type(error).__name__}: {error}), so images are augmented one by "
                "one, which is much slower. Triton needs a C compiler and Python's headers: "
                "apt install gcc python3-dev"
            )
            self._backend.launch(launch, memory, target)
