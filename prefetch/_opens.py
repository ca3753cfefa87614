"""Which files a dataset reads. csrc/opens.h sees those that Python opens, and our hooks note the others."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from ._native import core

_CODE, _SYSTEM = (".py", ".pyc"), ("/proc/", "/sys/")

_core = core()
note: Callable[[Any], None] = _core.note_open if _core else lambda _: None


def absolute(path: Any) -> bytes:
    name = os.fsencode(path)
    return name if name.startswith(b"/") else os.path.join(os.getcwdb(), name)


def start() -> list[Any]:
    """Gives the list to which this thread's opens are added, until stop()."""
    opened: list[Any] = []
    _core.note_opens_in(opened)
    return opened


def stop(opened: list[Any]) -> list[str]:
    """Gives them as absolute paths, each once."""
    _core.note_opens_in(None)
    with contextlib.suppress(OSError):  # The working directory may be gone.
        names = (os.fsdecode(absolute(path)) for path in opened if isinstance(path, (str, bytes, PurePath)))
        return [*dict.fromkeys(name for name in names if not name.endswith(_CODE) and not name.startswith(_SYSTEM))]
    return []
