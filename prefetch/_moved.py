"""The old names of modules that pickles from earlier releases refer to."""

from __future__ import annotations

import importlib
import sys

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


def keep_old_names() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"prefetch.{old}"] = importlib.import_module(f"prefetch.{new}")
