"""What is to happen to a loader's images, and where. It is decided in the main process and sent to the workers."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from .._options import Options
from .cache.index import CacheIndex


@dataclass(frozen=True)
class ImageSetup:
    options: Options  # Without its batch_transform, which a worker has no use for and may not be able to unpickle.
    device: torch.device
    has_batch_transform: bool
    no_offload: str  # Why the dataset's own transforms are not recorded, or "".
    cache: CacheIndex | None = None

    @staticmethod
    def of(options: Options, device: torch.device) -> ImageSetup:
        if options.offload is False:
            reason = "offload=False"
        elif options.offload is True or device.type == "cuda":
            reason = ""
        else:
            reason = "no GPU is in use; with one, offload is automatic"
        return ImageSetup(replace(options, batch_transform=None), device, options.batch_transform is not None, reason)

    @property
    def records(self) -> bool:
        return not self.no_offload or self.options.augment is not None
