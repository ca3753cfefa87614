"""What is hooked in albumentations, and in OpenCV, with which its users read their files."""

from __future__ import annotations

import sys
import time
from typing import Any

import numpy as np

from ...._patching import Hook, Original
from ...model.shortcut import Shortcut
from ...sources.jpeg import sample_jpeg
from ..recorder import Recorder
from .compose import compose

_OUR_DECODER = Shortcut("OpenCV decodes")
_BGR = 1  # IMREAD_COLOR.


def _decoding_fault(recorder: Recorder, flags: int) -> str:
    """It may have been built with another JPEG library."""
    data = sample_jpeg()
    ours: Any = recorder.files.as_array(data, blue_first=flags == _BGR)
    theirs = sys.modules["cv2"].imdecode(np.frombuffer(data, np.uint8), flags)
    return "" if np.array_equal(ours, theirs) else "OpenCV's JPEG decoder gives other pixels than Pillow's"


def _by_our_decoder(recorder: Recorder, path: Any, flags: Any = _BGR, *others: Any, **named: Any) -> np.ndarray | None:
    """Even for a whole image it is the quicker."""
    if others or named or type(flags) is not int or not isinstance(path, str):
        return None
    if flags not in (_BGR, getattr(sys.modules["cv2"], "IMREAD_COLOR_RGB", _BGR)):
        return None
    if not path.lower().endswith((".jpg", ".jpeg")) or not _OUR_DECODER.is_on:
        return None
    array = recorder.files.as_array(recorder.files.read_whole(path), blue_first=flags == _BGR)
    is_right = array is not None and _OUR_DECODER.allows(flags, lambda: _decoding_fault(recorder, flags))
    return array if is_right else None


def _imread(recorder: Recorder, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    def read() -> Any:
        if (array := _by_our_decoder(recorder, *args, **kwargs)) is not None:
            return array
        started = time.perf_counter()
        array = original(*args, **kwargs)
        recorder.stats.add_decoding("opencv", started)
        return array

    cache = recorder.files.cache
    return read() if cache is None else cache.imread(read, args[0], [*args[1:], *kwargs.values()])


WATCHING = [Hook("cv2", "imread", _imread), Hook("albumentations.core.composition", "Compose.__call__", compose)]
