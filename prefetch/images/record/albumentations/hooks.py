"""What is hooked in albumentations, and in OpenCV, with which its users read their files."""

from __future__ import annotations

import time
from typing import Any

from ...._patching import Hook, Original
from ..recorder import Recorder
from .compose import compose


def _imread(recorder: Recorder, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    def read() -> Any:
        started = time.perf_counter()
        array = original(*args, **kwargs)
        recorder.stats.add_decoding("opencv", started)
        return array

    cache = recorder.files.cache
    return read() if cache is None else cache.imread(read, args[0], [*args[1:], *kwargs.values()])


WATCHING = [Hook("cv2", "imread", _imread), Hook("albumentations.core.composition", "Compose.__call__", compose)]
