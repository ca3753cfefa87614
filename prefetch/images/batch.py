"""What happens to a whole batch on the device: `batch_transform=`, `dtype=` and `memory_format=`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def image_places(leaves: list[Any]) -> list[int]:
    """The first tensor that looks like a batch of images, and any others of its dtype and channels."""
    alike = [
        (at, (leaf.shape[1], leaf.dtype))
        for at, leaf in enumerate(leaves)
        if len(leaf.shape) == 4
        and leaf.shape[1] in (1, 3)
        and (leaf.dtype.is_floating_point or leaf.dtype == torch.uint8)
    ]
    return [at for at, kind in alike if kind == alike[0][1]]


def restyled(images: torch.Tensor, dtype: torch.dtype | None, layout: torch.memory_format | None) -> torch.Tensor:
    images = images.to(dtype=dtype, memory_format=layout or torch.preserve_format)
    return images.contiguous(memory_format=layout) if layout else images


def takes_images_only(transform: Callable[..., Any]) -> bool:
    """kornia's modules take a tensor of images, not a batch with its labels."""
    if type(transform) is torch.nn.Sequential:
        return any(map(takes_images_only, transform))
    return type(transform).__module__.partition(".")[0] == "kornia"
