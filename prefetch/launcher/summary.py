"""The few lines that a launched program prints as it exits."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.util
import os
import sys
from dataclasses import dataclass, field
from typing import Any

from .._machine import rank_and_world
from ..images import offloaded, reasons
from ..monitor.meter import Meter
from ..monitor.stats import CPU, HELD, Times
from ..serving.server import likeness
from ..transport.following import Follower

_MOST_SHOWN, _MOST_KEPT = 6, 64  # Loaders.
_MOST_REASONS = 3
_A_BRIEF_TRY = 128  # Files. Any one wait starts the reading ahead for about as many.


@dataclass
class Record:
    """For all loaders that look alike."""

    name: str
    meter: Meter = field(default_factory=Meter)
    times: Times = field(default_factory=Times)
    notes: dict[str, None] = field(default_factory=dict)
    follower: Follower | None = None
    why_not: str = ""
    cache: str = ""  # What it held at the end of the last epoch.

    def lines(self) -> list[str]:
        if not self.meter.batches:
            return [f"{self.name} ran as it is, because {self.why_not}."]
        meter, follower = self.meter, self.follower
        assert follower is not None
        starts = (meter.first_start or 0) + meter.later_starts
        waited, seconds = starts + (self.times.starved if follower.is_async else meter.waited), starts + meter.wall
        workers = f"{meter.workers or 'no'} worker{'s' * (meter.workers != 1)}"
        lines = [
            f"{self.name}: {meter.batches:,} batch{'es' * (meter.batches > 1)}, {workers}. "
            f"The loop waited {min(waited, seconds):.1f} s of {seconds:.1f} s."
        ]
        moved, stayed = offloaded(meter.total.transforms), reasons(meter.total.transforms, CPU, HELD, advice=False)
        if moved:
            lines.append(f"  Moved to {follower.place or 'native code'}: {', '.join(moved)}.")
        whys = list(dict.fromkeys(stayed.values()))
        for why in whys[:_MOST_REASONS]:
            names = [name for name in stayed if stayed[name] == why]
            some = " for some samples" * all(name in moved for name in names)
            lines.append(f"  Not moved{some}: {', '.join(names)}, because {why}.")
        if rest := [name for name in stayed if stayed[name] in whys[_MOST_REASONS:]]:
            lines.append(f"  Not moved, for other reasons: {', '.join(rest)}.")
        if not moved and not stayed:
            lines.append("  Nothing moved: we saw no transform that is made of calls to Pillow or torchvision.")
        if moved and follower.why_on_host:
            lines.append(f"  The GPU did not take them: {follower.why_on_host}.")
        if "gpu" in meter.total.decoders:
            lines.append("  The GPU decoded the JPEGs.")
        if meter.total.right_guesses > max(meter.total.samples / 2, _A_BRIEF_TRY):
            lines.append(f"  {meter.total.right_guesses:,} files were read ahead.")
        if self.cache:
            lines.append(f"  {self.cache}")
        return lines + [f"  {note[0].upper()}{note[1:]}" for note in list(self.notes)[:_MOST_REASONS]]


class Summary:
    def __init__(self) -> None:
        self._records: dict[tuple[Any, ...], Record] = {}
        self._pid = 0
        self._is_first_rank = True

    def record_of(self, loader: Any) -> Record:
        if self._pid != os.getpid():
            self._pid, self._records = os.getpid(), {}
            multiprocessing.util.Finalize(None, self._print, exitpriority=0)  # A forked child runs no atexit handler.
        self._is_first_rank = self._is_first_rank and is_first_rank()  # The process group may be gone by the end.
        kind, dataset, size, *_ = key = likeness(loader)
        name = f"{kind}({dataset}{'' if size is None else f' of {size:,}'})"
        if key not in self._records and len(self._records) >= _MOST_KEPT:
            name, key = "Other loaders", ()
        return self._records.get(key) or self._records.setdefault(key, Record(name))

    def note_cache(self, meter: Meter, held: str) -> None:
        for record in self._records.values():
            if record.meter is meter:
                record.cache = f"The cache holds {held}."

    def lines(self) -> list[str]:
        records = [record for record in self._records.values() if record.meter.batches or record.why_not]
        shown = sorted(records, key=lambda record: -record.meter.batches)[:_MOST_SHOWN]
        lines = [line for record in records if any(record is one for one in shown) for line in record.lines()]
        return lines + [f"{len(records) - len(shown)} more loaders gave fewer batches."] * (len(records) > len(shown))

    def _print(self) -> None:
        if self._is_first_rank and (lines := self.lines()):
            with contextlib.suppress(OSError, ValueError):  # The script may have closed it.
                print("\n".join(f"cuda-prefetch: {line}" for line in lines), file=sys.stderr, flush=True)


def is_first_rank() -> bool:
    """Without a process group, a launcher's variable says so, or the number that torch.multiprocessing.spawn gave."""
    rank, world = rank_and_world()
    if world > 1:
        return rank == 0
    started = vars(multiprocessing.current_process())
    if getattr(started.get("_target"), "__module__", "") == "torch.multiprocessing.spawn":
        return started["_args"][1] == 0
    return os.environ.get("LOCAL_RANK", "0") in ("0", "-1")
