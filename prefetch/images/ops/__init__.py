"""What a back end can do to an image.

A module here holds one op: the lowerings that turn library calls into its steps, its reference in plain PyTorch, its
Triton kernel, and how that is launched. Importing the module registers them. docs/architecture.md says how to add one.
"""

from . import (  # noqa: F401
    blur,
    box_blur,
    colour,
    convert,
    erase,
    geometry,
    holes,
    lookup,
    opencv_blur,
    opencv_hsv,
    opencv_resize,
    opencv_warp,
    permute,
    resample,
    sharpen,
    tone,
    warp,
)
from .arguments import LOWERINGS
from .op import OPS

__all__ = ["LOWERINGS", "OPS"]
