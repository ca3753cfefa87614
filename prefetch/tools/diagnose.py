"""Times a loader alone, a step alone and both together, and says what to change."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from .._options import check_count
from ..epochs.samplers import length_of
from ..prefetcher import CudaPrefetcher
from . import step as inside
from .borrow import borrowed
from .causes import INPUT_BOUND, Advice, Evidence, causes
from .duplicates import duplicated, fingerprint, repeated_draws
from .inquiry import evidence_of
from .timing import queued_batches, time_batches

_STEP_REPEATS = 10
_FILLED = 0.6  # A GPU that works for less of a step than this is waiting for the host.
_SYNC_COSTS = 0.9  # With a sync in the step, for less than this.


@dataclass(frozen=True)
class Diagnosis:
    """Prints as advice.

    Attributes:
        bound: "input" or "compute".
        loader_seconds, step_seconds, both_seconds: For one batch, once an epoch is under way.
        start_seconds: The wait for the first batch of an epoch after the first.
        advice: The edits to make, best first, each with a `cause`, a `text` and a `gain`.
    """

    bound: str
    loader_seconds: float
    step_seconds: float
    both_seconds: float
    start_seconds: float
    advice: list[Advice]

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        times = (f"{1000 * seconds:.3g} ms" for seconds in (self.loader_seconds, self.step_seconds, self.both_seconds))
        head = "{}-bound. A batch takes {} with the loader alone, {} with the step alone and {} with both."
        lines = [f"  {number}. {advice}" for number, advice in enumerate(self.advice, 1)]
        return "\n".join(
            [head.format(self.bound.capitalize(), *times), *(lines or ["  No loader will make this run much faster."])]
        )


def _look_at_step(step: Callable[[], Any], seconds: float) -> list[Advice]:
    working = inside.gpu_seconds(step, 3) / seconds if torch.cuda.is_initialized() else 0
    if not working:
        return []
    places, gain = inside.host_syncs(step), 1 / min(working, 1)
    if places and working < _SYNC_COSTS:
        text = (
            f"The step makes the host wait for the GPU at {', '.join(places[:3])}, and the GPU works only "
            f"{working:.0%} of the time. Keep such values on the GPU, and read them every few hundred steps."
        )
        return [Advice("host-sync", text, gain)]
    if working < _FILLED:
        text = f"The GPU works only {working:.0%} of a step: the batch is too small to fill it. "
        text += "Raise batch_size, or use CUDA graphs."
        return [Advice("small-batch", text, gain)]
    return []


def _stages_of_stock(loader: Any, count: int) -> Evidence:
    """A stock loader keeps no counters, so our workers do its work once, on the CPU as it does."""
    with warnings.catch_warnings(), CudaPrefetcher(loader, "cpu", offload=False) as probe:
        warnings.simplefilter("ignore")
        for _ in itertools.islice(probe, count):
            pass
        facts = evidence_of(probe._engine, probe._adapter.inner_engines)
    if facts.is_gathered and probe._engine.source.takes_over:  # Which the stock loader does not do.
        stages = {**facts.stages, "dataset": facts.busy}
        facts = dataclasses.replace(facts, stages=stages, cpu=facts.busy, is_gathered=False, workers=loader.num_workers)
    edit = "wrap the loader in CudaPrefetcher, which runs torchvision's on the GPU"
    return dataclasses.replace(facts, cpu_transforms=facts.cpu_transforms and edit)


def diagnose(loader: Iterable[Any], step: Callable[[Any], Any], *, batches: int = 30) -> Diagnosis:
    """Find out why training with `loader` is slow.

    `step(batch)` really runs, about twice `batches` times: if it updates weights, they change.
    Under DDP, call this on every rank.

    Args:
        loader: A CudaPrefetcher, a DataLoader, or any iterable that can be iterated again.
        step: One training step, given a batch as the loader yields it.
        batches: How many batches each measurement takes.
    """
    check_count("batches", batches, 2)
    if not callable(step):
        raise TypeError(f"step must be a function that trains on one batch, not {step!r}")
    if isinstance(getattr(loader, "loader", loader), Iterator):
        raise TypeError(
            "diagnose iterates several times, and an iterator gives its batches once; give the loader itself"
        )
    workers = getattr(loader, "num_workers", 0)
    queued = queued_batches(loader)
    count = -(-batches // max(workers, 1)) * max(workers, 1)
    with borrowed(loader) as copy:
        prints = []
        for batch in itertools.islice(copy, max(2 * workers, 4)):
            prints.append(fingerprint(batch))
        alone = time_batches(copy, lambda batch: None, count, queued)[1]
        time_batches([batch] * 3, step, 2, 1)
        stepping = time_batches([batch] * (_STEP_REPEATS + 1), step, _STEP_REPEATS, 1)[1]
        start, both = time_batches(copy, step, count, queued)
        if isinstance(copy, CudaPrefetcher):
            facts = evidence_of(copy._engine, copy._adapter.inner_engines)
            if facts.has_seed:  # Here the epoch before was cut short, which a real one is not.
                start = 0.0
        else:
            facts = _stages_of_stock(copy, queued + count)

    epoch = length_of(loader)
    starting = max(start - both, 0) / (start + both * epoch) if epoch else 0.0
    waiting = starting + (1 - starting) * max(1 - stepping / both, 0) * (alone > INPUT_BOUND * stepping)
    advice = causes(dataclasses.replace(facts, waiting=waiting, starting=starting))
    of_step = _look_at_step(lambda: step(batch), stepping)
    advice = advice + of_step if waiting > 0.5 else of_step + advice
    repeat = duplicated(prints, workers, isinstance(getattr(loader, "dataset", loader), IterableDataset))
    repeats = [found for found in (repeat, repeated_draws(loader)) if found]
    bound = "input" if waiting > INPUT_BOUND else "compute"
    return Diagnosis(bound, alone, stepping, both, start, [*repeats, *advice])
