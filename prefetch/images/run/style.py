"""What happens to a whole batch on the device: `batch_transform=`, `dtype=` and `memory_format=`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torchvision import tv_tensors


def _kind(leaf: Any) -> type:
    """The class of a tensor, or of the one that a leaf of a packed batch will become."""
    if isinstance(leaf, torch.Tensor):
        return type(leaf)
    extras = getattr(leaf, "extras", None)
    return extras[0] if extras else getattr(leaf, "kind", torch.Tensor)


def image_places(leaves: list[Any]) -> list[int]:
    """The tensors that are batches of images, and not the masks, depth maps or heat maps that travel with them.

    Of those that could be, colour wins over one channel, then float over uint8, then what torchvision marks as an
    image. Others of the winner's dtype and channels are further views.
    """
    ranked = [
        (at, (leaf.shape[1], leaf.dtype.is_floating_point, issubclass(_kind(leaf), tv_tensors.Image)), leaf.dtype)
        for at, leaf in enumerate(leaves)
        if not getattr(leaf, "is_nested", False)
        and len(leaf.shape) == 4
        and leaf.shape[1] in (1, 3)
        and (leaf.dtype.is_floating_point or leaf.dtype == torch.uint8)
        and not issubclass(_kind(leaf), tv_tensors.Mask)
    ]
    if not ranked:
        return []
    _, best, best_dtype = max(ranked, key=lambda entry: entry[1])
    return [at for at, rank, dtype in ranked if (rank, dtype) == (best, best_dtype)]


def restyled(images: torch.Tensor, dtype: torch.dtype | None, layout: torch.memory_format | None) -> torch.Tensor:
    made = images.to(dtype=dtype, memory_format=layout or torch.preserve_format)
    made = made.contiguous(memory_format=layout) if layout else made
    return made if type(made) is type(images) else made.as_subclass(type(images))  # A tv_tensor loses its class.


def takes_images_only(transform: Callable[..., Any]) -> bool:
    """kornia's modules take a tensor of images, not a batch with its labels."""
    if type(transform) is torch.nn.Sequential:
        return any(map(takes_images_only, transform))
    return type(transform).__module__.partition(".")[0] == "kornia"
