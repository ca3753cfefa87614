"""Whether Triton can run, and launching its kernels. Every private Triton name that the package uses is here.

Importing this module does not import Triton.
"""

from __future__ import annotations

import functools
import os
import shutil
import sysconfig
from collections.abc import Callable
from typing import Any

import torch

from ._errors import warn

# The releases whose launch path `_launch_directly` was written from. Others take the public way.
_KNOWN_RELEASES = ("3.6.", "3.8.")

# By a kernel's id, the device, what Triton specialises on and the options: the launcher, its constant arguments, and
# the kernel, so that its id is never reused.
_launchers: dict[tuple[Any, ...], tuple[Callable[..., None], int, Any, Any]] = {}
_is_direct = True


@functools.cache
def why_not(device: torch.device) -> str:
    """Why Triton cannot run kernels on this device and what to do about it, or "". Call it in the main process."""
    if device.type != "cuda":
        return f"it has no back end for {device.type}"
    try:
        import triton
    except ImportError as error:
        return f"{error}; pip install {error.name or 'triton'}"

    def probe(unused: int) -> None:
        pass

    try:
        if os.environ.get("TRITON_INTERPRET") != "1":
            with torch.cuda.device(device):
                triton.jit(probe)[(1,)](0, enable_fp_fusion=False)  # Triton 3.9 warns if a launch does not say.
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}. {way_out(error)}"
    return ""


def release() -> tuple[int, ...]:
    """Call it in the main process, once why_not() has found that Triton runs."""
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2]))


def way_out(error: Exception) -> str:
    """For an error of Triton's. It builds a launcher in C for each kernel, and keeps it in a folder."""
    if isinstance(error, ModuleNotFoundError):  # Triton 3.0 needs setuptools, and does not say so.
        return f"pip install {error.name}"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "Triton needs a C compiler: apt install gcc"
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        return "Triton needs Python's headers: apt install python3-dev"
    if isinstance(error, OSError):
        return "Check the disk, or set TRITON_CACHE_DIR to a local folder that has room and can be written to"
    return "Check that Triton is the version that your torch asks for, and if it is, please report this"


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """`kernel[grid](*args, **options)`, on the current device and stream, with less work for the CPU.

    The public way reads its settings and compares every global that the kernel uses, at each launch.
    """
    global _is_direct
    driver = _driver() if _is_direct and hasattr(kernel, "device_caches") else None  # The interpreter has none.
    if driver is not None:
        try:
            _launch_directly(driver, kernel, grid, args, options)
            return
        except _Changed as error:
            _is_direct = False
            warn(f"this Triton is not laid out as expected ({error.__cause__!r}), so launches take a little longer")
    kernel[grid](*args, **options)


class _Changed(Exception):
    """A private name is missing or takes other arguments. Nothing was launched."""


@functools.cache
def _driver() -> Any:
    import triton

    return triton.runtime.driver.active if triton.__version__.startswith(_KNOWN_RELEASES) else None


@functools.cache
def _runtime_knobs() -> Any:
    import triton

    return triton.knobs.runtime


def _launch_directly(
    driver: Any, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    try:
        device = driver.get_current_device()
        # Triton's own binder says what a compiled kernel assumes: dtypes, alignments and constants.
        bound, assumed, settings = kernel.device_caches[device][4](*args, **options)
        key = (id(kernel), device, *assumed, *settings.items())
        known = _launchers.get(key)
        if known is not None and not _runtime_knobs().launch_enter_hook.calls:  # A profiler's hooks.
            run, function, metadata, _ = known
            x, y, z = (*grid, 1, 1)[:3]
            run(x, y, z, driver.get_current_stream(device), function, metadata, None, None, None, *bound.values())
            return
    except (AttributeError, IndexError, TypeError) as error:
        raise _Changed from error
    compiled = kernel[grid](*args, **options)
    if all(hasattr(compiled, name) for name in ("run", "function", "packed_metadata")):
        _launchers[key] = (compiled.run, compiled.function, compiled.packed_metadata, kernel)
