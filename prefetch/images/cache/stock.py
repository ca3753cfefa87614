"""Reads torchvision's own classification datasets, whose code is known to do nothing but look an image up.

A whole batch of them can therefore be made at once. MNIST and CIFAR are decoded in memory already, so their arrays
are read as they are now and nothing of them is kept.
"""

from __future__ import annotations

import bisect
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset
from torchvision import datasets
from torchvision.datasets import folder

from ...datasets.known import inherits
from ..record.active import Suspended
from ..record.pillow_images import lazy_image
from .kept import Kept
from .reader import CacheReader
from .shrink import shrunk_array

_LOADERS = (folder.default_loader, folder.pil_loader)


def is_folder(dataset: Any) -> bool:
    return inherits(dataset, datasets.DatasetFolder) and dataset.loader in _LOADERS


def array_of(dataset: Any) -> np.ndarray | None:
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


def leaves_of(dataset: Any) -> list[Any]:
    if inherits(dataset, Subset):
        return leaves_of(dataset.dataset)
    if inherits(dataset, ConcatDataset):
        return [leaf for part in dataset.datasets for leaf in leaves_of(part)]
    return [dataset]


def is_stock(dataset: Any) -> bool:
    return all(is_folder(leaf) or array_of(leaf) is not None for leaf in leaves_of(dataset))


class Stock:
    """Nothing about the dataset is remembered, so an edit to it shows as soon as it would unwrapped."""

    def __init__(self, dataset: Any, reader: CacheReader) -> None:
        self.dataset = dataset
        self.reader = reader

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        dataset, index = _leaf_at(self.dataset, index)
        array = array_of(dataset)
        if array is None or not isinstance(index, (int, np.integer)):
            return dataset[index]
        with Suspended():
            pixels = shrunk_array(array[index].copy(), self.reader.max_side, is_photo=True)
        target = int(dataset.targets[index]) if isinstance(dataset, datasets.MNIST) else dataset.targets[index]
        image: Any = lazy_image(Kept(pixels))
        if dataset.transform is not None:
            image = dataset.transform(image)
        return image, target if dataset.target_transform is None else dataset.target_transform(target)


def _leaf_at(dataset: Any, index: Any) -> tuple[Any, Any]:
    while isinstance(index, (int, np.integer, torch.Tensor)):
        if isinstance(index, torch.Tensor):
            if index.ndim or index.dtype != torch.int64:
                break
            index = int(index)
        if inherits(dataset, Subset):
            dataset, index = dataset.dataset, dataset.indices[index]
        elif inherits(dataset, ConcatDataset) and -len(dataset) <= index < len(dataset):
            index %= len(dataset)
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            dataset, index = dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0)
        else:
            break
    return dataset, index
