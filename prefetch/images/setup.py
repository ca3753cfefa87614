"""What is to happen to a loader's images, and where. It is decided in the main process and sent to the workers.

| Device                 | Recorded steps run                  | offload="auto" takes             |
|------------------------|-------------------------------------|----------------------------------|
| A GPU with Triton      | in kernels on the side stream       | every step                       |
| A GPU without it       | in the worker, on the native canvas | every step                       |
| The CPU, or any other  | in the worker, on the native canvas | steps that are exact bit for bit |
"""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass, replace

import torch

from .. import _triton
from .._options import Options
from .backends import canvas
from .backends.native import NativeBackend
from .cache.index import CacheIndex
from .decode.jpeg import has_window_decoder
from .recorded import RecordedImage


@dataclass(frozen=True)
class ImageSetup:
    options: Options  # Without its batch_transform, which a worker has no use for and may not be able to unpickle.
    device: torch.device
    has_batch_transform: bool
    no_offload: str  # Why the dataset's own transforms are not recorded, or "".
    no_triton: str = ""  # Why a GPU that is in use cannot run the kernels, or "".
    cache: CacheIndex | None = None

    @staticmethod
    def of(options: Options, device: torch.device, *, may_have_images: bool = True) -> ImageSetup:
        """Asking Triton takes a second, which a loader that is known to have no images is spared."""
        is_gpu = device.type == "cuda"
        if options.offload is False:
            reason = "offload=False"
        elif options.offload is True or is_gpu or canvas.is_built():
            reason = ""
        else:
            reason = "no GPU is in use, and cuda-prefetch was built without its image code; see docs/install.md"
        setup = ImageSetup(replace(options, batch_transform=None), device, options.batch_transform is not None, reason)
        if is_gpu and may_have_images and setup.records:
            return replace(setup, no_triton=_triton.why_not(device))
        return setup

    @property
    def records(self) -> bool:
        return not self.no_offload or self.options.augment is not None

    @property
    def in_worker(self) -> bool:
        """Whether the process that loads a batch also finishes its images, which leaves the device nothing to do."""
        return self.device.type != "cuda" or bool(self.no_triton)

    @property
    def exact(self) -> bool:
        """Whether nobody has asked for offload, by an option or by using a GPU. Then it must not show at all."""
        return self.device.type != "cuda" and self.options.offload is not True

    @property
    def decodes_on_gpu(self) -> bool:
        return self.options.decode == "gpu" and not self.in_worker and not _missing_for_gpu_decoding()

    @property
    def warning(self) -> str:
        """What the GPU was meant to do for the images and cannot, or ""."""
        wants_decoding = self.options.decode == "gpu" and self.device.type == "cuda"
        if self.no_triton:
            work = "decode and augment" if wants_decoding else "augment"
            return f"Triton cannot run here ({self.no_triton}), so the workers {work} the images."
        if wants_decoding and (missing := _missing_for_gpu_decoding()):
            return f'decode="gpu" needs {missing}, so the workers decode the images. See docs/install.md.'
        return ""

    def takes_in_bulk(self, example: RecordedImage) -> bool:
        """Whether a batch of images like this one may come as a Bulk, which has no calls to fall back on."""
        return not self.in_worker or ((example.exact or not self.exact) and canvas.can_draw(example))

    def worker_backend(self) -> NativeBackend | None:
        if not self.in_worker:
            return None
        return NativeBackend(self.exact, is_asked_for=not self.exact or self.options.augment is not None)


def _missing_for_gpu_decoding() -> str:
    if not has_window_decoder():
        return "libjpeg-turbo, which this installation lacks"
    return "" if importlib.util.find_spec("prefetch._scan") else "the extension prefetch._scan, which was not built"
