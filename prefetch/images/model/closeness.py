"""How far a recorded image may be from the stock one. docs/images.md has the promises that this keeps."""

from __future__ import annotations

import math
from typing import NamedTuple

INEXACT_LEVELS = 2  # How far one inexact op may be from the stock result.
OUTLIERS = 0.005  # The share of an image's values that may be farther, where a tie can show as more than that.
JUMP = math.inf  # The gain of a step that can turn one level into any number, as a threshold does.


class Closeness(NamedTuple):
    levels: float = 0
    only_at_ties: bool = True  # Whether all but a few values are the stock ones, so that a jump changes only a few.
    has_outliers: bool = False

    def then(self, own: Closeness, gain: float, *, in_floats: bool) -> Closeness:
        """After a step that is so close by itself, and that multiplies a difference in its input by at most `gain`."""
        if in_floats:  # Nothing is rounded to a level, but hardly a value has the stock one's last bit.
            own = Closeness(only_at_ties=False, has_outliers=own.has_outliers)
        if self == EXACT:
            return own
        levels = self.levels * (1 if gain == JUMP else gain)
        if not in_floats:
            levels += INEXACT_LEVELS  # Even an exact step may round two close inputs apart.
        has_outliers = self.has_outliers or own.has_outliers or gain == JUMP
        return Closeness(levels, self.only_at_ties and own.only_at_ties, has_outliers)


EXACT = Closeness()
# The library's arithmetic in another order, so a value that lies on the edge between two levels may fall either way.
TIES = Closeness(INEXACT_LEVELS)
# Likewise for a position on the edge between two pixels, whose levels may be anything.
NEIGHBOURS = Closeness(has_outliers=True)
# Other arithmetic than the library's, so any value may be a level off.
ROUNDING = Closeness(INEXACT_LEVELS, only_at_ties=False)
