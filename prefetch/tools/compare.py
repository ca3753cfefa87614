"""Runs a DataLoader unwrapped and wrapped, on the same draws, and says how they differ."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader

from .._intercepting import Serving, serve_nothing
from .._options import Cache, check_count
from .._seeding import OwnDraws
from .._torch_private import Settings, copy_of_loader
from ..engine import Engine
from ..epochs.samplers import length_of, rehearsal_of, samplers_in
from ..images import Bounds, image_places
from ..prefetcher import CudaPrefetcher
from ..readers.base import is_plain_loader
from ..serving.inside import loader_inside, why_not_servable
from ..serving.server import why_not_served
from ..transport import tree
from .inquiry import plan_of
from .plan import Plan
from .timing import queued_batches, time_batches

# They are meant to change the batches, so there would be nothing to compare.
_LEFT_OUT = ("seed", "augment", "batch_transform")
_END = object()


@dataclass(frozen=True)
class Comparison:
    """Prints as a verdict.

    Attributes:
        matches: The batches are identical, or each image that is not promised to be is within its own bounds.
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
    _owner: str = ""

    def __repr__(self) -> str:
        if not self.matches:
            verdict = f"The batches DO NOT match: {self.mismatch}."
        elif self.largest_difference:
            verdict = f"All {self.batches} batches match, with their pixels within the documented bounds."
        else:
            verdict = (
                f"All {self.batches} batches are identical." if self.batches != 1 else "The one batch is identical."
            )
        speeds = (
            f"Unwrapped: {1 / self.stock_seconds:,.1f} batches a second. Wrapped: {1 / self.wrapped_seconds:,.1f}, "
            f"which is {self.stock_seconds / self.wrapped_seconds:.2f}x."
        )
        notes = [f"{name}= was left out, since it is meant to change the batches." for name in self.left_out]
        notes += [f"This is the {self._owner}'s first DataLoader alone, without its own code."] * bool(self._owner)
        return "\n".join(
            [f"{verdict} Largest difference: {self.largest_difference:.3g}.", speeds, *notes, f"\n{self.plan}"]
        )


def _copy_of(loader: DataLoader[Any]) -> Any:
    """A loader that starts where this one stands, and whose sampler moves nothing of the user's."""
    chain = rehearsal_of(loader)
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return copy_of_loader(loader, persistent_workers=False, **({} if chain is None else {name: chain[0]}))


def _on_own_draws(loader: Any, generators: list[torch.Generator], count: int) -> Generator[Any, None, None]:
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
    if one == other or (one != one and other != other):
        return True
    # An __eq__ of its own may still go by identity, as torch_geometric's does.
    return bool(getattr(one, "__dict__", None)) and _is_same_frame(vars(one), vars(other))


def _differences(want: Any, got: Any, dtype: torch.dtype | None, bounds: dict[int, Bounds]) -> tuple[float, str]:
    """The largest difference, and what is past the bounds, if anything. A tensor that has none must be identical."""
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
        if place not in bounds:
            mismatch = mismatch or f"tensor {place} differs in {len(gaps):,} of its {one.numel():,} values"
        elif (number := bounds[place].first_beyond(other.cpu(), one.cpu())) is not None:
            mismatch = mismatch or f"image {number} of tensor {place} is beyond its bounds"
    return largest, mismatch


def _pairs(sides: list[Any], generators: list[torch.Generator], count: int) -> Iterator[tuple[Any, Any]]:
    stock, wrapped = (_on_own_draws(side, generators, count) for side in sides)
    with contextlib.closing(stock), contextlib.closing(wrapped):
        yield from itertools.zip_longest(stock, wrapped, fillvalue=_END)


