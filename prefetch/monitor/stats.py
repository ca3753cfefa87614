"""What happened while one batch was made. It travels with the batch, for plan() and report()."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# What plan() says about a transform: (place, reason).
Placement = tuple[str, str]

DEVICE = "device"
CPU = "cpu"  # On the CPU, and holding nothing else there.
HELD = "held"  # On the CPU though it could have moved. The reason names the edit that frees it.
BESIDE = "beside"  # On the CPU, but with no work on pixels.


TRACED_BATCHES = 200  # How far back a timeline goes.


class Times:
    """Seconds on the device's own clock."""

    starved = 0.0  # The caller's stream had finished its work and had no batch yet.
    copy = 0.0
    augment = 0.0


class Span(NamedTuple):
    track: str
    name: str
    start: float  # perf_counter() seconds.
    end: float


@dataclass(slots=True)
class BatchStats:
    # In the order of their first call.
    transforms: dict[str, set[Placement]] = field(default_factory=dict)
    decoders: set[str] = field(default_factory=set)
    decodes_windows: bool = False  # Whether only a part of some image was decoded.
    can_cache: bool = False  # Whether some image was decoded in a way that cache= sees.
    failures: list[tuple[str, str]] = field(default_factory=list)  # (sample, message)
    warnings: list[str] = field(default_factory=list)  # For the main process to give.
    samples: int = 0
    # Wall-clock seconds. `dataset` is what is left of __getitem__ after the three before it.
    read: float = 0.0
    decode: float = 0.0
    transform: float = 0.0
    dataset: float = 0.0
    collate: float = 0.0
    # perf_counter() at both ends, which all processes of a machine share, and CPU seconds between.
    started: float = 0.0
    finished: float = 0.0
    cpu: float = 0.0
    queued: float = 0.0  # Seconds that it waited for a core.
    blocked: float = 0.0  # Seconds that it waited for anything else, such as storage.
    # While files are read ahead: how many the dataset opened, how many were guessed, and how many of those rightly.
    files: int = 0
    guesses: int = 0
    right_guesses: int = 0
    worker: int | None = None
    restarts: int = 0  # Of workers, since the batch before.
    kept_exact: bool = False  # Whether a step stayed on the CPU only so that its result would be close enough.
    # For compare: by a tensor's place in the batch, how far each of its images may be from the stock one, if at all.
    bounds: dict[int, Any] | None = None

    def place(self, name: str, where: str, reason: str = "") -> None:
        self.transforms.setdefault(name, set()).add((where, reason))

    def add_decoding(self, decoder: str, started: float, *, is_window: bool = False) -> None:
        self.decodes_windows |= is_window
        self.can_cache = True
        self.decode += time.perf_counter() - started
        self.decoders.add(decoder)

    def note_waits(self, running: float, queued: float) -> None:
        """At its end, with the seconds for which its thread ran and waited for a core."""
        self.queued, self.blocked = queued, max(time.perf_counter() - self.started - running - queued, 0.0)

    def itemised(self) -> float:
        return self.read + self.decode + self.transform + self.dataset + self.collate

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return BatchStats, tuple(getattr(self, name) for name in self.__slots__)
