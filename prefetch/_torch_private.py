"""Every private torch name that the package uses, so that an upgrade has one file to check."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch._utils import KeyErrorMessage
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.data import dataloader as _dataloader
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import fetch as _fetch
from torch.utils.data._utils import pin_memory as _pin_memory
from torch.utils.data._utils import worker as _worker

__all__ = [
    "KeyErrorMessage",
    "tree_flatten",
    "tree_map_only",
    "tree_unflatten",
]

# The classes of the functions in torch.ops.
OPERATORS = (torch._ops.OpOverloadPacket, torch._ops.OpOverload)
# What default_collate calls, by the type of the samples.
COLLATE_FUNCTIONS = ("torch.utils.data._utils.collate", "default_collate_fn_map")
# All of Python's ways to make a stream current, but `with` on a plain torch.Stream.
STREAM_SWITCHES = ("_C._cuda_setStream", "_C._accelerator_setStream", "cuda.Stream.__enter__", "cuda.Stream.__exit__")
# The methods that decide how a DataLoader, or a subclass of it, starts an epoch.
ITERATOR_METHODS = ("__iter__", "_get_iterator")
ITERATION = (*ITERATOR_METHODS, "_index_sampler", "_auto_collation")
# The rest of what our workers take the place of, as _stock_code.py names it.
LOADER_CODE = (
    (_dataloader, "_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter"),
    (_dataloader._SingleProcessDataLoaderIter, "__init__", "__next__", "_next_data", "_next_index"),
    (_dataloader._MultiProcessingDataLoaderIter, "__init__", "__next__", "_next_data", "_next_index", "_process_data"),
    (_fetch, "_MapDatasetFetcher", "_IterableDatasetFetcher"),
    (_fetch._MapDatasetFetcher, "fetch"),
    (_fetch._IterableDatasetFetcher, "fetch"),
    (_worker, "_worker_loop"),
)
# What default_collate runs for samples of tensors, arrays and numbers.
COLLATE_CODE = (
    (_collate, "collate", "default_collate"),
    (torch, "stack"),
    (_collate.default_collate_fn_map, torch.Tensor, np.ndarray, int, float, tuple, dict),
)
# How the private attributes of a DataLoader start.
LOADER_ATTRIBUTES = ("_DataLoader", "_Iterable", "_dataset_kind", "_iterator")

InlineIterator: Any = _dataloader._SingleProcessDataLoaderIter
WorkersIterator: Any = _dataloader._MultiProcessingDataLoaderIter

pin_batch = _pin_memory.pin_memory
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_subclass_dispatch: Any = torch._C._DisableTorchDispatch
is_profiling = torch._C._autograd._profiler_enabled
tensor_without_data: Any = torch.Tensor._make_wrapper_subclass
swap_tensor_impl: Any = torch._C._swap_tensor_impl
refuse_data_pointer: Any = torch._C._set_throw_on_mutable_data_ptr


def set_worker_info(worker: int, workers: int, seed: int, dataset: Any) -> None:
    _worker._worker_info = _worker.WorkerInfo(id=worker, num_workers=workers, seed=seed, dataset=dataset)


def current_stream_handle(device_index: int) -> int:
    """Ten times quicker than torch.cuda.current_stream()."""
    return torch._C._cuda_getCurrentRawStream(device_index)


@contextlib.contextmanager
def outside_all_modes() -> Iterator[None]:
    """Tensors are real ones here, even while the script traces with fake ones or is inside torch.func."""
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        yield


def is_external(stream: torch.cuda.Stream) -> bool:
    """Whether another library owns it. torch then uses its address as its id."""
    return stream.stream_id == stream.cuda_stream != 0


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it runs a hook, of its own or for all modules."""
    shared = torch.nn.modules.module
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or shared._global_forward_hooks or shared._global_forward_pre_hooks)


def _users_of_memory(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


def has_memory_to_itself(tensor: torch.Tensor) -> bool:
    """Whether torch allocated it, and it has no more users than a new tensor's."""
    if not tensor.untyped_storage().resizable() or tensor.is_shared():
        return False
    return _users_of_memory(tensor) == _users_of_memory(torch.empty(1, device="cpu"))


def edit_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def keeps_order(loader: torch.utils.data.DataLoader[Any]) -> bool:
    return getattr(loader, "in_order", True)  # It came with torch 2.6.


def reported_length(loader: torch.utils.data.DataLoader[Any]) -> int | None:
    """The length that a stream gave when somebody last asked for the loader's."""
    return getattr(loader, "_IterableDataset_len_called", None)


def is_streamed(loader: Any) -> bool:
    return loader._dataset_kind == _dataloader._DatasetKind.Iterable


def map_fetcher(loader: Any) -> Any:
    if is_streamed(loader):
        raise AttributeError("under cuda-prefetch, the iterator over a stream has no _dataset_fetcher")
    return _fetch._MapDatasetFetcher(loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last)


def has_loaders_settings(loader: Any) -> bool:
    """Whether DataLoader's own __init__ has run on it."""
    return "_dataset_kind" in vars(loader)


class Settings(torch.utils.data.DataLoader[Any]):
    """A plain DataLoader with what torch's iterators would read from another loader, and none of that one's code."""

    multiprocessing_context: Any = None
    pin_memory_device = ""
    _COPIED = ("dataset", "collate_fn", "drop_last", "generator", "num_workers", "persistent_workers", "pin_memory")
    _FOR_WORKERS = ("multiprocessing_context", "prefetch_factor", "timeout", "worker_init_fn")

    def __init__(self) -> None:
        """Empty. Lightning wraps DataLoader's own for a time."""

    def check_worker_number_rationality(self) -> None:
        """The other loader has done that."""

    def take_from(self, loader: Any) -> Settings:
        indices, is_batched = loader._index_sampler, loader._auto_collation
        vars(self).update(
            {name: getattr(loader, name) for name in (*self._COPIED, "_dataset_kind")},
            **{name: getattr(loader, name, None) for name in self._FOR_WORKERS},
            sampler=getattr(loader, "sampler", None) if is_batched else indices,
            batch_sampler=indices if is_batched else None,
            batch_size=getattr(indices, "batch_size", None) if is_batched else None,
            in_order=keeps_order(loader),
            _IterableDataset_len_called=None,
            _iterator=None,
        )
        return self

    @staticmethod
    def can_describe(loader: Any) -> bool:
        """Not for a stream whose own sampler says how many samples to take."""
        indices = loader._index_sampler
        if loader._auto_collation and type(indices) is torch.utils.data.BatchSampler:
            indices = indices.sampler
        elif loader._auto_collation:
            indices = None
        return not is_streamed(loader) or type(indices) in (_dataloader._InfiniteConstantSampler, itertools.count)


def copy_of_loader(loader: torch.utils.data.DataLoader[Any], **changes: Any) -> Any:
    """A loader of the same class with attributes changed that DataLoader guards against assignment."""
    copy = object.__new__(type(loader))
    vars(copy).update(vars(loader), _iterator=None, **changes)
    return copy
