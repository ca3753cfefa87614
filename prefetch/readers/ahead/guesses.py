"""Which files a sample will open, and whether such guesses have been right of late."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from .routes import as_key
from .seen import SeenFiles
from .templates import Templates

_RECENT = 16  # About how many samples the share of right guesses is taken over.
# Trust is lost below the first share and regained above the second. An anchor with two random images has a third.
_TOO_FEW, _ENOUGH = 0.2, 0.3


class Guesses:
    """The dataset may hold anything, so whatever goes wrong in here is only no guess."""

    def __init__(self, dataset: Any, seen: SeenFiles) -> None:
        self._templates, self._seen = Templates(dataset), seen
        self._right = 1.0
        self.are_trusted = True

    def of(self, index: Any) -> tuple[str, ...]:
        with contextlib.suppress(Exception):
            if (key := as_key(index)) is not None:
                return self._seen.get(key) or self._templates.guess(key)
        return ()

    def correct(self, index: Any, paths: Sequence[str]) -> bool:
        """With the files that the sample really opened. Whether that changes anything for the coming ones."""
        guessed, was_trusted, has_changed = self.of(index), self.are_trusted, False
        right = [path for path in guessed if path in paths]
        if guessed:
            self._right += (len(right) / len(guessed) - self._right) / _RECENT
            self.are_trusted = self._right > (_TOO_FEW if was_trusted else _ENOUGH)
        with contextlib.suppress(Exception):
            if paths and not len(right) == len(guessed) == len(paths) and (key := as_key(index)) is not None:
                # Of files that were seen once, those that did not come again were drawn at random.
                self._seen.put(key, right if right and self._seen.get(key) else paths)
                has_changed = self._templates.correct(key, paths)
        return has_changed or was_trusted != self.are_trusted
