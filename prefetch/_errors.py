"""The package's exception, and its warnings."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from types import FrameType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep


class ImageDecodeError(OSError):
    """An image file could not be read. The message names the file.

    It is also an instance of whatever Pillow raised, so existing `except` clauses still match.
    """

    __module__ = "prefetch"
    _original: type[Exception] = OSError

    def __reduce__(self) -> tuple[Any, ...]:
        return decode_error, (self._original, str(self))


@functools.cache
def _joined_with(original: type[Exception]) -> type[ImageDecodeError]:
    if issubclass(ImageDecodeError, original):
        return ImageDecodeError
    members = {"_original": original, "__module__": "prefetch"}
    return type("ImageDecodeError", (ImageDecodeError, original), members)


def decode_error(original: Any, message: str) -> ImageDecodeError:
    return _joined_with(original)(message)


def warn(message: str) -> None:
    """Warn at the user's own line."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"cuda-prefetch: {message}", stacklevel=level)


class WarnOnce:
    """Gives at most one warning per topic."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)
