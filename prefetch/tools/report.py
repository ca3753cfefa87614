"""Where the time went."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._machine import size_text
from ..monitor.stats import Span
from .causes import Advice


@dataclass(frozen=True)
class Report:
    """Prints as advice. Times are in seconds, from the second batch of the first epoch on.

    Attributes:
        bound: "input" if over a tenth of the time went to waiting for batches, else "compute".
        wait_share: That share. On a GPU it is the GPU's waiting, not the host's.
        stages: The time of each stage, summed over the workers.
        worker_busy: The share of their time that the workers spent on batches.
        epoch_starts: The wait for the first batch of each of the last hundred epochs.
        file_wait: The time for which workers that read files were kept waiting, summed over them.
        guesses: How many files were read ahead. `right_guesses` of them were then opened.
        memory: Bytes in the ring and in the cache.
        failed: How many samples on_error="replace" replaced. `failures` has their errors, by index.
        restarts: How many killed workers were restarted.
        advice: At most two edits, each with a `cause`, a `text` and a `gain`.
    """

    bound: str
    wait_share: float
    batches: int
    seconds: float
    stages: dict[str, float]
    workers: int
    worker_busy: float
    epoch_starts: list[float]
    memory: dict[str, int]
    failed: int
    failures: dict[str, str]
    restarts: int
    advice: list[Advice]
    device: str
    _spans: Callable[[], list[Span]] = dataclasses.field(compare=False)
    file_wait: float = 0.0
    guesses: int = 0
    right_guesses: int = 0

    def as_dict(self) -> dict[str, Any]:
        """Plain data, which json.dumps takes."""
        plain = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {**plain, "advice": [dataclasses.asdict(advice) for advice in self.advice]}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """A timeline of the last 200 batches, for Perfetto or chrome://tracing."""
        spans = self._spans()
        origin = min((span.start for span in spans), default=0.0)
        tracks = {track: number for number, track in enumerate(sorted({span.track for span in spans}), 1)}
        events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": self.device}}]
        events += [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": n, "args": {"name": t}} for t, n in tracks.items()
        ]
        events += [
            {
                "ph": "X",
                "name": name,
                "pid": 1,
                "tid": tracks[track],
                "ts": 1e6 * (start - origin),
                "dur": 1e6 * (end - start),
            }
            for track, name, start, end in spans
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def __repr__(self) -> str:
        if self.batches < 2:
            return "Too few batches have been delivered to say anything."
        verdict = f"{self.bound.capitalize()}-bound on {self.device}: {self.wait_share:.0%} of {self.seconds:.1f} s"
        stages = ", ".join(
            f"{stage} {1000 * seconds / self.batches:.3g}" for stage, seconds in self.stages.items() if seconds
        )
        lines = [f"{verdict} went to waiting for input, over {self.batches:,} batches."]
        lines += [f"  {number}. {advice}" for number, advice in enumerate(self.advice, 1)] or [
            "  No loader will make this run much faster."
        ]
        lines.append(f"Milliseconds a batch: {stages or 'none'}")
        if self.workers:
            lines.append(f"Workers: {self.workers}, busy {self.worker_busy:.0%} of the time, {self.restarts} restarted")
        if self.file_wait or self.guesses:
            right = f"{self.guesses:,} read ahead, {self.right_guesses:,} of them rightly guessed"
            lines.append(f"Wait for files: {self.file_wait:.2f} s; {right if self.guesses else 'none read ahead'}")
        lines.append(f"Wait for an epoch's first batch: {', '.join(f'{s:.3f}' for s in self.epoch_starts[-5:])} s")
        lines.append(f"Memory: {', '.join(f'{name} {size_text(size)}' for name, size in self.memory.items())}")
        if self.failed:
            lines.append(f"Replaced samples: {self.failed}")
            lines += [f"  {sample}: {message}" for sample, message in list(self.failures.items())[:10]]
        return "\n".join(lines)
