"""Notices that an object, or anything that it holds, has been edited.

Workers have copies of the dataset, and the device has copies of cached arrays. A snapshot says when
such a copy is out of date. It errs towards "edited", which only costs time. What it cannot see:
module globals, files, anything past the first _MOST_OBJECTS, and a NumPy array of over _WHOLE_BYTES
that changes only between the bytes that are sampled.
"""

from __future__ import annotations

import ctypes
import gc
import logging
import mmap
import operator
import random
import types
import zlib
from collections import deque
from collections.abc import Callable
from multiprocessing.managers import BaseProxy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from ._torch_private import edit_count

_MOST_OBJECTS = 5000
_LONG = 100  # In a container of this many, a few items stand for the kind of all.
_WHOLE_BYTES, _SAMPLED_VALUES = 16 << 20, 1 << 16

_VALUES = (str, bytes, int, float, type(None), np.generic, range)
_OPAQUE = (type, types.ModuleType, types.BuiltinFunctionType, types.FrameType, logging.Logger, DataLoader)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_C_DATA: Any = ctypes.Array.__base__  # What multiprocessing.Value and Array hold.


class _Seen(NamedTuple):
    value: Any
    look: Callable[[Any], list[Any]]
    looked: list[Any]

    def is_edited(self) -> bool:
        now = self.look(self.value)
        if len(now) != len(self.looked):
            return True
        return not all(map(operator.is_, now, self.looked)) and not all(map(_is_same, now, self.looked))


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, _VALUES) and bool(one == other))


def _parts(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):  # Its globals would lead everywhere.
        return [*(value.__closure__ or ()), *(value.__defaults__ or ())]
    if isinstance(value, dict):
        return [*dict.keys(value), *dict.values(value)]
    getattr(value, "__dict__", None)  # Python makes it on first use, which would look like an edit.
    return gc.get_referents(value)


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def _look_at_array(array: np.ndarray) -> list[Any]:
    if _is_mapped(array):  # Reading it would go to the disk.
        return [*array.shape]
    values = array if array.nbytes <= _WHOLE_BYTES else array.flat[:: array.size // _SAMPLED_VALUES | 1]
    return [*array.shape, zlib.crc32(values.tobytes())]


def _look_at_tensor(tensor: torch.Tensor) -> list[Any]:
    """torch counts edits, but not those made through NumPy or by another process."""
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested or tensor.nbytes > _WHOLE_BYTES:
        return [edit_count(tensor)]
    try:
        return [edit_count(tensor), *_look_at_array(tensor.detach().numpy())]
    except (TypeError, RuntimeError):  # A dtype or a subclass that NumPy cannot show.
        return [edit_count(tensor)]


def _look_at_c_data(data: Any) -> list[Any]:
    return _look_at_array(np.frombuffer(data, np.uint8))


class Snapshot:
    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self._ignored: set[int] = set()
        self._walk()

    def _walk(self) -> None:
        self.has_own_generator = False
        self.has_remote_state = False  # In a multiprocessing manager, where we cannot look.
        self._private: list[_Seen] = []
        self._shared: list[_Seen] = []
        queue, visited = deque(self._roots), set[int]()
        while queue and len(visited) < _MOST_OBJECTS:
            value = queue.popleft()
            if id(value) not in visited:
                visited.add(id(value))
                parts = self._visit(value)
                if len(parts) < _LONG or not all(map(_is_constant, parts[:: len(parts) // 16])):
                    queue.extend(part for part in parts[: max(_MOST_OBJECTS - len(queue), 0)] if not _is_constant(part))
        self.has_shared_memory = bool(self._shared) or self.has_remote_state

    def _visit(self, value: Any) -> list[Any]:
        """Notes the value, and returns what it holds."""
        seen = self._private
        look: Callable[[Any], list[Any]] = _parts
        if isinstance(value, torch.Tensor):
            is_shared = value.is_cpu and value.layout == torch.strided and value.is_shared()
            seen, look = self._shared if is_shared else seen, _look_at_tensor
        elif isinstance(value, np.ndarray):
            look = _look_at_array
        elif isinstance(value, _C_DATA):
            seen, look = self._shared, _look_at_c_data
        elif isinstance(value, (*_GENERATORS, BaseProxy)):
            self.has_own_generator |= isinstance(value, _GENERATORS)
            self.has_remote_state |= isinstance(value, BaseProxy)
            return []
        looked = look(value)
        seen.append(_Seen(value, look, looked))
        if type(value).__module__.startswith("albumentations."):  # seed= does reach these generators.
            settings = getattr(value, "__dict__", {})
            seen.append(_Seen(settings, _parts, _parts(settings)))
            return [part for part in settings.values() if not isinstance(part, _GENERATORS)]
        return looked if look is _parts else []

    def is_edited(self) -> bool:
        watched = (seen for seen in self._shared if id(seen.value) not in self._ignored)
        return any(seen.is_edited() for seen in (*self._private, *watched))

    def accept_edits(self) -> None:
        self._walk()

    def watch_shared_memory(self) -> None:
        """All of it, as it is now."""
        self._ignored.clear()
        self._shared = [seen._replace(looked=seen.look(seen.value)) for seen in self._shared]

    def ignore_what_workers_write(self) -> None:
        """Shared memory that has changed in mid-epoch, such as a counter or a cache, is not the user's setting."""
        self._ignored |= {id(seen.value) for seen in self._shared if seen.is_edited()}


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return isinstance(value, (*_VALUES, *_OPAQUE))
