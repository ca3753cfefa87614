"""The C++ extension that keeps the ring. It is built only on Linux, and only where there is a compiler."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from typing import Any

from ._errors import warn
from ._options import Options

_EXTENSION = "prefetch._core"
_CAUSE = "cuda-prefetch was installed without its C++ extension, which needs Linux and a C++ compiler"


@functools.cache
def has_ring() -> bool:
    return importlib.util.find_spec(_EXTENSION) is not None


def core() -> Any:
    """The extension, or None."""
    return importlib.import_module(_EXTENSION) if has_ring() else None


def check_without_ring(options: Options, *, is_generated: bool) -> None:
    """Without the ring the loader is iterated as it is, which rules some options out."""
    needing = {
        "offload=True": options.offload is True,
        "augment=": options.augment is not None,
        "seed=": options.seed is not None and not is_generated,
        "cache=": options.cache is not None,
        'on_error="replace"': options.on_error == "replace",
        'decode="gpu"': options.decode == "gpu",
    }
    for name in filter(needing.get, needing):
        raise ValueError(f"{name} cannot be used: {_CAUSE}. Leave the option out, or install it again with those.")
    _say_once()


@functools.cache
def _say_once() -> None:
    warn(f"{_CAUSE}. The loader is iterated as it is: batches are moved ahead of time, but are made no faster.")
