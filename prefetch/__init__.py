"""One line around a DataLoader: the same batches, sooner, augmented on the GPU.

The names here are the whole public interface. Every module below is private. Each name is imported when it is first
used, since a script that we launch may have to set environment variables before torch is imported.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import _moved
from ._version import __version__ as __version__

if TYPE_CHECKING:
    from ._errors import ImageDecodeError
    from ._options import Cache
    from .datasets.arrays import ArrayDataset
    from .datasets.generated import Generated
    from .datasets.sharded import Sharded
    from .launcher.installing import install
    from .prefetcher import CudaPrefetcher
    from .tools.compare import compare
    from .tools.diagnose import diagnose
    from .tools.preview import preview

__all__ = [
    "ArrayDataset",
    "Cache",
    "CudaPrefetcher",
    "Generated",
    "ImageDecodeError",
    "Sharded",
    "compare",
    "diagnose",
    "install",
    "preview",
]

_HOMES = {
    "ArrayDataset": "datasets.arrays",
    "Cache": "_options",
    "CudaPrefetcher": "prefetcher",
    "Generated": "datasets.generated",
    "ImageDecodeError": "_errors",
    "Sharded": "datasets.sharded",
    "compare": "tools.compare",
    "diagnose": "tools.diagnose",
    "install": "launcher.installing",
    "preview": "tools.preview",
}

if not TYPE_CHECKING:  # A type checker would take any name for one of ours.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_moved.keep_old_names()
