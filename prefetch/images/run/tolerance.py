"""An image that was also made the stock way, and how far a back end's may be from it."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch

from ..model.closeness import INEXACT_LEVELS, OUTLIERS
from ..model.recorded import RecordedImage, RecordedTensor, WholeBatch

_FLOAT_LEVELS = 0.1  # What float32 loses in a large warp. It counts only for an image that is all but flat.


class Tolerance(NamedTuple):
    level: float  # The most that one level changes a value.
    levels: float
    outliers: float
    of_range: float = 0  # A share of the stock image's own range, which is allowed on top.

    def excess(self, got: torch.Tensor, want: torch.Tensor) -> float:
        """The largest difference in levels if the two are too far apart, else 0."""
        if got.shape != want.shape:
            return math.inf
        floats = [torch.finfo(side.dtype).eps for side in (got, want) if side.dtype.is_floating_point]
        got, want = got.double().nan_to_num(), want.to(got.dtype).double().nan_to_num()
        # A vectorised function may round its last bit differently in a table and in an image.
        allowed = (self.levels * self.level if self.levels else 0) + 2 * max(floats, default=0) * want.abs()
        allowed += self.of_range * (want.max() - want.min())
        difference = (got - want).abs()
        beyond, may_be = int((difference > allowed).sum()), math.ceil(self.outliers * want[0].numel()) * len(want)
        return difference.max().item() / (self.level or 1) if beyond > may_be else 0


def tolerance_of(image: RecordedImage) -> Tolerance:
    level, closeness = image.levels.slope, image.closeness
    if image.exact:
        return Tolerance(level, 0, 0)
    outliers = OUTLIERS if closeness.has_outliers else 0
    if image.in_floats:
        return Tolerance(level, closeness.levels + _FLOAT_LEVELS, outliers, INEXACT_LEVELS / 255)
    return Tolerance(level, closeness.levels, outliers)


class Bounds(NamedTuple):
    """What is promised of one tensor that has an inexact image."""

    image_shape: tuple[int, int, int]
    tolerances: list[Tolerance | None]  # For each image, or for all. None if it is exact.

    def first_beyond(self, got: torch.Tensor, want: torch.Tensor) -> int | None:
        """The number of the first image that is too far from the stock one."""
        pairs = zip(got.reshape(-1, *self.image_shape), want.reshape(-1, *self.image_shape))
        for number, ((ours, theirs), tolerance) in enumerate(zip(pairs, itertools.cycle(self.tolerances))):
            if tolerance.excess(ours, theirs) if tolerance else not torch.equal(ours.nan_to_num(), theirs.nan_to_num()):
                return number
        return None


def bounds_of(tensor: RecordedTensor) -> Bounds | None:
    """None if the whole tensor is exact."""
    rows = [tensor.rows.first] if isinstance(tensor.rows, WholeBatch) else tensor.rows
    each = [tolerance_of(row) if isinstance(row, RecordedImage) and not row.exact else None for row in rows]
    inexact = [tolerance for tolerance in each if tolerance is not None]
    if inexact and tensor.mixes:  # Each image then has parts of two.
        loosest = Tolerance(*map(max, zip(*inexact)))
        each = [loosest._replace(outliers=2 * loosest.outliers)]
    return Bounds(tensor.image_shape, each) if inexact else None


# A kind of call or of step, with its name or number.
Case = tuple[str, str | int]


class Sample(NamedTuple):
    output: int
    row: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    stock: int  # The offset of the stock result in the slot.
    tolerance: Tolerance
    transforms: str
    cases: frozenset[Case]  # Those that it shows to be right.
