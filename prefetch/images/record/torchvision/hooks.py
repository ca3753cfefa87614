"""What is hooked in torchvision."""

from __future__ import annotations

from torchvision.transforms import functional as v1
from torchvision.transforms import v2

from ...._patching import Hook
from ..._private import KERNEL_LOOKUP, TORCHCODEC_JPEG, V2_TRANSFORM
from . import compose, files, functionals
from .lowerings import LOWERINGS

_V1, _V2 = "torchvision.transforms", v2.__name__

# Those of version 1. Version 2's all come through one hook.
FUNCTIONALS = sorted(LOWERINGS.keys() & vars(v1).keys() - {*functionals.CONVERSIONS})

WATCHING = [
    Hook(_V1, "Compose.__call__", compose.of_version_1),
    Hook(_V2, "Compose.forward", compose.of_version_2),
    Hook(_V1, "ToTensor.__call__", compose.alone),
    Hook("torchvision.datasets.folder", "pil_loader", files.pil_loader),
    Hook("torch", "ops.image.read_file", files.read_file, is_optional=True),
    Hook("torch", "ops.image.decode_image", files.decode_image, is_optional=True),
    Hook("torch", "ops.image.decode_jpeg", files.decode_image, is_optional=True),
    Hook("torch", "ops.image.decode_png", files.decode_whole, is_optional=True),
    Hook("torch", "ops.image.decode_webp", files.decode_whole, is_optional=True),
    Hook(*TORCHCODEC_JPEG, files.decode_by_torchcodec),
]

RECORDING = [
    *(Hook(v1.__name__, name, functionals.of_version_1(name)) for name in FUNCTIONALS),
    Hook(v1.__name__, "to_tensor", functionals.to_tensor),
    Hook(v1.__name__, "pil_to_tensor", functionals.to_tensor),
    Hook(v1.__name__, "to_pil_image", functionals.to_pil_image),
    Hook(*KERNEL_LOOKUP, functionals.kernel_of_version_2),
    Hook(_V2, f"MixUp.{V2_TRANSFORM}", functionals.mix),
    Hook(_V2, f"CutMix.{V2_TRANSFORM}", functionals.mix),
]
