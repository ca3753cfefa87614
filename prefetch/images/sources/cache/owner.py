"""The main process's side of an image cache, from the first iter() to close()."""

from __future__ import annotations

import torch

from .... import _machine
from ...._options import Cache
from .backing import Memory
from .device import DeviceCache, unclaimed_bytes
from .disk import Disk
from .index import CacheIndex

_SMALLEST_IMAGE = 1000


class ImageCache:
    def __init__(
        self, cache: Cache, dataset: str, samples: int, device: torch.device, depth: int, *, on_host: bool
    ) -> None:
        """`dataset` is the name of its class."""
        self.on_host = on_host
        self.on_device = None
        if cache.where == "disk":
            self.index = _on_disk(cache)
        elif on_host:
            self.index = _in_memory(cache, dataset, samples)
        else:
            self.index = CacheIndex(Memory(samples, 0), on_host=False)
            self.index.limit = min(cache.max_bytes or unclaimed_bytes(device) // 2, _machine.free_bytes(device))
            self.on_device = DeviceCache(self.index, device, samples, depth, settled=cache.max_bytes is not None)

    @property
    def images(self) -> int:
        return self.index.images

    @property
    def bytes(self) -> int:
        """What is allocated."""
        return self.index.used if self.on_device is None else len(self.on_device.pixels)

    @property
    def is_full(self) -> bool:
        return self.index.limit > 0 and not (self.index.fits(None) and self.index.fits(_SMALLEST_IMAGE))

    @property
    def description(self) -> str:
        held = f"{self.images:,} images, {_machine.size_text(self.bytes)}"
        return held + ", full" * self.is_full + (self.index.folder and f", in {self.index.folder}")

    def close(self) -> None:
        self.index.close()
        if self.on_device is not None:
            self.on_device.pixels = self.on_device.pixels.new_empty(0)


def _in_memory(cache: Cache, dataset: str, samples: int) -> CacheIndex:
    """Each rank that joins brings its share of the free memory, so those that do not cannot overfill the node."""
    free, ranks = _machine.free_memory(), _machine.ranks_here()
    share = min(cache.max_bytes or free // 2, free)
    most = min(cache.max_bytes or share * ranks, share * ranks)
    memory = Memory(samples, most, f"{dataset} {samples} {cache.max_bytes} {cache.max_side}" if ranks > 1 else "")
    index = CacheIndex(memory, on_host=True)
    index.raise_limit(share, min(cache.max_bytes or memory.pixel_bytes, memory.pixel_bytes))
    return index


def _on_disk(cache: Cache) -> CacheIndex:
    """What the cache holds counts as free, so that run after run does not creep up on the rest."""
    disk = Disk(cache.directory)
    index = CacheIndex(disk, on_host=True, folder=str(disk.folder))
    if disk.refusal is not None:
        index.refuse_writes(disk.refusal)
    index.check()
    room = disk.free_bytes + index.used
    limit = min(cache.max_bytes or room // 2, room - room // 10)  # Checkpoints need some too.
    index.limit_this_run(limit, warns_if_full=cache.max_bytes is None)  # It may be full of what an earlier run used.
    return index
