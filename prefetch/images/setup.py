"""What is to happen to a loader's images, and where. It is decided in the main process and sent to the workers.

| Device                 | Recorded steps run                  | offload="auto" takes             |
|------------------------|-------------------------------------|----------------------------------|
| A GPU with Triton      | in kernels on the side stream       | every step                       |
| A GPU without it       | in the worker, on the native canvas | every step                       |
| The CPU, or any other  | in the worker, on the native canvas | steps that are exact bit for bit |
| Wherever the script    | in either, as each task says        | steps that are exact bit for bit |
| takes its batches      |                                     |                                  |
"""

from __future__ import annotations

import importlib.util
from collections.abc import Sized
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .. import _triton
from .._errors import warn
from .._options import Options
from .model.shortcut import Shortcut
from .record.torchvision.datasets import is_known
from .run import canvas
from .run.backend import Backend
from .run.device import DeviceBackend
from .run.either import EitherBackend
from .run.native import NativeBackend
from .sources.cache.index import CacheIndex
from .sources.cache.owner import ImageCache
from .sources.jpeg import has_window_decoder


@dataclass(frozen=True)
class ImageSetup:
    options: Options  # Without its batch_transform, which a worker has no use for and may not be able to unpickle.
    device: torch.device
    has_batch_transform: bool
    no_offload: str  # Why the dataset's own transforms are not recorded, or "".
    no_triton: str  # Why a GPU that is in use cannot run the kernels, or "".
    no_decoding: str  # What decode="gpu" needs and lacks, if it is asked of a GPU that runs the kernels, or "".
    exact: bool  # Whether nobody has asked for offload, by an option or by using a GPU. Then it must not show at all.
    backend: Backend
    kernels: Shortcut
    draws: Shortcut = field(default_factory=lambda: Shortcut("they make their own draws, which is slower"))
    cache: CacheIndex | None = None
    follows: bool = False  # Whether the batches are to seem to be on the CPU. `device` is then only a first guess.
    is_hidden: bool = False  # Whether the script does not know of us, so that its errors are to stay as they are.

    @staticmethod
    def of(
        options: Options, device: torch.device, *, may_have_images: bool = True, follows: bool = False
    ) -> ImageSetup:
        """Asking Triton takes a second, which a loader that is known to have no images is spared."""
        is_gpu = device.type == "cuda"
        if options.offload is False:
            reason = "offload=False"
        elif options.offload is True or is_gpu or canvas.is_built():
            reason = ""
        else:
            reason = "no GPU is in use, and cuda-prefetch was built without its image code; see docs/install.md"
        records = not reason or options.augment is not None
        no_triton = _triton.why_not(device) if is_gpu and may_have_images and records else ""
        exact = (follows or not is_gpu) and options.offload is not True
        kernels = Shortcut("images are augmented one by one, which is much slower")
        native = NativeBackend(exact, is_asked_for=not exact or options.augment is not None)
        backend: Backend = native
        if follows and not no_triton:
            backend = EitherBackend(native, DeviceBackend(kernels))
        elif is_gpu and not no_triton:
            backend = DeviceBackend(kernels)
        wants_decoding = options.decode == "gpu" and is_gpu and not no_triton and may_have_images and records
        no_decoding = _missing_for_gpu_decoding() if wants_decoding else ""
        sent = replace(options, batch_transform=None)
        has_transform = options.batch_transform is not None
        return ImageSetup(
            sent, device, has_transform, reason, no_triton, no_decoding, exact, backend, kernels, follows=follows
        )

    @property
    def records(self) -> bool:
        return not self.no_offload or self.options.augment is not None

    @property
    def in_worker(self) -> bool:
        """Whether the process that loads a batch also finishes its images, which leaves the device nothing to do."""
        return isinstance(self.backend, NativeBackend) or self.device.type != "cuda"

    @property
    def decodes_on_gpu(self) -> bool:
        return self.options.decode == "gpu" and self.records and not self.in_worker and not self.no_decoding

    @property
    def warning(self) -> str:
        """What the GPU was meant to do for the images and cannot, or ""."""
        wants_decoding = self.options.decode == "gpu" and self.device.type == "cuda"
        if self.no_triton:
            work = "decode and augment" if wants_decoding else "augment"
            return f"Triton cannot run here ({self.no_triton}), so the workers {work} the images."
        if self.no_decoding:
            return f'decode="gpu" needs {self.no_decoding}, so the workers decode the images. See docs/install.md.'
        return ""

    def open_cache(self, dataset: Any) -> ImageCache:
        cache = self.options.cache
        assert cache is not None
        if cache.max_side is not None and not is_known(dataset):
            warn(
                f"max_side shrinks the images and masks that {type(dataset).__name__} reads with Image.open, "
                "decode_image or cv2.imread. It leaves boxes, keypoints and whatever is read in another way, as by "
                "cv2.imdecode or after `from cv2 import imread`. If there are any, scale them by the image's size, or "
                "leave max_side out."
            )
        # Pixels on the device are of no use to a transform that runs on the CPU.
        on_host = cache.where != "device" or self.in_worker or not self.records
        return ImageCache(
            cache, type(dataset).__name__, _length(dataset), self.device, self.options.depth, on_host=on_host
        )


def _length(dataset: Any) -> int:
    try:
        return len(dataset) if isinstance(dataset, Sized) else 0
    except (TypeError, NotImplementedError):  # How wrappers of a stream say that it has none.
        return 0


def _missing_for_gpu_decoding() -> str:
    if not has_window_decoder():
        return "libjpeg-turbo, which this installation lacks"
    if _triton.release() < (3, 4):  # Its kernels index tuples.
        return "Triton 3.4 or newer, which comes with torch 2.8"
    return "" if importlib.util.find_spec("prefetch._scan") else "the extension prefetch._scan, which was not built"
