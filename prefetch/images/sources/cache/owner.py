"""The main process's side of an image cache, from the first iter() to close()."""

from __future__ import annotations

import torch

from .... import _machine
from ...._options import Cache
from .device import DeviceCache, unclaimed_bytes
from .index import CacheIndex


class ImageCache:
    def __init__(self, cache: Cache, samples: int, device: torch.device, depth: int, *, on_host: bool) -> None:
        self.on_host = on_host
        if self.on_host:
            free = unclaimed = _machine.free_memory()
        else:
            free, unclaimed = _machine.free_bytes(device), unclaimed_bytes(device)
        self.index = CacheIndex(samples, min(cache.max_bytes or unclaimed // 2, free), on_host=self.on_host)
        self.on_device = None
        if not self.on_host:
            settled = cache.max_bytes is not None
            self.on_device = DeviceCache(self.index, device, samples, depth, settled=settled)

    @property
    def images(self) -> int:
        return self.index.images

    @property
    def bytes(self) -> int:
        """What is allocated for pixels."""
        return self.index.used if self.on_device is None else len(self.on_device.pixels)

    def close(self) -> None:
        self.index.close()
        if self.on_device is not None:
            self.on_device.pixels = self.on_device.pixels.new_empty(0)
