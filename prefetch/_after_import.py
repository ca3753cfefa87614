"""Calls a function as soon as somebody has imported a module. It imports nothing itself, not even torch."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], None]) -> None:
    sys.meta_path.insert(0, _Follower(name, action))


class _Follower:
    """A finder that lets the others find the module, and then follows its loading."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action
        self._loader: Any = None
        self._is_busy = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_busy:
            return None
        spec = self._without_us(importlib.util.find_spec, name)
        if spec is not None and spec.loader is not None:
            self._loader, spec.loader = spec.loader, self
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._without_us(self._loader.exec_module, module)  # cv2 imports a second module of its own name.
        self._action()

    def __getattr__(self, name: str) -> Any:
        """Others, such as pkgutil, use the loader of a module that is not imported yet."""
        return getattr(self._loader, name)

    def _without_us(self, function: Callable[[Any], Any], argument: Any) -> Any:
        self._is_busy = True
        try:
            return function(argument)
        finally:
            self._is_busy = False
