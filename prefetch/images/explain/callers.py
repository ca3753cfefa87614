"""Reads the call stack, to say which transform is running and which line of the user's asked for pixels."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import NamedTuple

import numpy as np
import PIL
import torch
import torchvision

from ... import _patching, _stand_ins


def _folder(module: ModuleType) -> str:
    return os.path.dirname(module.__file__ or "") + os.sep


_IMAGES = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(_IMAGES)) + os.sep
_HOOKS = (_IMAGES, _patching.__file__, _stand_ins.__file__)
_PILLOW = _folder(PIL)
_LIBRARIES = (_PILLOW, _folder(torch), _folder(torchvision), _folder(np))
_STANDARD = _folder(os)
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_AS_WRITTEN = {"__array_interface__": "np.array", "__array__": "np.array", "__getstate__": "pickle"}
_DEEPEST_TRANSFORM = 32  # Frames between a transform's own method and the operation that it calls.


def _frames() -> Iterator[FrameType]:
    """From the innermost out to the reader that called the dataset, without the hooks' own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_HOOKS):
            if file.startswith(_PACKAGE):
                return
            yield frame
        frame = frame.f_back


def running_transform() -> object:
    """The innermost callable object on the stack, or None."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_DEEPEST_TRANSFORM):
        if frame is None:
            break
        code = frame.f_code
        if code.co_name in ("forward", "__call__") and code.co_argcount:
            if not code.co_filename.startswith(_PACKAGE):
                return frame.f_locals.get(code.co_varnames[0])
        elif code.co_name in ("__getitem__", "__getitems__", "__iter__"):
            break
        frame = frame.f_back
    return None


class Caller(NamedTuple):
    text: str  # Such as "np.array at train.py:31".
    is_users: bool  # If not, the call is a library's, and the user cannot edit it.


def caller_of(operation: str) -> Caller:
    """`operation` is what was called, if the stack does not show it."""
    place, is_users = "", False
    for frame in _frames():
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if file.startswith(_PILLOW):
            operation = type(frame.f_locals.get("self")).__name__ if name == "__init__" else name
        is_users = (installed := _INSTALLED.match(file)) is None
        if not file.startswith(_LIBRARIES) and not (is_users and file.startswith(_STANDARD)):
            place = f" at {file[installed.end() :] if installed else file}:{frame.f_lineno}"
            break
    return Caller(_AS_WRITTEN.get(operation, operation) + place, is_users and bool(place))
