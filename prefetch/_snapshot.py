"""Notices that an object, or anything that it holds, has been edited.

Workers have copies of the dataset, and the device has copies of cached arrays. A snapshot says when such a copy is out
of date. It errs towards "edited", which only costs time, and says if there was anything that it could not look at. It
knows nothing of the files that a dataset opens, the environment, or the globals of installed libraries.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import heapq
import io
import itertools
import mmap
import operator
import os
import pickle
import random
import zlib
from collections.abc import Callable
from multiprocessing.managers import BaseProxy
from typing import Any, NamedTuple

import numpy as np
import torch

from ._machine import size_text
from ._parts import VALUES, are_constants, hides_state, is_constant, is_the_scripts, parts_of
from ._torch_private import edit_count
from .datasets.arrays import mapped_file

_MOST_OBJECTS = 10_000
_WHOLE_BYTES, _SAMPLED_VALUES = 16 << 20, 1 << 16
_MOST_BYTES = 64 << 20  # Of all arrays together. Checking more takes longer than starting workers does.

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_GLOBAL_GENERATORS = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
_C_DATA: Any = ctypes.Array.__base__  # What multiprocessing.Value and Array hold.


class _Seen(NamedTuple):
    value: Any
    look: Callable[[Any], list[Any]]
    looked: list[Any]

    def is_edited(self) -> bool:
        try:
            now = self.look(self.value)
        except Exception:
            return True
        if len(now) != len(self.looked):
            return True
        return not all(map(operator.is_, now, self.looked)) and not all(map(_is_same, now, self.looked))


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, VALUES) and bool(one == other))


def _is_mapped(values: Any) -> bool:
    """Of a file that the workers see too, which they do not after a write to a private copy."""
    if getattr(values, "mode", None) == "c":
        return False
    while isinstance(values, np.ndarray):
        values = values.base
    return isinstance(values, mmap.mmap)


def _look_at_array(values: np.ndarray) -> list[Any]:
    return [*values.shape] if _is_mapped(values) else _look_at_values(values)  # Reading a map would go to the disk.


def _look_at_values(values: np.ndarray) -> list[Any]:
    some = values if values.nbytes <= _WHOLE_BYTES else values.flat[:: values.size // _SAMPLED_VALUES | 1]
    return [*values.shape, zlib.crc32(some.tobytes())]


def _look_at_file(values: np.ndarray) -> list[Any]:
    """For a map. Its file's time alone would not do, since a write to a page that is dirty already leaves that."""
    file: Any = mapped_file(values)
    changed = None
    with contextlib.suppress(AttributeError, OSError, TypeError):  # It may have no file, or none any more.
        changed = os.stat(file.filename).st_mtime_ns
    return [changed, *_look_at_values(values)]


def _look_at_tensor(tensor: torch.Tensor) -> list[Any]:
    """torch counts edits, but not those made through NumPy or by another process."""
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested or tensor.nbytes > _WHOLE_BYTES:
        return [edit_count(tensor)]
    try:
        return [edit_count(tensor), *_look_at_array(np.from_dlpack(tensor.detach()))]  # numpy() would forbid resize_().
    except (BufferError, TypeError, RuntimeError):  # A dtype or a subclass that NumPy cannot show.
        return [edit_count(tensor)]


def _look_at_buffer(data: Any) -> list[Any]:
    return _look_at_array(np.frombuffer(data.getvalue() if isinstance(data, io.BytesIO) else data, np.uint8))


def _look_at_generator(generator: Any) -> list[Any]:
    return [
        generator.get_state().numpy().tobytes() if isinstance(generator, torch.Generator) else pickle.dumps(generator)
    ]


def _bytes_in(value: Any) -> int:
    """Those that a checksum would go through, and that no other process shares."""
    if isinstance(value, torch.Tensor):
        is_dense = value.is_cpu and value.layout == torch.strided and not value.is_nested
        return value.nbytes if is_dense and not value.is_shared() else 0
    if isinstance(value, np.ndarray):
        return 0 if _is_mapped(value) else value.nbytes
    if isinstance(value, io.BytesIO):
        return len(value.getvalue())
    return memoryview(value).nbytes if isinstance(value, (bytearray, array.array)) else 0


