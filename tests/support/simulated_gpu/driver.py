"""Gives Triton a GPU to launch on. Its compiler, its binder and its C launcher are the real ones, building for sm_90.

Only libcuda.so.1 is a stand-in. It hands each launch back, and kernels.py runs the kernel's PTX.
"""

import contextlib
import ctypes
import functools
import os
from ctypes import POINTER, c_uint, c_void_p
from pathlib import Path

import torch

from . import kernels, memory
from .native import library
from .ptx import Assembled
from .state import gpu, place
from .streams import current_stream
from .tensors import tensors_in

_received = []


class _Configuration(ctypes.Structure):
    """The start of CUlaunchConfig."""

    _fields_ = [("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint), ("stream", c_void_p)]


@ctypes.CFUNCTYPE(None, POINTER(_Configuration), c_void_p, POINTER(c_void_p))
def _on_launch(configuration, function, parameters):
    launcher, tensors = _received.pop()
    try:
        launcher.run(configuration.contents, function, parameters, tensors)
    except BaseException as error:  # It cannot pass through C.
        _received.append(error)


@functools.cache
def load():
    """Triton finds the library by its name, so this must come before anything loads NVIDIA's."""
    ours = library("libcuda.cpp", "libcuda.so.1")
    if not hasattr(ctypes.CDLL("libcuda.so.1"), "on_launch"):
        raise RuntimeError("NVIDIA's driver is already loaded; call simulated_gpu.prepare() before torch.cuda is used")
    c_void_p.in_dll(ours, "on_launch").value = ctypes.cast(_on_launch, c_void_p).value
    folder = Path(ours._name).parent
    with contextlib.suppress(FileExistsError):  # Older Tritons link to it by this name.
        (folder / "libcuda.so").symlink_to("libcuda.so.1")
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)


class _Launcher:
    """Tells the driver which kernel and which tensors the launch that follows is about."""

    def __init__(self, tritons, source, metadata):
        from triton.runtime.cache import get_cache_manager

        self._launch = tritons(source, metadata)
        self._name = f"{source.fn.__module__.rpartition('.')[2]}.{source.fn.__name__}"
        self._ptx = Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx"))
        self._function = None

    @functools.cached_property
    def _kernel(self):
        return Assembled(self._ptx.read_text())

    def __call__(self, *args):
        gpu.use("launch")
        try:
            tensors, device = tensors_in(args), torch.device("cuda", gpu.device)
            found = {memory.device_of(tensor) for tensor in tensors}
            if found - {device}:
                raise ValueError(f"{self._name} is launched on {device}, with pointers to {sorted(map(str, found))}")
            _received[:] = [(self, tensors)]
            with memory.unwatched():
                self._launch(*args)
            if _received and isinstance(_received[0], BaseException):
                raise _received.pop()
        except Exception as error:
            gpu.faults.append(f"failed launch at {place()}: {error}")  # Even if the caller goes on without Triton.
            raise
        finally:
            _received.clear()

    def run(self, configuration, function, parameters, tensors):
        self._function = self._function or function
        if function != self._function:
            raise ValueError(f"{self._name} is launched with another kernel's handle")
        if (configuration.stream or 0) != current_stream().cuda_stream:
            raise ValueError(f"{self._name} is launched on a stream that is not the current one")
        sizes = tuple(configuration.grid), configuration.block[0], configuration.shared_bytes
        kernels.run(self._name, self._kernel, *sizes, parameters, tensors)


@functools.cache
def install():
    """Call it while torch.cuda is the simulated one, whose functions Triton's driver then keeps."""
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.launcher_cls = functools.partial(_Launcher, driver.launcher_cls)
    triton.runtime.driver.set_active(driver)
