"""Every hook that the package puts into another library. docs/images.md lists them too.

They are in place only while a batch is being read, and act only in the thread that reads it.
"""

from __future__ import annotations

import torch
from torchvision.transforms import functional as v1
from torchvision.transforms import v2  # noqa: F401 (a hook waits for its module)

from ..._torch_private import default_collate_fn_map
from .._private import KERNEL_LOOKUP
from ..decode import files
from ..ops import LOWERINGS
from . import (  # noqa: F401
    albumentations,
    canvas,
    compose,
    functionals,
    pillow_calls,
    pillow_modules,
    tensor_calls,
    tensor_shapes,
    tensor_values,
    transformers,
)
from .patching import EntryHook, Hook, Hooks, SetterHook

_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"
FUNCTIONALS = sorted({"to_grayscale", *LOWERINGS} & vars(v1).keys() - {*functionals.CONVERSIONS})

# For every batch. It stacks recorded images, and other tensors straight into the ring.
COLLATING = Hooks([EntryHook(default_collate_fn_map, torch.Tensor, "default_collate", tensor_calls.collate)])

# For loaders that may have images. They open files, name a bad one, and tell plan() and report() what ran.
WATCHING = Hooks(
    [
        Hook(_V1, "Compose.__call__", compose.of_version_1),
        Hook(_V2, "Compose.forward", compose.of_version_2),
        Hook(_V1, "ToTensor.__call__", compose.alone),
        Hook("torchvision.datasets.folder", "pil_loader", files.pil_loader),
        Hook("PIL.Image", "open", files.open_image),
        Hook("PIL.ImageFile", "ImageFile.load", files.load),
        Hook("torch", "ops.image.decode_image", files.decode_image),
        Hook("torch", "ops.image.decode_jpeg", files.decode_image),
        Hook("cv2", "imread", files.imread),
        Hook("albumentations.core.composition", "Compose.__call__", albumentations.compose),
    ]
)

# For batches whose images are recorded.
RECORDING = Hooks(
    [
        Hook("PIL.Image", "Image.load", pillow_calls.load),
        Hook("PIL.Image", "Image.copy", pillow_calls.copy_image),
        Hook("PIL.Image", "Image.convert", pillow_calls.convert_image),
        Hook("PIL.Image", "Image.crop", pillow_calls.crop),
        Hook("PIL.Image", "Image.resize", pillow_calls.resize),
        Hook("PIL.Image", "Image.transpose", pillow_calls.transpose),
        Hook("PIL.Image", "Image.transform", pillow_calls.transform),
        Hook("PIL.Image", "Image.filter", pillow_calls.filter_image),
        Hook("PIL.Image", "Image.point", pillow_calls.point),
        Hook("PIL.Image", "blend", pillow_modules.blend),
        *(
            Hook("PIL.ImageOps", name, getattr(pillow_modules, name))
            for name in ("autocontrast", "equalize", "expand", "invert", "posterize", "solarize")
        ),
        *(
            Hook("PIL.ImageEnhance", f"{name}.__init__", pillow_modules.enhancer(name))
            for name in ("Brightness", "Color", "Contrast", "Sharpness")
        ),
        *(Hook(f"{_V1}.functional", name, functionals.of_version_1(name)) for name in FUNCTIONALS),
        Hook(f"{_V1}.functional", "to_tensor", functionals.to_tensor),
        Hook(f"{_V1}.functional", "pil_to_tensor", functionals.to_tensor),
        Hook(f"{_V1}.functional", "to_pil_image", functionals.to_pil_image),
        Hook(*KERNEL_LOOKUP, functionals.kernel_of_version_2),
        Hook(_V2, "MixUp.transform", functionals.mix),
        Hook(_V2, "CutMix.transform", functionals.mix),
        Hook("transformers.image_processing_backends", "TorchvisionBackend.process_image", transformers.process_image),
        Hook("torch", "to_dlpack", tensor_calls.with_pixels),
        Hook("torch.utils.dlpack", "to_dlpack", tensor_calls.with_pixels),
        Hook("torch.nn", "Parameter.__new__", tensor_calls.parameter),
        SetterHook("torch", "Tensor.data", tensor_calls.with_pixels),
    ]
)
