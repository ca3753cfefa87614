"""The names by which pickles know our classes: today's public ones, and the modules of earlier releases."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TypeVar

Class = TypeVar("Class", bound=type)

_MOVED = {
    "sources": "datasets",
    "sources.arrays": "datasets.arrays",
    "sources.generated": "datasets.generated",
    "sources.sharded": "datasets.sharded",
    "diagnostics": "tools",
    "diagnostics.causes": "tools.causes",
    "diagnostics.diagnose": "tools.diagnose",
    "diagnostics.plan": "tools.plan",
}


def public(kind: Class) -> Class:
    """Its pickles then name no private module."""
    kind.__module__ = "prefetch"
    return kind


class _OldNames:
    """A finder and its loader, so that nothing is imported until a pickle asks."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == "prefetch" and old in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.partition(".")[2]
        sys.modules[module.__name__] = importlib.import_module(f"prefetch.{_MOVED[old]}")


def keep_old_names() -> None:
    sys.meta_path.insert(0, _OldNames())
