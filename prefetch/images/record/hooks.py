"""Joins each library's tables of hooks. docs/images.md lists them too.

They are in place only while a batch is being read, and act only in the thread that reads it.
"""

from __future__ import annotations

import contextlib
import importlib

from ..._patching import Hooks
from .._private import warn_of_missing
from . import timm, transformers
from .albumentations import hooks as albumentations
from .pillow import hooks as pillow
from .recorder import active
from .tensor import hooks as tensor
from .torchvision import hooks as torchvision

# For every batch. It stacks recorded images, and other tensors straight into the ring.
COLLATING = Hooks(active, tensor.COLLATING, warn_of_missing)
# For loaders that may have images. They open files, name a bad one, and tell plan() and report() what ran.
WATCHING = Hooks(active, [*pillow.WATCHING, *torchvision.WATCHING, *albumentations.WATCHING], warn_of_missing)
# For loaders with a cache.
CACHING = Hooks(active, pillow.CACHING, warn_of_missing)
# For batches whose images are recorded.
RECORDING = Hooks(
    active,
    [*pillow.RECORDING, *tensor.RECORDING, *torchvision.RECORDING, *transformers.RECORDING, *timm.RECORDING],
    warn_of_missing,
)

TENSOR_RULES = tensor.RULES


def import_formats() -> None:
    """Pillow would wait for the first such file, by which time its batch's hooks are in place."""
    for hook in CACHING.hooks:
        with contextlib.suppress(ImportError):  # AVIF came with Pillow 11.2.
            importlib.import_module(hook.module)
