"""Asks the installed torch whether our arithmetic for uint8 tensors is its own, to the bit.

That depends on its build and on the processor, for instance on whether it fuses a multiplication with an addition.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..model.closeness import EXACT, ROUNDING, Closeness
from ..model.unhooked import unhooked

_HEIGHT, _WIDTH = 45, 83  # Odd, since the end of a row is not done by vector instructions.


@functools.cache
def closeness(
    function: Callable[..., torch.Tensor],
    args: tuple[Any, ...],
    reference: Callable[..., torch.Tensor],
    *parameters: Any,
) -> Closeness:
    """Of an op's reference with these parameters, to torchvision's function with these arguments."""

    def agrees() -> bool:
        pixels = np.random.default_rng(0).integers(9, 240, (_HEIGHT, _WIDTH, 3), np.uint8)
        pixels[::3] = pixels[::3, :, :1]  # A blend of a grey pixel lands on the edge between two levels.
        image = torch.from_numpy(pixels)
        ours = reference(image, _HEIGHT, _WIDTH, *parameters).permute(2, 0, 1)
        layouts = image.permute(2, 0, 1), image.permute(2, 0, 1).contiguous()
        return all(torch.equal(ours, function(layout, *args)) for layout in layouts)

    return EXACT if unhooked(agrees) else ROUNDING
