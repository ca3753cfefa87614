"""A whole batch of cached images with a usual recipe, made without a Python call for each sample."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate
from torchvision import datasets

from ...datasets.known import inherits
from ...monitor.stats import DEVICE, BatchStats
from ..pixels import CACHE, PACKED, Placed, Sink
from ..record.stand_ins import deferred, recorded_of
from ..recorded import PIL, Bulk, RecordedImage, RecordedTensor
from ..view import Axis, View
from . import bulk
from . import index as column
from .reader import Cached, tag_of

_CHECKED_SAMPLES = 32
_MEAN_PIXELS = 1 << 20  # From a host cache, larger images are better resized by the worker.


def _one(view: View, at: int, count: int) -> View:
    rows, columns = (Axis(*(int(np.broadcast_to(n, count)[at]) for n in axis)) for axis in view[:2])
    return view._replace(rows=rows, columns=columns, down_first=bool(np.broadcast_to(view.down_first, count)[at]))


class CachedBatches:
    def __init__(self, cached: Cached) -> None:
        self._cached = cached
        # The bulk draws rest on how torch turns its generator's words into numbers, so they are
        # used only after they have matched the transforms' own draws in this process.
        self._agrees: bool | None = None

    def make(self, indices: Sequence[int], stats: BatchStats) -> Any:
        """The collated batch, or None with the generator untouched."""
        dataset, rows = self._cached.dataset, indices
        while inherits(dataset, Subset):
            dataset, rows = dataset.dataset, [dataset.indices[row] for row in rows]
        if self._agrees is False or dataset is not self._cached.leaves[0] or dataset.target_transform is not None:
            return None
        recipe, cache, keys = bulk.recipe_of(dataset.transform), self._cached.index, np.asarray(rows, np.int64)
        if recipe is None or keys.min() < 0 or keys.max() >= min(len(dataset), len(cache.entries) - 1):
            return None
        entries = cache.entries[keys].T
        heights, widths = entries[column.HEIGHT], entries[column.WIDTH]
        if not entries[column.READY].all() or (cache.on_host and (heights * widths).mean() > _MEAN_PIXELS):
            return None
        if isinstance(dataset, datasets.DatasetFolder):
            paths, labels = zip(*[dataset.samples[key] for key in keys.tolist()])
            if list(map(tag_of, paths)) != entries[column.TAG].tolist():
                return None
            targets = default_collate(labels)  # type: ignore[arg-type]
        elif isinstance(dataset, datasets.MNIST):
            targets = torch.as_tensor(dataset.targets)[keys].long()
        else:
            targets = default_collate([dataset.targets[key] for key in keys.tolist()])

        start = torch.get_rng_state()
        example = recorded_of(self._cached[indices[0]][0])
        view = None
        if example is not None and example.form != PIL and not example.erasures:
            torch.set_rng_state(start)
            view = bulk.draw_views(recipe, example, heights, widths)
            if view is not None and self._agrees is None:
                self._agrees = self._check(recipe, example, indices, entries, start)
        if example is None or view is None or not self._agrees:
            torch.set_rng_state(start)
            return None
        for name in example.names:
            stats.place(name, DEVICE)
        shape = (len(keys), example.channels, example.height, example.width)
        return [
            deferred(
                RecordedTensor(
                    shape,
                    example.levels.dtype,
                    Bulk(example.levels, functools.partial(self._compile, example, view, entries)),
                )
            ),
            targets,
        ]

    def _check(
        self, recipe: bulk.Recipe, example: RecordedImage, indices: Any, entries: np.ndarray, start: torch.Tensor
    ) -> bool:
        end, count = torch.get_rng_state(), min(len(indices), _CHECKED_SAMPLES)
        torch.set_rng_state(start)
        recorded_images = [recorded_of(self._cached[index][0]) for index in indices[:count]]
        after_theirs = torch.get_rng_state()
        torch.set_rng_state(start)
        view = bulk.draw_views(recipe, example, entries[column.HEIGHT, :count], entries[column.WIDTH, :count])
        agrees = view is not None and torch.equal(torch.get_rng_state(), after_theirs)
        for at, recorded in enumerate(recorded_images):
            # An image that needed no resize on the device is described differently.
            if view is not None and recorded is not None and recorded.first_view.method == view.method:
                agrees = agrees and _one(view, at, count) == recorded.first_view
        torch.set_rng_state(end)
        return agrees

    def _compile(self, example: RecordedImage, view: View, entries: np.ndarray, sink: Sink) -> tuple[View, Placed]:
        channels = int(entries[column.CHANNELS, 0])
        placed = Placed(CACHE, entries[column.OFFSET], entries[column.WIDTH] * channels, channels, channels // 3)
        if self._cached.index.on_host:
            placed = self._send(view, entries, placed, sink)
        return view, placed

    def _send(self, view: View, entries: np.ndarray, placed: Placed, sink: Sink) -> Placed:
        """Copies the part of each image that is resized, or all of it, into the batch."""
        count, pixel = entries.shape[1], placed.pixel
        top, left, heights, widths = (
            np.broadcast_to(n, count)
            for n in (view.rows.start, view.columns.start, view.rows.length, view.columns.length)
        )
        sizes = heights * widths * pixel
        offset, memory = sink.allocate(int(sizes.sum()))
        starts = np.cumsum(sizes) - sizes
        boxes = np.stack([starts, top, left, heights, widths], 1).tolist()
        for entry, (start, y, x, height, width) in zip(entries.T.tolist(), boxes):
            window = self._cached.index.pixels(entry)[y : y + height, x : x + width]
            np.ndarray(window.shape, np.uint8, memory, start)[:] = window
        return Placed(PACKED, offset + starts - (top * widths + left) * pixel, widths * pixel, pixel, placed.channel)
