"""Reads torchvision's own classification datasets, whose code is known to do nothing but look an image up.

A whole batch of them can therefore be made at once. MNIST and CIFAR are decoded in memory already, so their arrays
are read as they are now and nothing of them is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate
from torchvision import datasets
from torchvision.datasets import folder

from ....datasets.known import inherits, part_at
from ....monitor.stats import BatchStats
from ...model.source import SourceBatch
from ...model.unhooked import Unhooked
from ...run.large_images import is_oversized
from ...sources.cache.images import Decoded
from ...sources.cache.max_side import shrunk_array
from ...sources.cache.reader import CacheReader
from ...sources.memory import ArrayBatch
from ...sources.opened import opens_as_usual
from ..pillow.lazy_images import lazy_image

# Gives a batch's paths back one by one. Whatever the taker does with each counts as reading that sample.
Watched = Callable[[Sequence[str]], Iterable[str]]

_LOADERS = (folder.default_loader, folder.pil_loader)


def _is_folder(dataset: Any) -> bool:
    return inherits(dataset, datasets.DatasetFolder) and dataset.loader in _LOADERS


def _array_of(dataset: Any) -> np.ndarray | None:
    """The images of MNIST, CIFAR or a relative, as count x height x width x channels."""
    if inherits(dataset, datasets.MNIST):
        data = dataset.data
        if type(data) is torch.Tensor and data.dtype == torch.uint8 and data.ndim == 3 and data.is_cpu:
            return data.numpy()[..., None]
    elif inherits(dataset, datasets.CIFAR10):
        data = dataset.data
        if isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.shape[3:] == (3,):
            return data
    return None


def _leaves_of(dataset: Any) -> list[Any]:
    if inherits(dataset, Subset):
        return _leaves_of(dataset.dataset)
    if inherits(dataset, ConcatDataset):
        return [leaf for part in dataset.datasets for leaf in _leaves_of(part)]
    return [dataset]


def is_known(dataset: Any) -> bool:
    return all(_is_folder(leaf) or _array_of(leaf) is not None for leaf in _leaves_of(dataset))


def has_arrays(dataset: Any) -> bool:
    """Whether its images are decoded already."""
    return all(_array_of(leaf) is not None for leaf in _leaves_of(dataset))


def why_not_cacheable(dataset: Any, stats: BatchStats) -> str:
    """Why cache= would keep nothing of this dataset, or "". `stats` are those of its batches."""
    if stats.can_cache or "cache" in stats.decoders or is_known(dataset):
        return ""
    return (
        f"{type(dataset).__name__} opens no image that can be kept, which is a still one that Image.open, "
        "decode_image or cv2.imread decodes"
    )


class KnownDataset:
    """Nothing about the dataset is remembered, so an edit to it shows as soon as it would unwrapped."""

    def __init__(self, dataset: Any, cache: CacheReader | None, watched: Watched) -> None:
        self._dataset, self._watched = dataset, watched
        self._cache, self._max_side = cache, None if cache is None else cache.max_side

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        dataset, index = _leaf_at(self._dataset, index)
        array = _array_of(dataset)
        if array is None or not isinstance(index, (int, np.integer)):
            return dataset[index]
        with Unhooked():
            pixels = shrunk_array(array[index].copy(), self._max_side, is_photo=True)
        target = int(dataset.targets[index]) if isinstance(dataset, datasets.MNIST) else dataset.targets[index]
        image: Any = lazy_image(Decoded(pixels))
        if dataset.transform is not None:
            image = dataset.transform(image)
        return image, target if dataset.target_transform is None else dataset.target_transform(target)

    def rows_of(self, indices: Sequence[int]) -> tuple[Any, np.ndarray] | None:
        """The dataset within any Subsets, and these samples' rows in it."""
        dataset = self._dataset
        try:
            while inherits(dataset, Subset):
                dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
            rows = np.asarray(indices)
        except (IndexError, TypeError, ValueError):  # Reading the samples one by one raises it where it belongs.
            return None
        return (dataset, rows) if rows.ndim == 1 and rows.dtype.kind == "i" and rows.size and rows.min() >= 0 else None

    def all_at_once(self, dataset: Any, rows: np.ndarray) -> tuple[SourceBatch, Any] | None:
        """For what rows_of() gave: the images and the collated targets, if the images are decoded already."""
        found = self._files(dataset, rows) if _is_folder(dataset) else self._arrays(dataset, rows)
        return found if found is not None and dataset.target_transform is None else None

    def _files(self, dataset: datasets.DatasetFolder, rows: np.ndarray) -> tuple[SourceBatch, Any] | None:
        if self._cache is None or rows.max() >= len(dataset.samples):
            return None
        if not opens_as_usual(dataset.loader):
            return None
        paths, labels = zip(*[dataset.samples[row] for row in rows.tolist()])
        images = self._cache.all_as_rgb(self._watched(paths))
        if images is None or (self._cache.index.on_host and is_oversized((images.heights * images.widths).mean(), 0)):
            return None
        return images, default_collate(labels)  # type: ignore[arg-type]

    def _arrays(self, dataset: Any, rows: np.ndarray) -> tuple[SourceBatch, Any] | None:
        array, max_side = _array_of(dataset), self._max_side
        if array is None or rows.max() >= min(len(array), len(dataset.targets)):
            return None
        _, height, width, _ = array.shape
        if max_side is not None and max(height, width) > max_side:
            return None
        if not isinstance(dataset, datasets.MNIST):
            targets = default_collate([dataset.targets[row] for row in rows.tolist()])
        elif isinstance(dataset.targets, torch.Tensor) and dataset.targets.ndim == 1:
            targets = dataset.targets[rows].long()
        else:
            targets = torch.tensor([int(dataset.targets[row]) for row in rows.tolist()])
        return ArrayBatch(array[rows]), targets


def _leaf_at(dataset: Any, index: Any) -> tuple[Any, Any]:
    while isinstance(index, (int, np.integer, torch.Tensor)):
        if isinstance(index, torch.Tensor):
            if index.ndim or index.dtype != torch.int64:
                break
            index = int(index)
        if inherits(dataset, Subset):
            dataset, index = dataset.dataset, dataset.indices[index]
        elif inherits(dataset, ConcatDataset) and -len(dataset) <= index < len(dataset):
            dataset, index = part_at(dataset.datasets, dataset.cumulative_sizes, int(index))
        else:
            break
    return dataset, index
