"""What the device can do to an image.

A module here holds one op: its lowerings, which turn torchvision's functional calls into steps of
a sketch, and its twin, which does a step in plain PyTorch. The module of the same name in
../kernels does the step in Triton. docs/architecture.md says how to add one.
"""

from . import blur, colour, convert, erase, resample, sharpen, tone, warp
from .arguments import LOWERINGS

# Ops that read one scratch image and write another.
TWINS = {
    "blur": blur.twin,
    "colour": colour.twin,
    "sharpen": sharpen.twin,
    "tone": tone.twin,
    "warp": warp.twin,
}

__all__ = ["LOWERINGS", "TWINS", "convert", "erase", "resample"]
