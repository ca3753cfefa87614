"""Every private torch name that the package uses, so that an upgrade has one file to check."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._utils import KeyErrorMessage
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.data._utils import worker as _worker
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = [
    "KeyErrorMessage",
    "default_collate_fn_map",
    "tree_flatten",
    "tree_map_only",
    "tree_unflatten",
]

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


def after_each_stream_switch(action: Callable[[], None]) -> None:
    """For good, and for all of Python's ways to make a stream current, but `with` on a plain torch.Stream."""

    def wrap(owner: Any, name: str) -> None:
        switch = getattr(owner, name)
        if getattr(switch, "action", None) is action:
            return

        @torch.compiler.disable
        @functools.wraps(switch)
        def switch_and_act(*args: Any, **kwargs: Any) -> Any:
            result = switch(*args, **kwargs)
            action()
            return result

        switch_and_act.action = action
        setattr(owner, name, switch_and_act)

    wrap(torch._C, "_cuda_setStream")
    wrap(torch._C, "_accelerator_setStream")
    wrap(torch.cuda.Stream, "__enter__")
    wrap(torch.cuda.Stream, "__exit__")


def has_call_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def edit_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def reported_length(loader: torch.utils.data.DataLoader[Any]) -> int | None:
    """The length that a stream gave when somebody last asked for the loader's."""
    return getattr(loader, "_IterableDataset_len_called", None)


def has_stock_iteration(loader: torch.utils.data.DataLoader[Any]) -> bool:
    names = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")
    return all(getattr(type(loader), name) is getattr(torch.utils.data.DataLoader, name) for name in names)


def copy_of_loader(loader: torch.utils.data.DataLoader[Any], **changes: Any) -> Any:
    """A loader of the same class with attributes changed that DataLoader guards against assignment."""
    twin = object.__new__(type(loader))
    vars(twin).update(vars(loader), _iterator=None, **changes)
    return twin
