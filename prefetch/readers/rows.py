"""A DataLoader over columns, read by one gather a column instead of one call a row."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, default_collate, default_convert

from .. import _machine
from .._options import Options
from .._snapshot import Snapshot
from ..datasets.known import has_stock_collate
from ..epochs.order import Grouping, Order, Sampled
from ..epochs.samplers import covers_dataset, index_sampler, is_shuffled, stock_sampler
from ..epochs.schedule import Task
from ..images import ImageSetup
from ..monitor.stats import BatchStats
from ..transport.writer import Room
from .base import DataCache, Reader
from .map import MapReader, MapSource
from .table import Table, columns_of, has_plain_subsets

# Gathering a smaller batch takes the caller less time than hearing from a worker does.
_WORTH_A_WORKER = 1 << 20
# Small batches are read in groups, up to these bytes, which share a gather and a copy.
_HOST_GROUP_BYTES, _DEVICE_GROUP_BYTES = 1 << 20, 32 << 20
_GROUP_BATCHES = 256


def _is_gathered(loader: DataLoader[Any]) -> bool:
    """Whether a gather gives what this loader's collate function does, strides included."""
    tensors = [column for column in columns_of(loader.dataset) if isinstance(column, torch.Tensor)]
    if loader.batch_sampler is not None:
        is_stock = loader.collate_fn is default_collate and has_stock_collate()
        return is_stock and all(t.ndim < 5 or t.is_contiguous() for t in tensors)
    is_listed = loader.collate_fn is default_convert and type(loader.sampler) is BatchSampler
    return is_listed and all(tensor.is_contiguous() for tensor in tensors)


class CachedRows:
    """A table whose columns were moved to where `cache=` asks."""

    def __init__(self, dataset: Any, device: torch.device) -> None:
        self.table = Table(dataset)
        if self.table.device != device or self.table.is_mapped:
            self.table.require_room(_machine.free_bytes(device), f"the free memory of {device}")
        self.table.move_to(device)
        self.on_host = device.type == "cpu"
        self.bytes = self.table.bytes
        self._originals = columns_of(dataset)
        self._snapshot = Snapshot(self._originals, most_bytes=math.inf, copies_maps=True)

    def holds(self, dataset: Any) -> bool:
        return list(map(id, columns_of(dataset))) == list(map(id, self._originals)) and not self._snapshot.is_edited()

    def close(self) -> None:
        vars(self).pop("table", None)


class RowsSource(MapSource):
    description = "one gather a batch"
    is_by_sample = knows_coming_samples = False

    @staticmethod
    def accepts(loader: Any, options: Options) -> bool:
        if not MapSource.accepts(loader, options) or not columns_of(loader.dataset):
            return False
        is_gathered = _is_gathered(loader) and options.augment is None
        if options.cache is not None and (not is_gathered or options.cache.max_side is not None):
            raise ValueError(
                "cached arrays are gathered a batch at a time, so they take no collate_fn, augment= or max_side=. "
                "Do that work in batch_transform=."
            )
        if options.seed is not None and hasattr(loader.dataset, "set_epoch"):  # It may change the columns at iter().
            return False
        return is_gathered and has_plain_subsets(loader.dataset)

    @functools.cached_property
    def _table(self) -> Table:
        return Table(self.loader.dataset)

    def check(self) -> None:
        cache = self.options.cache
        if cache is not None and cache.where == "disk":
            raise ValueError('cache="disk" keeps decoded images, and arrays need no decoding. Use "host" or "device".')
        if cache is not None and cache.max_bytes is not None:
            self._table.require_room(cache.max_bytes, "max_bytes")

    def open_cache(self, images: ImageSetup, cache: DataCache | None) -> DataCache | None:
        if self.options.cache is None:
            return None
        if isinstance(cache, CachedRows) and cache.holds(self.loader.dataset):
            cache.table.select(self.loader.dataset)
        else:
            if isinstance(cache, CachedRows):
                cache.close()  # The old columns must not take the new ones' room.
            self.check()
            on_device = self.options.cache.where == "device"
            cache = CachedRows(self.loader.dataset, images.device if on_device else torch.device("cpu"))
        self._table = cache.table
        return cache

    @property
    def _batch_rows(self) -> int:
        return getattr(index_sampler(self.loader), "batch_size", None) or 1

    @property
    def workers(self) -> int:
        table = self._table
        is_quick = not table.is_mapped and self._batch_rows * table.row_bytes < _WORTH_A_WORKER
        # A worker_init_fn may change the workers' dataset, so they cannot be skipped.
        is_skipped = (is_quick and self.loader.worker_init_fn is None) or table.has_gpu_columns or self.options.cache
        return 0 if is_skipped else self.loader.num_workers

    @property
    def shares_draws(self) -> bool:
        return not self.workers and not covers_dataset(self.loader)

    def order(self) -> Order:
        options, table = self.options, self._table
        # Indices that may be out of range are checked one batch at a time, on the host.
        if self.workers or not covers_dataset(self.loader):
            return Sampled(self.loader, Grouping(1, None))
        most = 1
        # Without seed= or cache=, the user may write to the arrays and expect later batches to show it.
        if (options.seed is not None or options.cache) and options.batch_transform is None and not table.is_on_disk:
            room = _HOST_GROUP_BYTES if table.device.type == "cpu" else _DEVICE_GROUP_BYTES
            most = room // (self._batch_rows * (table.row_bytes + 8))
        return Sampled(self.loader, Grouping(max(1, min(most, _GROUP_BATCHES)), table.device))

    def reader(self, images: ImageSetup) -> Reader:
        return RowsReader(self.loader, images, None if self.workers else self._table)

    def split(self, group: Any) -> Sequence[Any]:
        # Unlike split(), this lets one batch be changed in place while autograd holds another.
        columns = group.values() if isinstance(group, dict) else group
        parts = zip(*(column.unsafe_split(self._batch_rows) for column in columns))
        return [dict(zip(group, part)) for part in parts] if isinstance(group, dict) else list(map(list, parts))


class RowsReader(MapReader):
    def __init__(self, loader: DataLoader[Any], images: ImageSetup, table: Table | None) -> None:
        """A worker makes its own table, after its worker_init_fn."""
        super().__init__(loader, images)
        self._table = table
        self._covers_dataset = covers_dataset(loader)
        # torch's own samplers give nothing that a gather cannot take.
        self.runs_user_code = not self._covers_dataset
        self._has_own_indices = stock_sampler(loader) is not None
        self._is_sequential = self._has_own_indices and not is_shuffled(stock_sampler(loader))

    def start(self, worker: int | None = None, before_sample: Callable[[int], None] | None = None) -> None:
        super().start(worker, before_sample)
        if self._table is None and columns_of(self.dataset) and has_plain_subsets(self.dataset):
            self._table = Table(self.dataset)
        if self._table is not None and not self._is_sequential:
            self._table.expect_random_reads()

    def read(self, task: Task, stats: BatchStats, writer: Room | None) -> Any:
        table, index = self._table, task.index
        if self.worker is not None and hasattr(self.dataset, "set_epoch") and task.epoch.serial != self._serial:
            self._announce(task.epoch)
            self._table = table = table and Table(self.dataset)
        if table is not None and not (self._covers_dataset and type(index) is torch.Tensor):
            index = table.as_rows(index)
        if table is None or index is None:  # The ordinary way gives the ordinary result, or error.
            is_ours = self._has_own_indices and hasattr(task.index, "tolist")
            return super().read(task._replace(index=task.index.tolist()) if is_ours else task, stats, None)
        stats.samples = len(index)
        return table.gather(index)
