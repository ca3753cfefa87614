"""Takes the tensors out of a batch of any structure, and puts others back in their place.

pickle does the walking, since whatever crosses from a worker has to suit it anyway. That covers
dataclasses, dict subclasses, BatchEncoding and graph batches without knowing any of them.
"""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from .._native import core
from .._tensors import LARGEST_SPREAD

Rebuild = Callable[[list[Any]], Any]

_ATOMS = {str, bytes, int, float, bool, type(None)}


def _tensor(place: int) -> Any:
    """In a pickle, the batch's tensor at this place. The unpickler below never calls it."""


def _kept(place: int) -> Any:
    """Likewise for an object that stays in this process as it is."""


def _packed_sequence(data: torch.Tensor, sizes: list[int], *orders: Any) -> PackedSequence:
    return PackedSequence(data, torch.tensor(sizes, device="cpu"), *orders)  # The sizes stay on the CPU.


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, tensors: list[Any], kept: list[Any] | None) -> None:
        # Between processes torch uses the default protocol, which decides an array's strides and writability.
        super().__init__(file, None if kept is None else pickle.HIGHEST_PROTOCOL)
        self._tensors = tensors
        self._kept = kept

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self._tensors.append(value)
            return _tensor, (len(self._tensors) - 1,)
        if type(value) is PackedSequence:
            return _packed_sequence, (value.data, value.batch_sizes.tolist(), *value[2:])
        if self._kept is None or value is _tensor or value is _kept or _has_parts(value):
            return NotImplemented
        self._kept.append(value)
        return _kept, (len(self._kept) - 1,)


def _has_parts(value: Any) -> bool:
    if isinstance(value, (type, types.FunctionType, types.ModuleType, np.ndarray, torch.nn.Module)):
        return False
    try:
        value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except Exception:  # A lock, an open file or the like.
        return False
    return True


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: list[Any], kept: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._places = {"_tensor": tensors.__getitem__, "_kept": kept.__getitem__}

    def find_class(self, module: str, name: str) -> Any:
        return self._places[name] if module == __name__ and name in self._places else super().find_class(module, name)


def dumps(batch: Any) -> tuple[list[torch.Tensor], bytes]:
    """For another process: the tensors, and the rest as bytes."""
    if type(batch) is list and len({id(item) for item in batch if isinstance(item, torch.Tensor)}) == len(batch):
        return list(batch), b""
    file, tensors = io.BytesIO(), list[torch.Tensor]()
    _Pickler(file, tensors, None).dump(batch)
    return tensors, file.getvalue()


def loads(data: bytes, tensors: list[Any]) -> Any:
    return _Unpickler(data, tensors, []).load() if data else list(tensors)


def flatten(batch: Any, *, detached: bool = False, waits: bool = True) -> tuple[list[Any], Rebuild]:
    """For this process, where a batch need not be picklable.

    If it is `detached`, what is rebuilt has today's values, whatever the batch's maker does to its own objects.
    Numbers and text need no copy for that unless the batch `waits` while the next one is made.
    """
    if type(batch) is list and all(isinstance(item, torch.Tensor) for item in batch):
        return list(batch), list
    tensors: list[Any] = []
    return tensors, _plan(batch, tensors, detached, detached and waits)


def _copy_of(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    copy = value.copy(order="K")
    if copy.strides != value.strides and type(value) is np.ndarray and value.size and not value.dtype.hasobject:
        reaches = [(size - 1) * step for size, step in zip(value.shape, value.strides)]
        if (span := sum(map(abs, reaches)) + value.itemsize) <= LARGEST_SPREAD:
            first = -sum(reach for reach in reaches if reach < 0)
            copy = np.ndarray(value.shape, value.dtype, np.empty(span, np.uint8), first, value.strides)
            copy[...] = value
    copy.flags.writeable = value.flags.writeable
    return copy


def _is_flat(value: Any) -> bool:
    return type(value) is not dict and set(map(type, value)) <= _ATOMS


_is_plain_data = core().is_plain_data if core() else _is_flat


def _copy_of_data(value: Any) -> Any:
    return type(value)(value) if _is_flat(value) else pickle.loads(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))


def _pickled(value: Any, tensors: list[Any]) -> tuple[bytes, list[Any]]:
    file, kept = io.BytesIO(), list[Any]()
    _Pickler(file, tensors, kept).dump(value)
    return file.getvalue(), kept


def _plan(value: Any, tensors: list[Any], detached: bool, copies_data: bool) -> Rebuild:
    kind = type(value)
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        place = len(tensors) - 1
        return lambda new: new[place]
    if kind in (list, tuple, dict) and _is_plain_data(value):
        copy = _copy_of_data(value) if copies_data else value
        return lambda new: copy
    if kind in (list, tuple):
        items = [_plan(item, tensors, detached, copies_data) for item in value]
        return lambda new: kind([item(new) for item in items])
    if kind is dict:
        entries = [(key, _plan(item, tensors, detached, copies_data)) for key, item in value.items()]
        return lambda new: {key: item(new) for key, item in entries}
    if kind in _ATOMS or isinstance(value, np.ndarray):
        value = _copy_of(value) if detached else value
        return lambda new: value
    before = len(tensors)
    data, kept = _pickled(value, tensors)
    kept = list(map(_copy_of, kept)) if detached else kept
    if len(tensors) > before or (detached and any(isinstance(part, np.ndarray) for part in kept)):
        return lambda new: _Unpickler(data, new, kept).load()
    # An object without tensors is delivered itself, unless it has changed by then.
    return lambda new: _Unpickler(data, new, kept).load() if detached and _pickled(value, [])[0] != data else value
