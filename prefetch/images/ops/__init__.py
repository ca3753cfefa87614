"""What a back end can do to an image.

A module here holds one op: the lowerings that turn library calls into its steps, its reference in plain PyTorch, its
Triton kernel, and how that is launched. Importing the module registers them. docs/architecture.md says how to add one.
"""

from . import blur, box_blur, colour, convert, erase, geometry, lookup, permute, resample, sharpen, tone, warp  # noqa: F401
from .arguments import LOWERINGS
from .op import OPS

__all__ = ["LOWERINGS", "OPS"]
