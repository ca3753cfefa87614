"""Python imports this as a child process starts, since install() has put its folder on PYTHONPATH.

It may be any Python's, so it is written for old ones too.
"""

import importlib
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if path != here]
    if sys.version_info[:2] >= (3, 10) and os.environ.get("CUDA_PREFETCH_INSTALL"):
        sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(here))))
        try:
            importlib.import_module("prefetch.launcher.installing").install_in_child()
        finally:
            del sys.path[0]
    # The one that this has hidden. If there is none, the error is the one that Python expects and ignores.
    del sys.modules["sitecustomize"]
    importlib.import_module("sitecustomize")


_start()
