"""ToTensor, Normalize, casts and any other elementwise function, as a table of what each of the 256 levels becomes.

The table is made by running the function itself on a ramp, so its values are the stock ones to the bit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

# A recipe has a few tables. One that changes its mean for every sample must not fill the memory.
_MOST_REMEMBERED = 64

# A table whose steepest step is this many times its mean one counts as having a jump.
_MOST_GAIN = 4

_NARROW = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.float16, torch.bfloat16, torch.float32)
DTYPES = (*_NARROW, torch.int32, torch.int64, torch.float64)
LARGEST_INTEGER = 1 << 53  # That a float64 holds.


def carrier(dtype: torch.dtype) -> torch.dtype:
    """The float that carries values of this dtype to the device without loss."""
    return torch.float32 if dtype in _NARROW else torch.float64


def _is_near(values: np.ndarray, line: np.ndarray) -> bool:
    """Within float32's rounding, even for a float64 table, which may have been a float32 one before."""
    return bool(np.abs(values - line).max() <= 8 * np.finfo(np.float32).eps * np.abs(line).max())


def _has_same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    """0.0 equals -0.0, but dividing by them does not give the same."""
    return one.dtype == other.dtype and torch.equal(*(side.contiguous().view(torch.uint8) for side in (one, other)))


def _remember(known: dict[Hashable, Any], key: Hashable | None, value: Any) -> None:
    if key is not None:
        if len(known) >= _MOST_REMEMBERED:
            known.clear()
        known[key] = value


class Levels:
    def __init__(self, table: torch.Tensor, used: int = 256) -> None:
        self.table = table  # channels x 1 x 256
        self.dtype = table.dtype
        self.used = used  # No pixel has a level from here on, as in a mask's palette.
        self.as_bits: dict[torch.dtype, np.ndarray] = {}  # The table in other dtypes, for the native back end.
        self._next: dict[Hashable, Levels] = {}
        self._keeps_fractions: dict[Hashable, bool] = {}

    @functools.cached_property
    def values(self) -> np.ndarray:
        return self.table.to(carrier(self.dtype)).numpy().ravel()

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        return self.values.reshape(-1, 256).astype(np.float64)

    @functools.cached_property
    def _slopes(self) -> tuple[np.ndarray, np.ndarray]:
        """For each channel, the most that one level changes the output, and the most that it would with no jump."""
        rows = np.nan_to_num(self._rows, posinf=0, neginf=0)
        return np.abs(np.diff(rows)).max(1), _MOST_GAIN * np.ptp(rows, axis=1) / 255

    @functools.cached_property
    def has_jump(self) -> bool:
        return bool(np.greater(*self._slopes).any()) or not np.isfinite(self._rows).all()

    @functools.cached_property
    def slope(self) -> float:
        """The most that one level changes the output, other than at a jump."""
        return float(np.minimum(*self._slopes).max())

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether mixing levels comes to the same as mixing their values."""
        if self.dtype not in (torch.float32, torch.float64) or not np.isfinite(self._rows).all():
            return False
        return _is_near(self._rows, np.linspace(self._rows[:, 0], self._rows[:, -1], 256, axis=1))

    @functools.cached_property
    def is_unit(self) -> bool:
        """Whether this is ToTensor's table, give or take the last bit."""
        return self.is_linear and bool(np.abs(self._rows * 255 - np.arange(256)).max() < 1e-3)

    def then(self, key: Hashable | None, function: Callable[[torch.Tensor], torch.Tensor]) -> Levels:
        """The levels after `function`. Calls with equal keys, but for None, must have equal functions."""
        levels = self._next.get(key)
        if levels is None:
            table = function(self.table.clone()).as_subclass(torch.Tensor)
            same = (old for old in (self, *RAW.values()) if _has_same_bits(table, old.table))
            levels = next(same, None) or Levels(table, 256 if table.is_floating_point() else self.used)
            _remember(self._next, key, levels)
        return levels

    def keeps_fractions(self, key: Hashable | None, function: Callable[[torch.Tensor], torch.Tensor]) -> bool:
        """Whether, after `function`, a level with a fraction still has the value that lies between its neighbours'."""
        keeps = self._keeps_fractions.get(key)
        if keeps is None:
            after = self.then(key, function)
            # Rounding leaves a ramp of whole numbers as it is, and shows only between them.
            between = function(self._between())
            if after.dtype in (torch.float16, torch.bfloat16):  # Only a cast, after which nothing more may come.
                keeps = self.is_linear and torch.equal(between, self._between().to(after.dtype))
            else:
                keeps = self.is_linear and after.is_linear and _is_near(between.numpy(), after._between().numpy())
            _remember(self._keeps_fractions, key, keeps)
        return keeps

    def _between(self) -> torch.Tensor:
        """The values that a linear table has for levels with a fraction."""
        shares = torch.linspace(0.3 / 255, 254.7 / 255, 256, dtype=torch.float64, device="cpu")
        return torch.lerp(self.table[..., :1].double(), self.table[..., -1:].double(), shares).to(self.dtype)

    def with_values(self, values: Sequence[float]) -> tuple[Levels, tuple[int, ...]] | None:
        """For each channel a level that gives its value, in these levels or in a longer palette."""
        matches = self._rows[:, : self.used] == np.array(values)[:, None]
        if matches.any(1).all():
            return self, tuple(matches.argmax(1).tolist())
        if self.used == 256:
            return None
        table = self.table.clone()
        table[:, 0, self.used] = torch.tensor(values, dtype=torch.float64, device="cpu")
        return Levels(table, self.used + 1), (self.used,) * len(values)

    def look_up(self, image: torch.Tensor) -> torch.Tensor:
        """The values of a uint8 image of channels x height x width."""
        return self.table[:, 0].gather(1, image.flatten(1).long()).view(image.shape)


with torch.inference_mode(False):
    RAW = {n: Levels(torch.arange(256, dtype=torch.uint8, device="cpu").repeat(n, 1, 1)) for n in (1, 3)}
