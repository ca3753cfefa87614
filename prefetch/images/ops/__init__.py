"""What a back end can do to an image.

A module here holds one op: the lowerings that turn library calls into its steps, its reference in plain PyTorch, its
Triton kernel, and how that is launched. docs/architecture.md says how to add one.
"""

from . import blur, box_blur, colour, erase, homography, lookup, opencv, permute, resample, sharpen, tone
from .op import Op

_MODULES = (blur, box_blur, colour, erase, homography, lookup, permute, resample, sharpen, tone, *opencv.MODULES)

OPS: dict[str, Op] = {module.OP.name: module.OP for module in _MODULES}
