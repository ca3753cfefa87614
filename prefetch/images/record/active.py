"""The recorder of the batch that this thread is reading, if any."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .recorder import Recorder


class _Active(threading.local):
    recorder: Recorder | None = None


state = _Active()


class Suspended:
    """A context in which this thread gets the libraries' own functions."""

    def __enter__(self) -> None:
        self._recorder, state.recorder = state.recorder, None

    def __exit__(self, *_: object) -> None:
        state.recorder = self._recorder
