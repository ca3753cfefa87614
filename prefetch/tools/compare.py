"""Runs a DataLoader unwrapped and wrapped, on the same draws, and says how they differ."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from .._options import check_count
from .._seeding import OwnDraws
from .._torch_private import copy_of_loader
from ..epochs.samplers import length_of, rehearsal_of, samplers_in
from ..images import image_places
from ..prefetcher import CudaPrefetcher
from ..readers.base import is_plain_loader
from ..transport import tree
from .plan import Plan
from .timing import queued_batches, time_batches

# They are meant to change the batches, so there would be nothing to compare.
_LEFT_OUT = ("seed", "augment", "batch_transform")
# The bounds of docs/images.md: so many levels of 255, for all but this share of an image batch's values.
_LEVELS, _OUTLIERS = 2, 0.005
_END = object()


@dataclass(frozen=True)
class Comparison:
    """Prints as a verdict.

    Attributes:
        matches: The batches are identical, or their images are within the documented bounds and the rest identical.
        largest_difference: Between any two values, in the batches' own units.
        mismatch: What differed first, or "".
        stock_seconds, wrapped_seconds: For one batch on the device, once an epoch is under way. If the epoch
            is shorter than twice the workers' queues, its start is counted too.
    """

    matches: bool
    largest_difference: float
    mismatch: str
    batches: int
    stock_seconds: float
    wrapped_seconds: float
    plan: Plan
    left_out: tuple[str, ...]

    def __repr__(self) -> str:
        if not self.matches:
            verdict = f"The batches DO NOT match: {self.mismatch}."
        elif self.largest_difference:
            verdict = f"All {self.batches} batches match, with their pixels within the documented bounds."
        else:
            verdict = f"All {self.batches} batches are identical."
        speeds = (
            f"Unwrapped: {1 / self.stock_seconds:,.1f} batches a second. Wrapped: {1 / self.wrapped_seconds:,.1f}, "
            f"which is {self.stock_seconds / self.wrapped_seconds:.2f}x."
        )
        notes = [f"{name}= was left out, since it is meant to change the batches." for name in self.left_out]
        return "\n".join(
            [f"{verdict} Largest difference: {self.largest_difference:.3g}.", speeds, *notes, f"\n{self.plan}"]
        )


def _twin(loader: DataLoader[Any]) -> Any:
    """A loader that starts where this one stands, and whose sampler moves nothing of the user's."""
    chain = rehearsal_of(loader)
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return copy_of_loader(loader, persistent_workers=False, **({} if chain is None else {name: chain[0]}))


def _on_own_draws(loader: Any, generators: list[torch.Generator], count: int) -> Iterator[Any]:
    draws = OwnDraws(0, generators)
    with draws:
        batches = iter(loader)
    for _ in range(count):
        with draws:
            batch = next(batches, _END)
        if batch is _END:
            return
        yield batch


def _is_same_frame(one: Any, other: Any) -> bool:
    """For batches whose tensors were taken out."""
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other, equal_nan=one.dtype.kind == "f")
    if isinstance(one, Mapping):
        return _is_same_frame(list(one.items()), list(other.items()))
    if isinstance(one, (list, tuple)):
        return len(one) == len(other) and all(map(_is_same_frame, one, other))
    if type(one).__eq__ is object.__eq__ or dataclasses.is_dataclass(one):
        return not hasattr(one, "__dict__") or _is_same_frame(vars(one), vars(other))
    return bool(one == other) or (one != one and other != other)


def _differences(want: Any, got: Any, dtype: torch.dtype | None) -> tuple[float, str]:
    """The largest difference, and what is past the bounds, if anything."""
    (wanted, rebuild_want), (gotten, rebuild_got) = tree.flatten(want), tree.flatten(got)
    if len(wanted) != len(gotten) or not _is_same_frame(
        *(f([None] * len(wanted)) for f in (rebuild_want, rebuild_got))
    ):
        return 0.0, "what it holds beside its tensors differs"
    largest, mismatch, images = 0.0, "", image_places(wanted)
    for place, (one, other) in enumerate(zip(wanted, gotten)):
        one = one.to(dtype) if dtype and place in images else one
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return largest, f"tensor {place} is {other.dtype} {tuple(other.shape)}, not {one.dtype} {tuple(one.shape)}"
        one, other = (tensor.detach().to(other.device).to_dense().as_subclass(torch.Tensor) for tensor in (one, other))
        unequal = (one != other) & ((one == one) | (other == other))
        if not unequal.any():
            continue
        gaps = (one[unequal].cpu().double() - other[unequal].cpu().double()).abs().nan_to_num(torch.inf)
        largest = max(largest, gaps.max().item())
        is_image = one.ndim >= 3 and (one.is_floating_point() or one.dtype == torch.uint8)
        if not is_image or (gaps > _LEVELS * _level_of(one)).sum() > _OUTLIERS * one.numel():
            mismatch = mismatch or f"tensor {place} differs in {len(gaps):,} of its {one.numel():,} values"
    return largest, mismatch


def _level_of(images: torch.Tensor) -> float:
    """What one level of 255 has become, going by the range of the values."""
    if not images.is_floating_point():
        return 1.0
    low, high = images.min().item(), images.max().item()
    return max((high - low) / 255 * 1.001, torch.finfo(images.dtype).eps * max(-low, high))


def compare(loader: DataLoader[Any], batches: int = 20, **options: Any) -> Comparison:
    """Check on your own data that wrapping keeps the batches, and see what it gains. The result is printed too.

    The global random generators and the loader's position are left as they were.

    Args:
        loader: A plain DataLoader, or a CudaPrefetcher around one, whose options are then used.
        batches: How many batches are compared, and how many are timed.
        options: For CudaPrefetcher.
    """
    check_count("batches", batches, 2)
    if isinstance(loader, CudaPrefetcher):
        loader, options = loader.loader, {**vars(loader._options), **options}
    if not is_plain_loader(loader):
        raise TypeError(
            f"compare needs a plain DataLoader, which it can run twice alike, not a {type(loader).__name__}"
        )
    left_out = tuple(name for name in _LEFT_OUT if options.pop(name, None) is not None)
    held = (getattr(holder, "generator", None) for holder in (loader, *samplers_in(loader)))
    generators = list(dict.fromkeys(value for value in held if isinstance(value, torch.Generator)))
    largest, mismatch, count = 0.0, "", 0
    with CudaPrefetcher(_twin(loader), **options) as wrapped:
        sides = [_on_own_draws(side, generators, batches) for side in (_twin(loader), wrapped)]
        with contextlib.closing(sides[0]), contextlib.closing(sides[1]):  # type: ignore[type-var]
            for count, (want, got) in enumerate(itertools.zip_longest(*sides, fillvalue=_END), 1):
                gap, wrong = _differences(want, got, wrapped.dtype)
                largest, mismatch = max(largest, gap), mismatch or (wrong and f"in batch {count}, {wrong}")

        def move(batch: Any) -> None:
            for tensor in tree.flatten(batch)[0]:
                tensor.to(wrapped.device, non_blocking=True)

        with OwnDraws(0, generators, once=True):
            queued = queued_batches(loader)
            times = [time_batches(side, move, max(batches, queued), queued) for side in (_twin(loader), wrapped)]
        # The workers make all of a short epoch at once, so only its whole time means anything.
        length = count if count < batches else length_of(loader)
        seconds = [
            (first + each * (length - 1)) / length if length and length < 2 * queued else each for first, each in times
        ]
        result = Comparison(not mismatch, largest, mismatch, count, seconds[0], seconds[1], wrapped.plan(), left_out)
    print(result)
    return result
