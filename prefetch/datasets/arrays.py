"""ArrayDataset: columns of equal length, read a batch at a time and never copied."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from .._moved import public

Column = np.ndarray | torch.Tensor


def _from_pandas(name: str, values: Any) -> np.ndarray:
    if values.ndim == 2:
        if len(set(values.dtypes)) > 1 or not isinstance(values.dtypes.iloc[0], np.dtype):
            raise TypeError(
                f"{name} is a DataFrame that no single array can hold with its dtypes kept. "
                "Give its columns one by one: ArrayDataset(**frame)."
            )
    elif values.dtype.name == "category":
        raise TypeError(f"{name} is categorical. Give its codes: column.cat.codes.")
    elif not isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
        if values.isna().any():
            raise ValueError(f"{name} has missing values. Fill them, as in column.fillna(0), or drop those rows.")
        return values.to_numpy(dtype=values.dtype.numpy_dtype)
    return values.to_numpy()


def _column(name: str, values: Any) -> Column:
    if type(values).__module__.partition(".")[0] == "pandas":
        values = _from_pandas(name, values)
    elif not isinstance(values, (torch.Tensor, np.ndarray)):
        values = np.asarray(values)
    if isinstance(values, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array. Fill its gaps: array.filled(0).")
    if isinstance(values, torch.Tensor):
        if values.layout != torch.strided:
            raise TypeError(f"{name} is a sparse tensor. Give tensor.to_dense().")
        values = values.detach()
    elif values.dtype.kind not in "biufc" or values.dtype.type in (np.longdouble, np.clongdouble):
        ways = {
            "M": 'Convert it with .astype("int64").',
            "m": 'Convert it with .astype("int64").',
            "V": 'Give its fields one by one: ArrayDataset(x=array["x"]).',
            "f": 'Convert it with .astype("float64").',
        }
        way = ways.get(values.dtype.kind, "Turn its objects or strings into numbers, as pandas.factorize does.")
        raise TypeError(f"{name} has dtype {values.dtype}, which a tensor cannot hold. {way}")
    if values.ndim == 0:
        raise ValueError(f"{name} is a single value. Give an array with a row for each sample.")
    return values


def mapped_file(column: Column) -> np.memmap | None:
    """The memory map that a column is a view of."""
    while isinstance(column, np.ndarray):
        if isinstance(column, np.memmap) and isinstance(column.base, mmap.mmap):
            return column
        column = column.base  # type: ignore[assignment]
    return None


def as_tensor(rows: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.asarray(rows, rows.dtype.newbyteorder("="), order="C"))


def take(column: Column, index: torch.Tensor) -> torch.Tensor:
    if isinstance(column, torch.Tensor):
        return column.index_select(0, index)
    # take() is quicker, but it first copies the whole of an array that is not contiguous.
    quick = column.flags.c_contiguous and column.flags.aligned and column.dtype.isnative
    return as_tensor(column.take(index.numpy(), axis=0) if quick else column[index.numpy()])


class _Reopened:
    """Pickles a view of a memory map as its file's name, so that a spawned worker copies nothing."""

    def __init__(self, column: np.ndarray, file: np.memmap) -> None:
        start = column.ctypes.data - file.ctypes.data
        self._arguments = (file.filename, file.offset, start, column.shape, column.dtype, column.strides)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, self._arguments


def _reopen(path: str, offset: int, start: int, shape: Any, dtype: np.dtype, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r", offset), start, strides)


@public
class ArrayDataset(Dataset[Any]):
    """A dataset over tensors, NumPy arrays, memory-mapped files or DataFrame columns.

    Positional arrays give batches that are lists, and named ones give dicts. Dtypes are kept.
    """

    def __init__(self, /, *arrays: Any, **named: Any) -> None:
        if bool(arrays) == bool(named):
            raise TypeError("give ArrayDataset one or more arrays, either all by position or all by name")
        labels = [f"array {at}" for at in range(len(arrays))] + [f"array {name!r}" for name in named]
        self._names = list(named) or None
        self._columns = [_column(label, values) for label, values in zip(labels, arrays or named.values())]
        if len({len(column) for column in self._columns}) > 1:
            lengths = ", ".join(f"{label} has {len(column):,}" for label, column in zip(labels, self._columns))
            raise ValueError(f"the arrays must have the same number of rows, but {lengths}")

    def __len__(self) -> int:
        return len(self._columns[0])

    def _sample(self, values: Sequence[torch.Tensor]) -> Any:
        return dict(zip(self._names, values)) if self._names else tuple(values)

    def __getitem__(self, index: Any) -> Any:
        key = index.numpy() if isinstance(index, torch.Tensor) else index
        return self._sample(
            [c[index] if isinstance(c, torch.Tensor) else as_tensor(np.array(c[key])) for c in self._columns]
        )

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        batch = self[torch.as_tensor(indices, device="cpu")]
        columns = batch.values() if self._names else batch
        return [self._sample(values) for values in zip(*(column.unbind() for column in columns))]

    def __getstate__(self) -> dict[str, Any]:
        def portable(column: Any) -> Any:
            file = mapped_file(column)
            # A copy-on-write map may differ from its file.
            return column if file is None or file.mode == "c" or not file.filename else _Reopened(column, file)

        return {**vars(self), "_columns": [portable(column) for column in self._columns]}
