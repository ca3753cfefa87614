"""What a prefetcher checks as batches come: slow is never silent, and neither is failing."""

from __future__ import annotations

from typing import Any

from .._errors import WarnOnce
from .._machine import cores
from .._options import Options
from .._snapshot import Snapshot
from ..images import ImageSetup, Transforms, held_back, image_places, offloaded, why_not_cacheable, why_nothing_moves
from ..monitor.meter import Meter
from ..monitor.stats import BatchStats
from ..transport.packing import Batch
from .base import Source
from .map import MapSource
from .replace import FailureLimit


class Checks:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._warn = WarnOnce()
        self._limit = FailureLimit() if options.on_error == "replace" else None
        self._placements: Transforms = {}  # Of the batch before.
        self._has_started = self._has_delivered = False

    def before_epoch(self, source: Source) -> None:
        source.before_epoch(self._warn)
        is_first, self._has_started = not self._has_started, True
        if not is_first or self._options.seed is None or type(source) is not MapSource:
            return
        if Snapshot(source.loader.dataset, source.loader.collate_fn).has_own_generator:
            self._warn(
                "generator",
                "the dataset keeps a random generator of its own, which seed= does not reach. If it draws from that "
                "for each sample, a resumed run gets other batches. Draw from torch, numpy.random or random instead.",
            )

    def after_batch(self, source: Source, batch: Batch, meter: Meter, images: ImageSetup) -> None:
        stats = batch.stats
        assert stats is not None
        for message in stats.warnings:
            self._warn(message, message)
        if self._limit is not None:
            self._limit.count(stats, self._warn)
        if not self._has_delivered:
            self._check_first(source, batch, meter, images.device.type == "cuda")
            self._has_delivered = True
            if self._options.cache is not None and (reason := why_cache_is_empty(source, stats)):
                self._warn("cache", f"cache= has nothing to keep: {reason}.")
            if offloaded(stats.transforms) and images.warning:
                self._warn("images", images.warning)
        if stats.transforms != self._placements:
            self._placements = stats.transforms
            if message := held_back(stats.transforms):
                self._warn("offload", f"{message}. See plan().")

    def _check_first(self, source: Source, batch: Batch, meter: Meter, is_gpu: bool) -> None:
        transforms, offload = meter.total.transforms, self._options.offload
        dataset, has_moved = getattr(source.loader, "dataset", None), bool(offloaded(transforms))
        assert batch.stats is not None
        if offload is True and not has_moved and not batch.stats.kept_exact:
            raise ValueError(f"offload=True, but nothing can move: {reason_for(source, meter.total)}.")
        if not is_gpu or not (transforms or image_places(batch.tensors)):
            return
        has_own_transform = transforms or any("transform" in name for name in _settings(dataset))
        if offload is not False and not has_moved and has_own_transform and not batch.stats.kept_exact:
            self._warn("offload", f"the images are transformed on the CPU: {reason_for(source, meter.total)}.")
        is_loading_here = source.takes_over and not source.workers and self._options.cache is None
        if is_loading_here and (meter.total.decoders or has_own_transform):
            self._warn(
                "workers",
                "the DataLoader has no workers, so the GPU waits while this process loads images. "
                f"Give it num_workers={max(1, int(cores()))}.",
            )


def why_cache_is_empty(source: Source, stats: BatchStats) -> str:
    return why_not_cacheable(source.loader.dataset, stats) if source.is_by_sample else ""


def reason_for(source: Source, stats: BatchStats) -> str:
    """Why no transform is offloaded."""
    return source.why_nothing_moves() or why_nothing_moves(stats.transforms)


def _settings(dataset: Any) -> list[str]:
    """The names of the attributes that are set, on a dataset and on those that it wraps."""
    found = {name: value for name, value in getattr(dataset, "__dict__", {}).items() if value is not None}
    return [*found, *(_settings(found["dataset"]) if "dataset" in found else [])]