class _Owner:
    """Stands for a loader's own code, so that its DataLoader is served as it would be underneath that."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)


class _Stock(_Owner):
    """Even in a program whose DataLoaders are all served."""

    def __iter__(self) -> Iterator[Any]:
        with Serving(serve_nothing):
            return iter(self.loader)


class _Found(BaseException):
    pass


def _settings_inside(loader: Any) -> Settings:
    """If no attribute shows its DataLoader, the loader is run until it starts one."""
    inner, reason = loader_inside(loader), "it iterates no DataLoader"

    def stop(kind: type, started: Any) -> None:
        raise _Found(why_not_served(kind, started), started)

    if inner is not None:
        reason = why_not_servable(inner)
    elif isinstance(loader, Iterator):
        reason = "an iterator gives its batches only once"
    elif isinstance(loader, Iterable):
        try:
            with Serving(stop), OwnDraws(0, once=True):
                next(iter(loader), None)
        except _Found as found:
            reason, inner = found.args
    if reason:
        raise TypeError(
            f"compare cannot run a {type(loader).__name__} both ways, because {reason}. Give it a plain DataLoader, "
            "or a loader that has one inside."
        )
    return Settings().take_from(inner)


def compare(loader: Iterable[Any], batches: int = 20, **options: Any) -> Comparison:
    """Check on your own data that wrapping keeps the batches, and see what it gains. The result is printed too.

    The global random generators and the loader's position are left as they were.

    Args:
        loader: A DataLoader, or a CudaPrefetcher around one, whose options are then used. Of a loader that has code
            of its own, such as timm's, the DataLoader inside is compared, since that code runs alike both ways.
        batches: How many batches are compared, and how many are timed. With `cache=`, two epochs are compared.
        options: For CudaPrefetcher.
    """
    check_count("batches", batches, 2)
    if isinstance(loader, CudaPrefetcher):
        loader, options = loader.loader, {**vars(loader._options), **options}
    if is_plain_loader(loader):
        return _compared(cast(DataLoader[Any], loader), batches, options, "")
    return _compared(_settings_inside(loader), batches, options, type(loader).__name__)


def compare_served(settings: Settings, **options: Any) -> Comparison:
    """For a DataLoader of a launched script."""
    return _compared(settings, 20, options, "script")


def _reader_of(wrapped: CudaPrefetcher) -> Engine:
    """The engine that reads the dataset."""
    return next(iter(wrapped._adapter.inner_engines), wrapped._engine)


def _compared(loader: DataLoader[Any], batches: int, options: dict[str, Any], owner: str) -> Comparison:
    left_out = tuple(name for name in _LEFT_OUT if options.pop(name, None) is not None)
    cache = options.get("cache")
    if isinstance(cache, Cache) and cache.max_side is not None:
        options["cache"], left_out = dataclasses.replace(cache, max_side=None), (*left_out, "max_side")
    held = (getattr(holder, "generator", None) for holder in (loader, *samplers_in(loader)))
    generators = list(dict.fromkeys(value for value in held if isinstance(value, torch.Generator)))
    largest, mismatch, count, compared = 0.0, "", 0, 0
    with CudaPrefetcher(_Owner(_copy_of(loader)) if owner else _copy_of(loader), **options) as wrapped:
        sides = [_Stock(_copy_of(loader)), wrapped]

        # On the same draws, the second pass meets the images that the first one left in the cache.
        for which in ("", " of the second epoch")[: 1 + (cache is not None)]:
            for count, (want, got) in enumerate(_pairs(sides, generators, batches), 1):
                gap, wrong = _differences(want, got, options.get("dtype"), _reader_of(wrapped).meter.last.bounds or {})
                largest, mismatch = max(largest, gap), mismatch or (wrong and f"in batch {count}{which}, {wrong}")
            compared += count

        def move(batch: Any) -> None:
            for tensor in tree.flatten(batch)[0]:
                tensor.to(wrapped.device, non_blocking=True)

        with OwnDraws(0, generators, once=True):
            queued = queued_batches(loader)
            times = [
                time_batches(side, move, max(batches, queued), queued, fewest=1)
                for side in (_Stock(_copy_of(loader)), wrapped)
            ]
        # The workers make all of a short epoch at once, so only its whole time means anything.
        length = count if count < batches else length_of(loader)
        seconds = [
            (first + each * (length - 1)) / length if length and length < 2 * queued else each for first, each in times
        ]
        plan = plan_of(_reader_of(wrapped))
        result = Comparison(not mismatch, largest, mismatch, compared, seconds[0], seconds[1], plan, left_out, owner)
    print(result)
    return result
