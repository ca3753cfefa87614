"""What each recorded tensor of a batch is to become. Every back end fills this plan, and none decides any of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..model.mixes import Mix, mix
from ..model.recorded import RecordedTensor


class Output(NamedTuple):
    """It also takes the tensor's place in a batch that the device has yet to finish."""

    number: int
    shape: tuple[int, ...]
    image_shape: tuple[int, int, int]
    recorded_as: torch.dtype
    written_as: torch.dtype
    dtype: torch.dtype  # What the caller is to get.
    channels_last: bool
    mixes: tuple[Mix, ...]
    kind: type[torch.Tensor]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def within(self, flat: torch.Tensor, offset: int = 0) -> torch.Tensor:
        """A tensor of its shape and strides, on the elements from `offset` on."""
        return flat.as_strided(self.shape, _strides(self.shape, self.channels_last), flat.storage_offset() + offset)

    def finish(self, written: torch.Tensor, result: torch.Tensor) -> None:
        """What follows the writing of its images. The two are one tensor, unless their dtypes differ."""
        mix(written, self.mixes)
        if result is not written:
            result.copy_(written)

    def in_class(self, result: torch.Tensor) -> torch.Tensor:
        return result if self.kind is torch.Tensor else result.as_subclass(self.kind)


# Each output with what it is made of. The n-th has the number n.
Plan = Sequence[tuple[Output, RecordedTensor]]


def output_for(
    number: int,
    tensor: RecordedTensor,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
) -> Output:
    """With the `memory_format` if that costs no pass of its own. Otherwise staging converts it."""
    dtype, image_shape = dtype or tensor.dtype, tensor.image_shape
    # Mixing comes before the cast, as it would have on the CPU. And torch rounds a float64 twice to narrow it.
    written_as = tensor.dtype if tensor.mixes or tensor.dtype == torch.float64 else dtype
    channels_last = tensor.channels_last if memory_format is None else memory_format == torch.channels_last
    # Planes that were recorded one by one are written one by one, so they cannot be interleaved.
    channels_last = channels_last and image_shape == tensor.shape[-3:]
    return Output(
        number, tensor.shape, image_shape, tensor.dtype, written_as, dtype, channels_last, tensor.mixes, tensor.kind
    )


@functools.lru_cache(256)
def _strides(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    strides = [math.prod(shape[at + 1 :]) for at in range(len(shape))]
    if channels_last:
        strides[-3:] = 1, shape[-1] * shape[-3], shape[-3]
    return tuple(strides)
