"""What is hooked in albumentations, and in OpenCV, with which its users read their files."""

from __future__ import annotations

import sys
import time
from typing import Any

import numpy as np

from .... import _opens
from ...._patching import Hook, Original
from ...model.shortcut import Shortcut
from ...sources.jpeg import sample_jpeg
from ..recorder import Recorder
from .compose import compose

_OUR_DECODER = Shortcut("OpenCV decodes")
_BGR = 1  # IMREAD_COLOR.
_JPEG = b"\xff\xd8"


def _decoding_fault(recorder: Recorder, flags: int) -> str:
    """It may have been built with another JPEG library."""
    data = sample_jpeg()
    ours: Any = recorder.files.as_array(data, blue_first=flags == _BGR)
    theirs = sys.modules["cv2"].imdecode(np.frombuffer(data, np.uint8), flags)
    return "" if np.array_equal(ours, theirs) else "OpenCV's JPEG decoder gives other pixels than Pillow's"


def _takes(flags: Any = _BGR, *others: Any, **named: Any) -> bool:
    """Whether our decoder can do for these arguments. Even for a whole image it is the quicker."""
    in_colour = _BGR, getattr(sys.modules["cv2"], "IMREAD_COLOR_RGB", _BGR)
    return not (others or named) and type(flags) is int and flags in in_colour and _OUR_DECODER.is_on


def _by_our_decoder(recorder: Recorder, data: bytes, flags: int = _BGR) -> np.ndarray | None:
    array = recorder.files.as_array(data, blue_first=flags == _BGR)
    is_right = array is not None and _OUR_DECODER.allows(flags, lambda: _decoding_fault(recorder, flags))
    return array if is_right else None


def _decoded(recorder: Recorder, original: Original, data: bytes, args: Any, kwargs: Any) -> Any:
    if data and (array := _by_our_decoder(recorder, data, *args[1:], **kwargs)) is not None:
        return array
    started = time.perf_counter()
    array = original(*args, **kwargs)
    recorder.stats.add_decoding("opencv", started)
    return array


def _imdecode(recorder: Recorder, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """The cache leaves it alone, since augmentations such as ImageCompression call it on bytes that never come back."""
    encoded, can_cache = args[0], recorder.stats.can_cache
    is_file = type(encoded) is np.ndarray and encoded.dtype == np.uint8 and encoded.ndim == 1
    has_flags = len(args) + len(kwargs) == 2
    is_ours = is_file and has_flags and _takes(*args[1:], **kwargs) and recorder.files.may_decode
    data = encoded.tobytes() if is_ours and encoded[:2].tobytes() == _JPEG else b""
    array = _decoded(recorder, original, data, args, kwargs)
    recorder.stats.can_cache = can_cache
    return array


def _imread(recorder: Recorder, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    def read() -> Any:
        path = args[0]
        is_ours = isinstance(path, str) and path.lower().endswith((".jpg", ".jpeg")) and _takes(*args[1:], **kwargs)
        return _decoded(recorder, original, recorder.files.read_whole(path) if is_ours else b"", args, kwargs)

    _opens.note(args[0])
    cache = recorder.files.cache
    return read() if cache is None else cache.arrays.imread(read, *args, **kwargs)


WATCHING = [
    Hook("cv2", "imread", _imread, first="filename"),
    Hook("cv2", "imdecode", _imdecode, first="buf"),
    Hook("albumentations.core.composition", "Compose.__call__", compose),
]
