"""Copies of tensors that nothing can tell from the originals."""

from __future__ import annotations

import torch

from ._torch_private import has_memory_to_itself

# A few values far apart, such as a column of a mapped file, are copied without the gaps between them.
LARGEST_SPREAD = 1 << 30
_WORTH_ASKING = 1 << 15  # Bytes.


def is_plain(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def spread_out(values: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if sum((size - 1) * step for size, step in zip(values.shape, strides)) * values.element_size() > LARGEST_SPREAD:
        return values.clone()
    spread = values.new_empty_strided(values.shape, strides)
    once = tuple(slice(None if step else 1) for step in strides)
    spread[once] = values[once]
    return spread


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """clone(), but with the strides kept even where they leave gaps or overlap."""
    if type(tensor) is not torch.Tensor or not is_plain(tensor) or tensor.is_contiguous() or tensor.requires_grad:
        return tensor.clone()
    return spread_out(tensor, tensor.stride())


def make_own(tensors: list[torch.Tensor], places: list[int]) -> None:
    """Puts a copy in each of these places, but for a large one whose memory turns out to be nobody else's."""
    for at in places:
        tensor = tensors[at]
        is_bare = type(tensor) is torch.Tensor and is_plain(tensor) and not (tensor.requires_grad or vars(tensor))
        if is_bare and tensor.is_cpu and tensor.nbytes >= _WORTH_ASKING:
            tensor = tensors[at] = tensor.data  # Another object, so that the first dies unless somebody has it.
            if has_memory_to_itself(tensor):
                continue
        tensors[at] = copy_of(tensor)
