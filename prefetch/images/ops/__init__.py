"""What the device can do to an image.

A module here holds one op: its lowerings, which turn torchvision's functional calls into steps of
a recorded image, and its reference, which does a step in plain PyTorch. The module of the same name in
../kernels does the step in Triton. docs/architecture.md says how to add one.
"""

from . import blur, colour, convert, erase, resample, sharpen, tone, warp
from .arguments import LOWERINGS

# Ops that read one scratch image and write another.
REFERENCES = {
    "blur": blur.reference,
    "colour": colour.reference,
    "sharpen": sharpen.reference,
    "tone": tone.reference,
    "warp": warp.reference,
}

__all__ = ["LOWERINGS", "REFERENCES", "convert", "erase", "resample"]
