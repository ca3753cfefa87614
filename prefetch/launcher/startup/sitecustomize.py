"""Python imports this as a child process starts, since install() has put its folder on PYTHONPATH.

It may be any Python's, so it is written for old ones too.
"""

import importlib
import json
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if path != _here]
# Another environment may have another Python, or no torchvision.
if json.loads(os.environ.get("CUDA_PREFETCH_INSTALL", "[]"))[:1] == [sys.prefix]:
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(_here))))
    try:
        importlib.import_module("prefetch.launcher.installing").install_in_child()
    finally:
        del sys.path[0]
# The one that this has hidden. If there is none, the error is the one that Python expects and ignores.
_this = sys.modules.pop("sitecustomize")
importlib.import_module("sitecustomize")
