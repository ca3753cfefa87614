"""Puts the server in place as soon as torch has been imported, in this process and in those that it starts."""

from __future__ import annotations

import json
import os
import sys
from typing import Any, Literal

from .._after_import import after_import
from .._intercepting import serve_everywhere
from .choices import CACHES, DECODERS, Choices

_VARIABLE = "CUDA_PREFETCH_INSTALL"  # startup/sitecustomize.py reads it.
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_LOADERS = "torch.utils.data.dataloader"


class _Installed:
    choices: Choices | None = None
    server: Any = None


def install(*, cache: Literal["host", "device", "disk"] | None = None, decode: Literal["cpu", "gpu"] = "cpu") -> None:
    """Speed up every DataLoader that is iterated from now on, as `python -m prefetch` does, in child processes too.

    Batches seem to be on the CPU, as they were. It may be called before torch is imported.

    Args:
        cache: "host", "device" or "disk": keep decoded images there.
        decode: "gpu" has the GPU decode JPEGs, to the same pixels.
    """
    if cache is not None and cache not in CACHES:
        raise ValueError(f"cache must be one of None, 'host', 'device', 'disk', not {cache!r}")
    if decode not in DECODERS:
        raise ValueError(f"decode must be one of 'cpu', 'gpu', not {decode!r}")
    before = _Installed.choices or Choices()  # The command line's options stay.
    install_with(Choices(cache or before.cache, before.decode if decode == "cpu" else decode, before.verdicts))


def install_with(choices: Choices) -> None:
    os.environ[_VARIABLE] = json.dumps([sys.prefix, *choices])
    paths = os.environ.get("PYTHONPATH")
    if _STARTUP not in (paths or "").split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, paths]) if paths else _STARTUP
    is_first, _Installed.choices = _Installed.choices is None, choices
    if _LOADERS in sys.modules:
        serve_everywhere(_serve)
    elif is_first:
        after_import(_LOADERS, lambda: serve_everywhere(_serve))


def install_in_child() -> None:
    install_with(Choices(*json.loads(os.environ[_VARIABLE])[1:]))


def _serve(kind: type, loader: Any) -> Any:
    return sys.modules["torch"].compiler.disable(_serve_uncompiled)(kind, loader)


def _serve_uncompiled(kind: type, loader: Any) -> Any:
    if _Installed.server is None:
        from .server import ProgramServer

        _Installed.server = ProgramServer()
    _Installed.server.choices = _Installed.choices
    return _Installed.server.serve(kind, loader)


def has_met_a_loader() -> bool:
    return _Installed.server is not None