class Snapshot:
    def __init__(self, *roots: Any, most_bytes: float = _MOST_BYTES, copies_maps: bool = False) -> None:
        """Workers share a memory map's file. With `copies_maps`, an edit to that puts a copy out of date too."""
        self._roots, self._most_bytes, self._copies_maps = roots, most_bytes, copies_maps
        self._ignored: set[int] = set()
        self._walk()

    def _walk(self) -> None:
        self.has_own_generator = False
        self.has_remote_state = False  # In a multiprocessing manager, where we cannot look.
        self.unseen = ""  # What could be edited without our noticing, if anything.
        self._bytes = 0
        self._private: list[_Seen] = []
        self._shared: list[_Seen] = []
        # What lies in a long container comes last, so that it cannot crowd the transforms out.
        order, visited, is_cut = itertools.count(), set[int](), False
        queue = [(1, next(order), root) for root in self._roots]
        while queue and len(visited) < _MOST_OBJECTS:
            among, _, value = heapq.heappop(queue)
            if id(value) not in visited:
                visited.add(id(value))
                try:
                    parts = self._visit(value)
                    held = [] if are_constants(parts) else itertools.filterfalse(is_constant, parts)
                    for number, part in enumerate(itertools.islice(held, _MOST_OBJECTS + 1)):
                        heapq.heappush(queue, (max(among, len(parts)), next(order), part))
                        is_cut |= number == _MOST_OBJECTS
                except Exception:  # A proxy of a dead object, a lazy module's parameter or the like.
                    self.unseen = f"a {type(value).__name__} that cannot be looked into"
        if queue or is_cut:
            self.unseen = f"over {_MOST_OBJECTS:,} objects"
        self.has_shared_memory = bool(self._shared) or self.has_remote_state

    def _visit(self, value: Any) -> list[Any]:
        """Notes the value, and returns what it holds."""
        seen = self._private
        kind: Any = type(value)
        parts: list[Any] | None = None  # Those to visit, if they are not all that `look` gives.
        look: Callable[[Any], list[Any]] = parts_of
        size = _bytes_in(value)
        self._bytes += min(size, _WHOLE_BYTES)
        if size > _WHOLE_BYTES:
            self.unseen = f"an array of {size_text(size)}"
        elif size and self._bytes > self._most_bytes:
            self.unseen = f"over {size_text(self._most_bytes)} of arrays"
            return []
        if isinstance(value, torch.Tensor):
            is_shared = value.is_cpu and value.layout == torch.strided and value.is_shared()
            seen, look, parts = self._shared if is_shared else seen, _look_at_tensor, []
        elif isinstance(value, np.ndarray):
            look = _look_at_file if self._copies_maps and _is_mapped(value) else _look_at_array
            parts = value.ravel().tolist() if value.dtype.hasobject else []
            parts += [value.mask] if isinstance(value, np.ma.MaskedArray) else []
        elif isinstance(value, (_C_DATA, bytearray, array.array, io.BytesIO)):
            seen, look, parts = self._shared if isinstance(value, _C_DATA) else seen, _look_at_buffer, []
        elif isinstance(value, BaseProxy) or any(value is shared for shared in _GLOBAL_GENERATORS):
            self.has_remote_state |= isinstance(value, BaseProxy)
            return []
        elif isinstance(value, _GENERATORS):
            self.has_own_generator, look, parts = True, _look_at_generator, []
        elif isinstance(value, type):
            parts = None if is_the_scripts(value.__module__) else list(value.__bases__)
        elif hides_state(kind):
            self.unseen = f"a {kind.__name__}"
        looked = look(value)
        seen.append(_Seen(value, look, looked))
        if parts is None and kind.__module__.startswith("albumentations."):  # seed= does reach these generators.
            settings = getattr(value, "__dict__", {})
            seen.append(_Seen(settings, parts_of, parts_of(settings)))
            return [part for part in settings.values() if not isinstance(part, _GENERATORS)]
        return looked if parts is None else parts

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
