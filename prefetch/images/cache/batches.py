"""A whole batch of decoded images with a usual recipe, made without running a transform for each sample."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, default_collate
from torchvision import datasets

from ...datasets.known import inherits
from ...monitor.stats import DEVICE, BatchStats
from ..pixels import CACHE, PACKED, Placed
from ..record.stand_ins import deferred, recorded_of
from ..recorded import PIL, Bulk, RecordedImage, RecordedTensor
from ..sink import Sink
from ..view import Axis, View
from . import bulk
from .index import Entry
from .stock import Stock, array_of, is_folder

_CHECKED_SAMPLES = 16
_MEAN_PIXELS = 1 << 20  # From a host cache, larger images are better resized by the worker.


class _Samples(NamedTuple):
    heights: np.ndarray
    widths: np.ndarray
    targets: Any
    place: Callable[[View, Sink], Placed]


def _one(view: View, at: int) -> View:
    def pick(numbers: Any) -> Any:
        return numbers[at].item() if isinstance(numbers, np.ndarray) and numbers.ndim else numbers

    rows, columns = (Axis(*map(pick, axis)) for axis in (view.rows, view.columns))
    return view._replace(rows=rows, columns=columns, down_first=bool(pick(view.down_first)))


class CachedBatches:
    def __init__(self, stock: Stock, takes_in_bulk: Callable[[RecordedImage], bool]) -> None:
        self._stock = stock
        self._takes_in_bulk = takes_in_bulk
        # The bulk draws rest on how torch turns its generator's words into numbers, so they are used
        # only after they have matched this recipe's own draws in this process.
        self._checked: bulk.Recipe | None = None
        self._agrees = False

    def make(self, indices: Sequence[int], stats: BatchStats) -> Any:
        """The collated batch, or None with the generator untouched."""
        dataset, rows = self._stock.dataset, indices
        try:
            while inherits(dataset, Subset):
                dataset, rows = dataset.dataset, [dataset.indices[row] for row in rows]
            keys = np.asarray(rows)
        except (IndexError, TypeError, ValueError):  # Reading the samples one by one raises it where it belongs.
            return None
        recipe = bulk.recipe_of(getattr(dataset, "transform", None))
        if recipe is None or (recipe == self._checked and not self._agrees):
            return None
        if keys.ndim != 1 or keys.dtype.kind != "i" or not keys.size or keys.min() < 0:
            return None
        samples = self._files(dataset, keys) if is_folder(dataset) else self._arrays(dataset, keys)
        if samples is None or dataset.target_transform is not None:
            return None

        start = torch.get_rng_state()
        example = recorded_of(self._stock[indices[0]][0])
        view = None
        if example is not None and example.form != PIL and not example.erasures and self._takes_in_bulk(example):
            torch.set_rng_state(start)
            view = bulk.draw_views(recipe, example, samples.heights, samples.widths)
            if view is not None and recipe != self._checked:
                self._checked, self._agrees = recipe, self._check(recipe, example, indices, samples, start)
        if example is None or view is None or not self._agrees:
            torch.set_rng_state(start)
            return None
        for name in example.names:
            stats.place(name, DEVICE)
        shape = (len(keys), example.channels, example.height, example.width)
        whole = Bulk(example.levels, example.in_floats, lambda sink: (view, samples.place(view, sink)))
        return [deferred(RecordedTensor(shape, example.levels.dtype, whole)), samples.targets]

    def _files(self, dataset: datasets.DatasetFolder, keys: np.ndarray) -> _Samples | None:
        if keys.max() >= len(dataset.samples):
            return None
        reader, entries = self._stock.reader, []
        paths, labels = zip(*[dataset.samples[key] for key in keys.tolist()])
        for path in paths:
            entry = reader.rgb_entry(path)
            if entry is None:
                return None
            entries.append(entry)
        _, _, offsets, heights, widths, _, _ = np.array(entries).T
        targets = default_collate(labels)  # type: ignore[arg-type]
        if not reader.index.on_host:
            return _Samples(heights, widths, targets, lambda view, sink: Placed(CACHE, offsets, 3 * widths, 3, 1))
        if (heights * widths).mean() > _MEAN_PIXELS:
            return None
        return _Samples(heights, widths, targets, functools.partial(self._send, entries))

    def _send(self, entries: list[Entry], view: View, sink: Sink) -> Placed:
        """Copies the part of each image that is resized, or all of it, into the batch."""
        top, left, heights, widths = (
            np.broadcast_to(n, len(entries))
            for n in (view.rows.start, view.columns.start, view.rows.length, view.columns.length)
        )
        sizes = heights * widths * 3
        offset, memory = sink.allocate(int(sizes.sum()))
        starts = np.cumsum(sizes) - sizes
        for entry, (start, y, x, height, width) in zip(entries, np.c_[starts, top, left, heights, widths].tolist()):
            window = self._stock.reader.index.pixels(entry)[y : y + height, x : x + width]
            np.ndarray(window.shape, np.uint8, memory, start)[:] = window
        return Placed(PACKED, offset + starts - (top * widths + left) * 3, widths * 3, 3, 1)

    def _arrays(self, dataset: Any, keys: np.ndarray) -> _Samples | None:
        array, max_side = array_of(dataset), self._stock.reader.max_side
        if array is None or keys.max() >= min(len(array), len(dataset.targets)):
            return None
        _, height, width, channels = array.shape
        if max_side is not None and max(height, width) > max_side:
            return None
        if not isinstance(dataset, datasets.MNIST):
            targets = default_collate([dataset.targets[key] for key in keys.tolist()])
        elif isinstance(dataset.targets, torch.Tensor) and dataset.targets.ndim == 1:
            targets = dataset.targets[keys].long()
        else:
            targets = torch.tensor([int(dataset.targets[key]) for key in keys.tolist()])

        def place(view: View, sink: Sink) -> Placed:
            origins = sink.put(array[keys]) + height * width * channels * np.arange(len(keys))
            return Placed(PACKED, origins, width * channels, channels, channels // 3)

        return _Samples(np.full(len(keys), height), np.full(len(keys), width), targets, place)

    def _check(
        self,
        recipe: bulk.Recipe,
        example: RecordedImage,
        indices: Sequence[int],
        samples: _Samples,
        start: torch.Tensor,
    ) -> bool:
        end, count = torch.get_rng_state(), min(len(indices), _CHECKED_SAMPLES)
        torch.set_rng_state(start)
        recorded_images = [recorded_of(self._stock[index][0]) for index in indices[:count]]
        after_theirs = torch.get_rng_state()
        torch.set_rng_state(start)
        view = bulk.draw_views(recipe, example, samples.heights[:count], samples.widths[:count])
        agrees = view is not None and torch.equal(torch.get_rng_state(), after_theirs)
        for at, recorded in enumerate(recorded_images):
            # An image that needed no resize on the device is described differently.
            if view is not None and recorded is not None and recorded.first_view.method == view.method:
                agrees = agrees and _one(view, at) == recorded.first_view
        torch.set_rng_state(end)
        return agrees
