"""Datasets that are only columns, read by one gather a column instead of one call a row."""

from __future__ import annotations

import math
import mmap
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Subset,
    TensorDataset,
    default_collate,
    default_convert,
)

from .._machine import size_text
from ..datasets.arrays import ArrayDataset, Column, as_tensor, mapped_file, take

_CACHED_FILE_BYTES, _LONG_ROW_BYTES = 1 << 30, 1 << 16
_UPLOAD_BYTES = 64 << 20  # At a time, so that converting a column never doubles it in memory.


def inherits(dataset: Any, base: type) -> bool:
    """Whether the dataset reads its samples exactly as `base` does."""
    names = ("__getitem__", "__getitems__")
    return isinstance(dataset, base) and all(getattr(type(dataset), n, None) is getattr(base, n, None) for n in names)


def _columns_of(dataset: Any) -> list[Column] | None:
    if inherits(dataset, ArrayDataset):
        return dataset._columns
    if inherits(dataset, TensorDataset):
        plain = all(
            type(column) is torch.Tensor and column.layout == torch.strided and not column.requires_grad
            for column in dataset.tensors
        )
        return list(dataset.tensors) if plain and dataset.tensors else None
    return None


def is_table(dataset: Any) -> bool:
    while inherits(dataset, Subset):
        dataset = dataset.dataset
    return _columns_of(dataset) is not None


def reads_table(loader: DataLoader[Any]) -> bool:
    if loader.batch_sampler is None:
        return (
            loader.collate_fn is default_convert and type(loader.sampler) is BatchSampler and is_table(loader.dataset)
        )
    return loader.collate_fn is default_collate and is_table(loader.dataset)


def _checked(index: Any, size: int) -> torch.Tensor:
    """As a tensor within [0, size). On a GPU a bad index would end the process."""
    index = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
    if index.size and (index.ndim != 1 or index.dtype.kind not in "iu"):
        raise IndexError(f"a batch of indices must be a list of ints, not {index.dtype} of shape {index.shape}")
    if index.size and not -size <= index.min() <= index.max() < size:
        raise IndexError(f"index {max(index.min(), index.max(), key=abs)} is out of bounds for {size} rows")
    index = index.astype(np.int64)
    return torch.from_numpy(np.where(index < 0, index + size, index))


class Table:
    def __init__(self, dataset: Any) -> None:
        self._size = len(dataset)
        self._rows: torch.Tensor | None = None  # Of the columns, for a Subset.
        while inherits(dataset, Subset):
            rows = _checked(dataset.indices, len(dataset.dataset))
            self._rows = rows if self._rows is None else rows[self._rows]
            dataset = dataset.dataset
        columns = _columns_of(dataset) or []
        self._names = getattr(dataset, "_names", None) if isinstance(dataset, ArrayDataset) else None
        self._files = [file for file in map(mapped_file, columns) if file is not None]
        self._columns = [np.asarray(column) if isinstance(column, np.ndarray) else column for column in columns]
        self.row_bytes = sum(math.prod(column.shape[1:]) * column.dtype.itemsize for column in columns)
        self.bytes = self.row_bytes * len(columns[0])
        self._find_devices()

    def _find_devices(self) -> None:
        cpu = torch.device("cpu")
        self._devices = [column.device if isinstance(column, torch.Tensor) else cpu for column in self._columns]
        self._is_one_device = len(set(self._devices)) == 1
        self.device = self._devices[0] if self._is_one_device else cpu
        self.has_gpu_columns = any(device != cpu for device in self._devices)
        self.has_host_columns = cpu in self._devices
        if self._rows is not None:
            self._rows = self._rows.to(self.device)

    @property
    def is_mapped(self) -> bool:
        return bool(self._files)

    @property
    def is_on_disk(self) -> bool:
        """Mapped, and too large to expect in the page cache."""
        return any(file.nbytes > _CACHED_FILE_BYTES for file in self._files)

    def expect_random_reads(self) -> None:
        """Without this hint the kernel may read megabytes around each row."""
        if self.is_on_disk and self.row_bytes < _LONG_ROW_BYTES:
            for file in self._files:
                file.base.madvise(mmap.MADV_RANDOM)  # type: ignore[union-attr]

    def require_room(self, room: int, of_what: str) -> None:
        if self.bytes > room:
            raise ValueError(
                f"the arrays take {size_text(self.bytes)}, and {of_what} is {size_text(room)}. "
                "Leave cache= out to read them a batch at a time."
            )

    def move_to(self, device: torch.device) -> None:
        for at, column in enumerate(self._columns):
            if isinstance(column, torch.Tensor):
                self._columns[at] = column.to(device)
            elif device.type == "cuda" or mapped_file(column) is not None:
                moved = torch.empty(column.shape, dtype=as_tensor(np.array(column[:0])).dtype, device=device)
                step = max(1, _UPLOAD_BYTES // max(1, self.row_bytes))
                for first in range(0, len(column), step):
                    moved[first : first + step] = as_tensor(np.array(column[first : first + step]))
                self._columns[at] = moved
        self._files = []
        self._find_devices()

    def gather(self, index: Any, *, trusted: bool) -> Any:
        """A batch in new tensors. A `trusted` index is a tensor that we made ourselves."""
        index = _moved(
            index if trusted and isinstance(index, torch.Tensor) else _checked(index, self._size), self.device
        )
        if self._rows is not None:
            index = self._rows.index_select(0, index)
        if self._is_one_device:
            values = [take(column, index) for column in self._columns]
        else:
            values = [take(column, _moved(index, device)) for column, device in zip(self._columns, self._devices)]
        return dict(zip(self._names, values)) if self._names else values


def _moved(index: torch.Tensor, device: torch.device) -> torch.Tensor:
    if index.device == device:
        return index
    return index.pin_memory().to(device, non_blocking=True)  # From pageable memory the host would wait.


def split(group: Any, size: int) -> list[Any]:
    """The batches of a gather that read several."""
    # Unlike split(), this lets one batch be changed in place while autograd holds another.
    parts = zip(*(column.unsafe_split(size) for column in (group.values() if isinstance(group, dict) else group)))
    return [dict(zip(group, part)) for part in parts] if isinstance(group, dict) else list(map(list, parts))
