"""Puts the server in place as soon as torch has been imported, in this process and in those that it starts."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Literal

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
        sys.meta_path.insert(0, _AfterImport())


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


class _AfterImport:
    """A finder that lets the others find torch's module of loaders, and then follows its loading."""

    _is_asking = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _LOADERS or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None:
            self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None and self._loader is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        serve_everywhere(_serve)
