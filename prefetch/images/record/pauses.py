"""When recording costs a pipeline more than it saves, it pauses."""

from __future__ import annotations

from ..model import ledger

_TRIED_SAMPLES = 64  # Before a small loss counts.
_MOST_LOSS = 5e6  # A larger one counts at once.
_MOST_CREDIT = 5e8  # Earlier gains make up for a few awkward samples, but not for a changed recipe.
_BATCHES_BETWEEN_TRIES = 256  # A dataset may change its transforms.


class Pauses:
    def __init__(self, *, is_allowed: bool) -> None:
        self._is_allowed = is_allowed
        self._ledger = ledger.Ledger()
        self._samples = 0
        self._left = 0  # Batches of the present pause.

    def start_batch(self) -> bool:
        """Whether to read it without recording."""
        account = ledger.current.ledger = self._ledger
        if self._left:
            self._left -= 1
            account.balance = 0
        elif self._has_lost() or (account.balance == 0 and self._samples >= _TRIED_SAMPLES):
            self._pause()
        account.balance = min(account.balance, _MOST_CREDIT)
        return self._left > 0

    def end_sample(self) -> bool:
        """Whether a pause begins here. Work is saved before it is spent, so a loss so far will not be made up."""
        self._samples += 1
        ledger.current.ledger = self._ledger  # The dataset may have read from another prefetcher.
        return not self._left and self._has_lost() and self._pause()

    def _has_lost(self) -> bool:
        return self._ledger.balance < (0 if self._samples >= _TRIED_SAMPLES else -_MOST_LOSS)

    def _pause(self) -> bool:
        """Once recording shows in the pixels it goes on, or a resumed run might get others."""
        if self._is_allowed and not self._ledger.shows:
            self._left = _BATCHES_BETWEEN_TRIES
        return self._left > 0
