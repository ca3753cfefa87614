"""Recording that gains nothing costs time, so it pauses."""

from __future__ import annotations

from ...monitor.stats import DEVICE, BatchStats

_FRUITLESS_SAMPLES = 64  # In a row, before the first pause.
_BATCHES_BETWEEN_TRIES = 256  # A dataset may change its transforms.


class Pauses:
    def __init__(self, *, is_allowed: bool) -> None:
        self.has_seen_images = False
        self._is_allowed = is_allowed  # Until something has moved.
        self._fruitless = self._paused = 0

    def is_due(self, last: BatchStats) -> bool:
        """Whether to read the next batch without recording. It is asked once a batch, with the last one's stats."""
        if self._is_allowed:
            self.has_seen_images |= bool(last.transforms or last.decoders)
            moved = any((DEVICE, "") in placed for placed in last.transforms.values())
            self._is_allowed = not moved and last.decoders <= {"pillow"}
            self._fruitless += last.samples
        self._paused += self._fruitless >= _FRUITLESS_SAMPLES
        return self._is_allowed and self._paused % _BATCHES_BETWEEN_TRIES != 0
