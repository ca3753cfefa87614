"""Two simulated GPUs, on which the CUDA path runs where there is no real one. Its times mean nothing.

    with simulated_gpu.running() as gpu: ...
    PYTHONPATH=tests/support python -m simulated_gpu script.py ...

Like real ones, they refuse tensors of mixed devices and keep a memory pool for each stream. Unlike real ones, they
report in every run a race between streams, threads or with the host, a missing record_stream, and a stray address.
Triton's kernels run as they are compiled for an H100; driver.py says how. `gpu` in state.py has what a test may set
and read. They have no CUDA graphs and no profiler, and see only the thread that switched them on.
"""

import contextlib
import importlib.util
import os
import types
from unittest import mock

import torch

from . import driver, memory, streams, tensors
from .state import DEVICES, gpu

__all__ = ["gpu", "prepare", "running"]

_SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_modes = contextlib.ExitStack()


def prepare():
    """On a machine that has NVIDIA's driver, this must come before torch.cuda loads it."""
    if _HAS_TRITON:
        driver.load()


def _reader(counter):
    return lambda device=None: counter[gpu.index_of(device)]


def _reset_peaks(device=None):
    index = gpu.index_of(device)
    memory.peak_allocated[index], memory.peak_reserved[index] = memory.allocated[index], memory.reserved[index]


def _properties(device=None):
    sizes = {"total_memory": gpu.capacity, "major": 9, "minor": 0, "multi_processor_count": 132}
    return types.SimpleNamespace(name="simulated GPU", **sizes)


def _generator(device="cuda"):
    return tensors.default_generators[gpu.index_of(device)]


def _torch_cuda():
    same_name = "Stream Event current_stream default_stream set_stream stream device device_of set_device synchronize"
    return {
        **{name: getattr(streams, name) for name in same_name.split()},
        "_sleep": streams.sleep,
        "is_available": lambda: True,
        "device_count": lambda: DEVICES,
        "current_device": lambda: gpu.use("current_device") or gpu.device,
        "is_initialized": lambda: gpu.is_initialized,
        "init": lambda: gpu.use("init"),
        "_lazy_init": lambda: gpu.use("init"),
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda including_emulation=True: True,
        "get_device_name": lambda device=None: _properties().name,
        "get_device_capability": lambda device=None: (9, 0),
        "get_device_properties": _properties,
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "sync_debug_mode", _SYNC_DEBUG_MODES.get(mode, mode)),
        "default_generators": tensors.default_generators,
        "manual_seed": lambda seed: _generator().manual_seed(seed),
        "manual_seed_all": lambda seed: [generator.manual_seed(seed) for generator in tensors.default_generators],
        "get_rng_state": lambda device="cuda": _generator(device).get_state(),
        "set_rng_state": lambda state, device="cuda": _generator(device).set_state(state),
        "get_rng_state_all": lambda: [generator.get_state() for generator in tensors.default_generators],
        "memory_allocated": _reader(memory.allocated),
        "memory_reserved": _reader(memory.reserved),
        "max_memory_allocated": _reader(memory.peak_allocated),
        "max_memory_reserved": _reader(memory.peak_reserved),
        "reset_peak_memory_stats": _reset_peaks,
        "empty_cache": memory.empty_cache,
        "mem_get_info": lambda device=None: (gpu.capacity - memory.reserved[gpu.index_of(device)], gpu.capacity),
    }


def _replacements():
    from prefetch import _core

    discard = _core.Mapping.discard
    yield from ((torch.cuda, name, value) for name, value in _torch_cuda().items())
    yield torch, "Generator", tensors.Generator
    yield torch.Tensor, "record_stream", tensors.record_stream
    if tensors.fails_to_subclass():
        yield torch.Tensor, "as_subclass", tensors.as_subclass
    yield torch._C, "_cuda_getCurrentRawStream", lambda index: streams.current_stream(index).cuda_stream
    yield torch._C, "_cuda_setStream", streams.set_stream_by_id
    yield torch._C, "_group_tensors_by_device_and_dtype", tensors.group_by_device
    yield torch.cuda.nvtx, "range_push", lambda name: gpu.use("nvtx")
    yield torch.cuda.nvtx, "range_pop", lambda: None
    if hasattr(torch, "accelerator"):  # Or the DataLoader would pin, in a thread of its own.
        yield torch.accelerator, "is_available", lambda: False
        yield torch.accelerator, "current_accelerator", lambda check_available=False: None
    yield _core.Mapping, "lock", memory.lock
    yield _core.Mapping, "unlock", memory.unlock
    yield _core.Mapping, "discard", lambda mapping, *args: memory.unlock(mapping) or discard(mapping, *args)


@contextlib.contextmanager
def running():
    """It raises at the end for any fault not taken with `gpu.take_faults()`."""
    prepare()
    gpu.reset()
    gpu.is_on, gpu.pid = True, os.getpid()
    with contextlib.ExitStack() as patches:
        for holder, name, value in list(_replacements()):
            patches.enter_context(mock.patch.object(holder, name, value, create=True))
        if _HAS_TRITON:
            driver.install()
        try:
            with _modes:
                _modes.enter_context(tensors.Calls())
                _modes.enter_context(tensors.Ops())
                yield gpu
        finally:
            streams.finish_all()
            memory.empty_cache()
            gpu.is_on = False
    faults = gpu.take_faults()
    assert not faults, "\n".join(["The simulated GPU found:", *faults])


# A worker has no device tensors, so watching its ops would only slow it down.
os.register_at_fork(after_in_child=_modes.close)
