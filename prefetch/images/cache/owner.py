"""The main process's side of an image cache, from the first iter() to close()."""

from __future__ import annotations

from typing import Any

import torch

from ... import _machine
from ..setup import ImageSetup
from .device import DeviceCache
from .index import CacheIndex
from .reader import leaves_of


def why_not_cacheable(dataset: Any) -> str:
    """The message that refuses cache= for this map-style dataset, or ""."""
    try:
        leaves_of(dataset)
    except ValueError as error:
        return str(error)
    return ""


class ImageCache:
    def __init__(self, dataset: Any, setup: ImageSetup) -> None:
        cache = setup.options.cache
        # Pixels on the device are of no use to a transform that runs on the CPU.
        self.on_host = cache.where == "host" or not setup.records
        free = _machine.free_bytes(torch.device("cpu") if self.on_host else setup.device)
        keys = sum(map(len, leaves_of(dataset)))
        self.index = CacheIndex(keys, min(cache.max_bytes or free // 2, free), on_host=self.on_host)
        self.on_device = None if self.on_host else DeviceCache(self.index, setup.device)

    @property
    def images(self) -> int:
        return self.index.count

    @property
    def bytes(self) -> int:
        return self.index.used

    def close(self) -> None:
        self.index.close()
