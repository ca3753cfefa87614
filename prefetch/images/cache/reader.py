"""Reads a known image dataset through the cache.

Only a dataset whose __getitem__ is torchvision's own can be cached. There we know that the image
is fixed until `transform` gets it, so the cache cannot freeze an augmentation.
"""

from __future__ import annotations

import bisect
import os
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from torch.utils.data import ConcatDataset, Subset
from torchvision import datasets
from torchvision.datasets import folder

from ...datasets.known import inherits
from ..decode.files import Files, lazy_image
from ..pixels import CACHE, Pixels, Placed, Sink, Upload, Window, from_pil, interleaved, to_pil
from . import index as column
from .index import CacheIndex


def leaves_of(dataset: Any) -> list[Any]:
    """The datasets that hold the images. Raises if one of them cannot be cached."""
    if inherits(dataset, Subset):
        return leaves_of(dataset.dataset)
    if inherits(dataset, ConcatDataset):
        return list({id(leaf): leaf for part in dataset.datasets for leaf in leaves_of(part)}.values())
    name = type(dataset).__name__
    if inherits(dataset, datasets.DatasetFolder):
        if dataset.loader in (folder.default_loader, folder.pil_loader):
            return [dataset]
        cause = f"{name} has a loader of its own"
    elif inherits(dataset, datasets.MNIST) or inherits(dataset, datasets.CIFAR10):
        return [dataset]
    else:
        cause = f"{name} has a __getitem__ of its own"
    raise ValueError(
        f"cache= cannot be used: {cause}, which may draw random numbers, and a cache would freeze them. It works "
        "for ImageFolder, MNIST, CIFAR, TensorDataset and ArrayDataset, and for a Subset of those."
    )


def tag_of(path: Any) -> int:
    """Guards against a dataset whose list of files was changed."""
    return zlib.crc32(os.fsencode(path))


class _Whole(Pixels):
    """A decoded image. Its only metadata, cached or not, is its EXIF orientation."""

    def __init__(self, shape: Any, orientation: int, pixels: Callable[[], np.ndarray]) -> None:
        self.height, self.width, self.channels = shape
        self._orientation = orientation
        self._pixels = pixels

    def read(self, window: Window) -> np.ndarray:
        return window.of(self._pixels())

    def info(self) -> dict[str, bytes]:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = self._orientation
        return {"exif": exif.tobytes()} if self._orientation > 1 else {}


class _OnDevice(_Whole):
    on_device = True

    def __init__(self, key: int, entry: list[int], pixels: Callable[[], np.ndarray]) -> None:
        super().__init__(entry[column.HEIGHT : column.ORIENTATION], entry[column.ORIENTATION], pixels)
        self._key = key
        self._entry = entry

    def place(self, window: Window, sink: Sink) -> Placed:
        if not self._entry[column.READY]:
            pixels = self._pixels()
            offset, memory = sink.allocate(pixels.size)
            memory.reshape(pixels.shape)[:] = pixels
            sink.uploads.append(Upload(self._key, offset, pixels.size, self._entry[column.OFFSET]))
        return interleaved(CACHE, self._entry[column.OFFSET], self.whole, self.channels)


class Cached:
    def __init__(self, dataset: Any, index: CacheIndex, max_side: int | None, files: Files) -> None:
        self.dataset = dataset
        self.index = index
        self._max_side = max_side
        self._files = files
        self.leaves = leaves_of(dataset)
        self._first_keys = dict(zip(map(id, self.leaves), np.cumsum([0, *map(len, self.leaves)]).tolist()))

    def _resolve(self, index: Any) -> tuple[Any, int]:
        dataset: Any = self.dataset
        while id(dataset) not in self._first_keys:
            if inherits(dataset, Subset):
                dataset, index = dataset.dataset, dataset.indices[index]
            else:
                index = range(len(dataset))[index]
                part = bisect.bisect_right(dataset.cumulative_sizes, index)
                dataset, index = dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0)
        return dataset, range(len(dataset))[index]

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        dataset, index = self._resolve(index)
        if isinstance(dataset, datasets.DatasetFolder):
            path, target = dataset.samples[index]
            tag = tag_of(path)
        else:
            target = int(dataset.targets[index]) if isinstance(dataset, datasets.MNIST) else dataset.targets[index]
            tag = 0
        source = self._source(dataset, index, tag)
        image: Any = lazy_image(source, source.info)
        if dataset.transform is not None:
            image = dataset.transform(image)
        return image, target if dataset.target_transform is None else dataset.target_transform(target)

    def _source(self, dataset: Any, index: int, tag: int) -> _Whole:
        cache, key = self.index, self._first_keys[id(dataset)] + index
        if key >= len(cache.entries) - 1:
            raise ValueError("the dataset has grown since its cache was made; call close() to start a new one")
        entry = cache.entries[key].tolist()
        if entry[column.READY] and entry[column.TAG] == tag:
            if cache.on_host:
                kept = cache.pixels(entry)
                return _Whole(kept.shape, entry[column.ORIENTATION], lambda: kept)
            return _OnDevice(key, entry, lambda: self._decode(dataset, index)[0])
        pixels, orientation = self._decode(dataset, index)
        entry = cache.reserve(key, pixels.shape, orientation, tag)
        if entry is not None and not cache.on_host:
            return _OnDevice(key, entry, lambda: pixels)
        if entry is not None:
            cache.pixels(entry)[:] = pixels
            cache.mark_ready([key])
            pixels = cache.pixels(entry)
        return _Whole(pixels.shape, orientation, lambda: pixels)

    def _decode(self, dataset: Any, index: int) -> tuple[np.ndarray, int]:
        if isinstance(dataset, datasets.DatasetFolder):
            image = self._files.open_now(dataset.samples[index][0])
        else:
            image = to_pil(np.atleast_3d(np.asarray(dataset.data[index])))
        orientation = _orientation(image)
        if self._max_side is not None and max(image.size) > self._max_side:
            width, height = (max(1, round(side * self._max_side / max(image.size))) for side in image.size)
            image = image.resize((width, height), Image.Resampling.BICUBIC)
        return from_pil(image, Window(0, 0, image.height, image.width)), orientation


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Damaged metadata must not stop a dataset that never reads it.
        return 1
    return value if value in range(1, 9) else 1
