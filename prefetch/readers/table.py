"""Datasets that are only columns, read by one gather a column instead of one call a row."""

from __future__ import annotations

import math
import mmap
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    Subset,
    TensorDataset,
)

from .._machine import size_text
from ..datasets.arrays import ArrayDataset, Column, as_tensor, mapped_file, take
from ..datasets.known import inherits

_CACHED_FILE_BYTES, _LONG_ROW_BYTES = 1 << 30, 1 << 16
_UPLOAD_BYTES = 64 << 20  # At a time, so that converting a column never doubles it in memory.


def columns_of(dataset: Any) -> list[Column]:
    """The columns under any Subsets, or none if the dataset is not only columns."""
    while inherits(dataset, Subset):
        dataset = dataset.dataset
    if inherits(dataset, ArrayDataset):
        return list(dataset._columns)
    if inherits(dataset, TensorDataset) and all(map(_is_plain_column, dataset.tensors)):
        return list(dataset.tensors)
    return []


def _is_plain_column(column: Any) -> bool:
    is_dense = type(column) is torch.Tensor and column.layout == torch.strided
    return is_dense and not (column.requires_grad or column.is_nested or column.is_quantized)


def _as_rows(index: Any, size: int) -> torch.Tensor | None:
    """As a tensor within [0, size), or None if it is anything but a flat list of such ints."""
    if not isinstance(index, (list, tuple, range, np.ndarray, torch.Tensor)):
        return None
    try:
        rows = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
    except (TypeError, ValueError):
        return None
    # torch reads uint8 as a mask. On a GPU, an index out of range would end the process.
    if rows.ndim != 1 or rows.dtype.kind != "i" or not rows.size or not -size <= rows.min() <= rows.max() < size:
        return None
    rows = rows.astype(np.int64)
    return torch.from_numpy(np.where(rows < 0, rows + size, rows))


def has_plain_subsets(dataset: Any) -> bool:
    while inherits(dataset, Subset):
        if _as_rows(dataset.indices, len(dataset.dataset)) is None:
            return False
        dataset = dataset.dataset
    return True


class Table:
    def __init__(self, dataset: Any) -> None:
        columns = columns_of(dataset)
        self._files = [file for file in map(mapped_file, columns) if file is not None]
        self._columns = [np.asarray(column) if isinstance(column, np.ndarray) else column for column in columns]
        self.row_bytes = sum(math.prod(column.shape[1:]) * column.dtype.itemsize for column in columns)
        self.bytes = self.row_bytes * len(columns[0])
        self._rows: torch.Tensor | None = None  # Of the columns, for a Subset.
        self._find_devices()
        self.select(dataset)

    def select(self, dataset: Any) -> None:
        """Read these columns as this dataset does, which may be through Subsets."""
        self._size, rows = len(dataset), None
        while inherits(dataset, Subset):
            inner = _as_rows(dataset.indices, len(dataset.dataset))
            assert inner is not None
            rows, dataset = inner if rows is None else inner[rows], dataset.dataset
        self._rows = None if rows is None else rows.to(self.device)
        self._names = dataset._names if isinstance(dataset, ArrayDataset) else None

    def as_rows(self, index: Any) -> torch.Tensor | None:
        return _as_rows(index, self._size)

    def _find_devices(self) -> None:
        cpu = torch.device("cpu")
        self._devices = [column.device if isinstance(column, torch.Tensor) else cpu for column in self._columns]
        self._is_one_device = len(set(self._devices)) == 1
        self.device = self._devices[0] if self._is_one_device else cpu
        self.has_gpu_columns = any(device != cpu for device in self._devices)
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
            elif device.type != "cpu" or mapped_file(column) is not None:
                moved = torch.empty(column.shape, dtype=as_tensor(np.array(column[:0])).dtype, device=device)
                step = max(1, _UPLOAD_BYTES // max(1, self.row_bytes))
                for first in range(0, len(column), step):
                    moved[first : first + step] = as_tensor(np.array(column[first : first + step]))
                self._columns[at] = moved
        self._files = []
        self._find_devices()

    def gather(self, index: torch.Tensor) -> Any:
        """A batch in new tensors. The indices must be in range."""
        index = _moved(index, self.device)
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
