"""A user's function on the side stream may read a model's weights, so that stream first waits for the caller's.

If the function then makes the host wait for the side stream, next() waits for the whole queued step.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import traceback
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .._errors import warn

_SYNC = "called a synchronizing"
_WATCHED_CALLS = range(2, 5)  # The first call may set up constants.
_LIBRARIES = os.path.dirname(torch.__file__)  # As a prefix, it covers torchvision too.
_VALUES = (type(None), bool, int, float, str, enum.Enum, torch.dtype, type)


def reads_only_its_batch(value: Any) -> bool:
    """Whether a transform is torchvision's through and through, and holds no tensor on a GPU."""
    if isinstance(value, torch.Tensor):
        return value.is_cpu
    if isinstance(value, (list, tuple, set, dict)):
        return all(map(reads_only_its_batch, value.values() if isinstance(value, dict) else value))
    module = (value if isinstance(value, types.FunctionType) else type(value)).__module__ or ""
    if module.startswith(("torchvision.transforms.", "torch.distributions.")) or type(value) is torch.nn.Sequential:
        return reads_only_its_batch(vars(value))
    return isinstance(value, _VALUES)


class SyncWatch:
    """A context for each call of one function. It warns, once, if an early call makes the host wait."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls = 0
        self._place = ""
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        self._calls += 1
        # With the mode on already, the user is looking for syncs too.
        if self._calls in _WATCHED_CALLS and not torch.cuda.get_sync_debug_mode():
            self._undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("always", f".*{_SYNC}")
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            warnings.showwarning = functools.partial(self._note, warnings.showwarning)
            torch.cuda.set_sync_debug_mode("warn")
            self._undo.callback(torch.cuda.set_sync_debug_mode, "default")

    def _note(self, show: Callable[..., None], message: Any, category: Any, file: str, line: int, *more: Any) -> None:
        if _SYNC not in str(message):
            show(message, category, file, line, *more)
            return
        places = [(frame.filename, frame.lineno) for frame in traceback.extract_stack()]
        inside = places[: places.index((file, line)) + 1] if (file, line) in places else []
        file, at = next((place for place in reversed(inside) if not place[0].startswith(_LIBRARIES)), (file, line))
        self._place = self._place or f"{file}:{at}"

    def __exit__(self, *_: object) -> None:
        self._undo.close()
        if self._place and self._calls in _WATCHED_CALLS:
            self._calls = _WATCHED_CALLS.stop
            warn(
                f"{self._name} makes the host wait for the GPU, at {self._place}, so next() waits for your whole "
                "queued step. Make its constants on the GPU once, beforehand, and leave out .item(), .cpu() and "
                "boolean indexing."
            )
