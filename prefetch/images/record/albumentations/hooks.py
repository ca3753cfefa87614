"""What is hooked in albumentations, and in OpenCV, with which its users read their files."""

from __future__ import annotations

import tempfile
import time
from typing import Any

import numpy as np

from ...._patching import Hook, Original
from ...model.shortcut import Shortcut
from ...sources.jpeg import sample_jpeg
from ..recorder import Recorder
from .compose import compose

_OUR_DECODER = Shortcut("OpenCV decodes")
_BGR, _RGB = 1, 256  # IMREAD_COLOR and IMREAD_COLOR_RGB.


def _decoding_fault(recorder: Recorder, imread: Original, flags: int) -> str:
    """It may have been built with another JPEG library."""
    with tempfile.NamedTemporaryFile(suffix=".jpg") as file:
        file.write(sample_jpeg())
        file.flush()
        ours: Any = recorder.files.as_array(file.name, blue_first=flags == _BGR)
        return (
            ""
            if np.array_equal(ours, imread(file.name, flags))
            else "OpenCV's JPEG decoder gives other pixels than Pillow's"
        )


def _by_our_decoder(
    recorder: Recorder, imread: Original, path: Any, flags: Any = _BGR, *others: Any, **named: Any
) -> np.ndarray | None:
    """Even for a whole image it is the quicker."""
    if others or named or type(flags) is not int or flags not in (_BGR, _RGB) or not isinstance(path, str):
        return None
    if not path.lower().endswith((".jpg", ".jpeg")) or not _OUR_DECODER.is_on:
        return None
    array = recorder.files.as_array(path, blue_first=flags == _BGR)
    is_right = array is not None and _OUR_DECODER.allows(flags, lambda: _decoding_fault(recorder, imread, flags))
    return array if is_right else None


def _imread(recorder: Recorder, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    def read() -> Any:
        if (array := _by_our_decoder(recorder, original, *args, **kwargs)) is not None:
            return array
        started = time.perf_counter()
        array = original(*args, **kwargs)
        recorder.stats.add_decoding("opencv", started)
        return array

    cache = recorder.files.cache
    return read() if cache is None else cache.imread(read, args[0], [*args[1:], *kwargs.values()])


WATCHING = [Hook("cv2", "imread", _imread), Hook("albumentations.core.composition", "Compose.__call__", compose)]
