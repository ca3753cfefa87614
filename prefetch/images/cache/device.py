"""The pixels of an image cache that is kept on the device."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..pixels import Upload
from .index import CacheIndex


class DeviceCache:
    """Used only on the side stream, so an image is there before any later batch reads it."""

    def __init__(self, index: CacheIndex, device: torch.device) -> None:
        self._index = index
        self.pixels = torch.empty(0, dtype=torch.uint8, device=device)

    def store(self, uploads: Sequence[Upload], packed: torch.Tensor) -> torch.Tensor:
        if uploads:
            self._reserve(max(upload.cache_offset + upload.size for upload in uploads))
            for _, offset, size, cache_offset in uploads:
                self.pixels[cache_offset : cache_offset + size].copy_(packed[offset : offset + size])
            self._index.mark_ready([upload.key for upload in uploads])
        return self.pixels if len(self.pixels) else packed

    def _reserve(self, size: int) -> None:
        """Take what the images so far suggest for all, not the whole limit."""
        if size > len(self.pixels):
            grown = self.pixels.new_empty(min(max(size, int(1.15 * self._index.expected_bytes())), self._index.limit))
            grown[: len(self.pixels)].copy_(self.pixels)
            self.pixels = grown
