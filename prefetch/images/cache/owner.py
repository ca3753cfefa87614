"""The main process's side of an image cache, from the first iter() to close()."""

from __future__ import annotations

from collections.abc import Collection, Sized
from typing import Any

from ... import _machine
from ..._errors import warn
from ..setup import ImageSetup
from .device import DeviceCache, unclaimed_bytes
from .index import CacheIndex
from .stock import is_stock


def why_not_cacheable(dataset: Any, decoders: Collection[str] | None = None) -> str:
    """Why cache= would keep nothing of this dataset, or "". `decoders` is from the stats of its batches, if any ran."""
    if decoders is None or decoders or is_stock(dataset):
        return ""
    return (
        f"{type(dataset).__name__} opens no image with Image.open, decode_image or cv2.imread, and cache= keeps "
        "only what those decode"
    )


class ImageCache:
    def __init__(self, dataset: Any, setup: ImageSetup) -> None:
        cache, device = setup.options.cache, setup.device
        assert cache is not None
        # Pixels on the device are of no use to a transform that runs on the CPU.
        self.on_host = cache.where == "host" or setup.in_worker or not setup.records
        if self.on_host:
            free = unclaimed = _machine.free_memory()
        else:
            free, unclaimed = _machine.free_bytes(device), unclaimed_bytes(device)
        samples = _length(dataset)
        self.index = CacheIndex(samples, min(cache.max_bytes or unclaimed // 2, free), on_host=self.on_host)
        self.on_device = None
        if not self.on_host:
            settled = cache.max_bytes is not None
            self.on_device = DeviceCache(self.index, device, samples, setup.options.depth, settled=settled)
        if cache.max_side is not None and not is_stock(dataset):
            warn(
                f"max_side shrinks every image that {type(dataset).__name__} opens, masks included, but not boxes, "
                "keypoints or masks that it reads in another way. If it has any, scale them by the image's size, or "
                "leave max_side out."
            )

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


def _length(dataset: Any) -> int:
    try:
        return len(dataset) if isinstance(dataset, Sized) else 0
    except (TypeError, NotImplementedError):  # How wrappers of a stream say that it has none.
        return 0
