"""The recorder of the fetch that this thread is running, if any."""

from __future__ import annotations

import threading
from typing import Any


class _Active(threading.local):
    recorder: Any = None
    load: Any = None  # path -> image, for torchvision's default image loader
    stack: Any = None  # tensors -> tensor or None, for default_collate


state = _Active()


def recorder() -> Any:
    return state.recorder
