"""A worker's CPU time for an image read with cv2.imread and transformed by albumentations, stock and wrapped.

Without a GPU, the CUDA calls are stubbed out. The workers do exactly what they would with one.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import albumentations as A
import cv2
import numpy as np
from speed.real_code import _as_on_a_gpu, _seconds
from support.common import SIDE, TINY, run
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder

from prefetch import CudaPrefetcher

_ROUNDS = 1 if TINY else 3


def classification() -> list[Any]:
    return [
        A.RandomResizedCrop((SIDE, SIDE)),
        A.HorizontalFlip(),
        A.ShiftScaleRotate(),
        A.HueSaturationValue(),
        A.RandomBrightnessContrast(),
        A.CoarseDropout(),
    ]


def light_classification() -> list[Any]:
    return [A.RandomResizedCrop((SIDE, SIDE)), A.HorizontalFlip()]


def segmentation() -> list[Any]:
    side = SIDE * 12 // 7
    return [
        A.Resize(side, side),
        A.HorizontalFlip(),
        A.VerticalFlip(),
        A.Affine(scale=(0.8, 1.2), translate_percent=(-0.1, 0.1), rotate=(-30, 30), p=0.7),
        A.OneOf([A.HueSaturationValue(), A.RandomBrightnessContrast()], p=0.8),
        A.GaussianBlur(p=0.2),
    ]


class Files(Dataset):
    def __init__(self, images: list[str], masks: list[str], steps: list[Any] | None) -> None:
        """With no steps it only reads the files, which is what no loader can take away from the worker."""
        self.images, self.masks = images, masks
        self.transform = None if steps is None else A.Compose([*steps, A.Normalize(), A.ToTensorV2()], seed=0)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image = cv2.cvtColor(cv2.imread(self.images[index]), cv2.COLOR_BGR2RGB)
        mask = cv2.imread(self.masks[index], cv2.IMREAD_GRAYSCALE) if self.masks else None
        if self.transform is None:
            return image.size, index
        if mask is None:
            return self.transform(image=image)["image"], index
        result = self.transform(image=image, mask=mask)
        return result["image"], result["mask"].long()


def _write_masks(images: list[str], folder: Path) -> list[str]:
    draws, paths = np.random.default_rng(0), [str(folder / f"{number}.png") for number in range(len(images))]
    for image, path in zip(images, paths):
        mask = np.zeros(cv2.imread(image).shape[:2], np.uint8)
        for label in range(1, 6):
            x, y, radius = draws.integers(0, min(mask.shape), 3).tolist()
            cv2.circle(mask, (x, y), radius // 3, label, -1)
        cv2.imwrite(path, mask)
    return paths


def measure(steps: Callable[[], list[Any]], arguments: argparse.Namespace) -> None:
    cv2.setNumThreads(0)
    images = [path for path, _ in ImageFolder(arguments.data).samples]
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        masks = _write_masks(images, Path(scratch)) if steps is segmentation else []
        settings = {"batch_size": 4 if TINY else 25, "num_workers": 1, "persistent_workers": True}
        stock, *inner = (DataLoader(Files(images, masks, steps()), **settings) for _ in range(3))
        reading = DataLoader(Files(images, masks, None), **settings)
        with _as_on_a_gpu():
            ours = [CudaPrefetcher(loader, "cuda", cache=cache) for loader, cache in zip(inner, (None, "host"))]
        rounds = []
        for _ in range(1 + _ROUNDS):  # The first warms up, and fills the cache.
            theirs = _seconds(stock), _seconds(reading)
            with _as_on_a_gpu():
                rounds.append((*theirs, *map(_seconds, ours)))
        with _as_on_a_gpu():
            assert {"HorizontalFlip", "Normalize"} <= set(ours[0].plan().offloaded)
            for prefetcher in ours:
                prefetcher.close()
    theirs, floor, mine, cached = (1000 * statistics.median(side) / len(images) for side in zip(*rounds[1:]))
    print(f"stock {theirs:.2f} ms, ours {mine:.2f} ms: {theirs / mine:.2f}x", end="; ")
    print(f'with cache="host" {cached:.2f} ms: {theirs / cached:.2f}x', end="; ")
    print(f"reading alone {floor:.2f} ms: {theirs / floor:.2f}x", flush=True)


if __name__ == "__main__":
    recipes = (classification, light_classification, segmentation)
    run({steps.__name__: functools.partial(measure, steps) for steps in recipes}, __doc__)
