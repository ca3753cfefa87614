"""The CUDA path with every CUDA call doing nothing, to measure what it costs the CPU. Its batches hold garbage.

Triton's own launch path runs, and kernels are really compiled.
"""

from __future__ import annotations

import contextlib
import functools
import os
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

_GPU = torch.device("cuda", 0)
_to, _empty = torch.Tensor.to, torch.empty
_tensor_patches = contextlib.ExitStack()


def _nothing(*_: Any, **__: Any) -> None:
    pass


class _StreamOrEvent:
    cuda_stream, stream_id, device = 0, 0, _GPU
    __init__ = record = wait_event = wait_stream = synchronize = _nothing

    # These two get hooks, so they are functions of their own.
    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...

    def query(self) -> bool:
        return True

    def elapsed_time(self, other: Any) -> float:
        return 0.0


class _TritonDriver:
    utils = types.SimpleNamespace(
        load_binary=lambda *_: (0, 0, 0, 0, 1024),
        unload_module=_nothing,
        get_device_properties=lambda device: {"max_shared_mem": 1 << 17},
    )

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", 90, 32)

    def launcher_cls(self, *_: Any) -> Any:
        return _nothing


def _moved(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return tensor if args and args[0] == _GPU else _to(tensor, *args, **kwargs)


@functools.lru_cache(64)
def _kept(*size: Any, **kwargs: Any) -> torch.Tensor:
    """As the GPU's allocator does, this hands out old memory without a system call."""
    return _empty(*size, **kwargs)


def _allocated(*size: Any, device: Any = None, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
    return _kept(*size, **kwargs) if device == _GPU else _empty(*size, device=device, **kwargs)


@contextlib.contextmanager
def stubbed() -> Iterator[None]:
    import triton

    from prefetch import _core

    triton.runtime.driver.set_active(_TritonDriver())
    stream = _StreamOrEvent()
    cuda = {
        **dict.fromkeys(("Stream", "Event", "device", "device_of"), _StreamOrEvent),
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "current_stream": lambda device=None: stream,
        "default_stream": lambda device=None: stream,
        "set_stream": _nothing,
        "is_current_stream_capturing": lambda: False,
        "get_device_name": lambda device=None: "stubbed GPU",
        "default_generators": (torch.Generator(),),
    }
    tensor = {"device": _GPU, "is_cuda": True, "is_cpu": False, "to": _moved, "record_stream": _nothing}
    tensor["new_empty"] = lambda like, size, dtype=None: _kept(size, dtype=dtype or like.dtype)
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, create=True),
        mock.patch.object(_core.Mapping, "lock", lambda *_: ""),
        _tensor_patches,
    ):
        _tensor_patches.enter_context(mock.patch.multiple(torch.Tensor, **tensor))
        _tensor_patches.enter_context(mock.patch.object(torch, "empty", _allocated))
        with mock.patch("prefetch.images.run.samples.KernelCheck.fault", lambda *_: ""):
            yield


os.register_at_fork(after_in_child=_tensor_patches.close)  # A worker's tensors are on the CPU.
