"""The package's exception, and its warnings."""

from __future__ import annotations

import errno
import functools
import os
import sys
import threading
import warnings
from types import FrameType, TracebackType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep


class ImageDecodeError(OSError):
    """An image file could not be read. The message names the file.

    It is also an instance of whatever Pillow raised, so existing `except` clauses still match.
    """

    __module__ = "prefetch"
    _original: type[Exception] = OSError
    _message: str | None = None

    def __str__(self) -> str:
        return super().__str__() if self._message is None else self._message

    def __reduce__(self) -> tuple[Any, ...]:
        return decode_error, (self._original, str(self), fields_of(self))


@functools.cache
def _joined_with(original: type[Exception]) -> type[ImageDecodeError]:
    if issubclass(ImageDecodeError, original):
        return ImageDecodeError
    members = {"_original": original, "__module__": "prefetch", "__init__": OSError.__init__}
    return type("ImageDecodeError", (ImageDecodeError, original), members)


def fields_of(error: BaseException) -> dict[str, Any]:
    """What an `except` clause may read, but for `args`."""
    built_in = ("errno", "strerror", "filename", "filename2") if isinstance(error, OSError) else ()
    return {**vars(error), **{name: getattr(error, name) for name in built_in if getattr(error, name) is not None}}


def decode_error(original: Any, message: str, fields: dict[str, Any] | None = None) -> ImageDecodeError:
    error = _joined_with(original)(message)
    for name, value in {**(fields or {}), "_message": message}.items():
        setattr(error, name, value)
    return error


def about_file(error: Exception, message: str) -> Exception:
    """An error of the same type and with the same fields, whose message is this one."""
    try:
        return decode_error(type(error), message, fields_of(error)).with_traceback(error.__traceback__)
    except TypeError:  # Some types cannot also be an OSError, such as the SyntaxError for a broken PNG.
        error.args = (message, *error.args[1:])
        if isinstance(error, SyntaxError):
            error.msg = message
        return error


def is_out_of_resources(error: BaseException) -> bool:
    """Whether the system ran out of memory or descriptors, for which no sample is to blame."""
    codes = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in codes)


def without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    """Those at the inner end stay, since the fault may then be ours."""
    entries: list[TracebackType] = []
    while trace is not None:
        entries.append(trace)
        trace = trace.tb_next
    has_others = False
    for entry in reversed(entries):
        is_ours = entry.tb_frame.f_code.co_filename.startswith(_PACKAGE)
        has_others = has_others or not is_ours
        if not (is_ours and has_others):
            trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace


class _Diverted(threading.local):
    notes: dict[str, None] | None = None  # If set, this thread's warnings become its keys, and nobody is warned.


diverted = _Diverted()


def warn(message: str) -> None:
    """Warn at the user's own line."""
    if diverted.notes is not None:
        diverted.notes[message] = None
        return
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
