"""What segmentation and detection recipes cost a worker when a GPU does the pixel work. It needs no GPU."""

from __future__ import annotations

import argparse
import contextlib
import io
import random
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from support.common import HAS_GPU, MEAN, STD, TINY, run, settled_cpu_seconds
from support.stubbed_cuda import stubbed
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from prefetch import CudaPrefetcher

BATCH, BATCHES, ROUNDS = (2, 1, 1) if TINY else (8, 8, 3)
# On a GPU the worker also makes a few images of batches 1, 9 and 65 the stock way, once, for the self-check.
WARM_UP = 3 if TINY else 9
OBJECTS = 7  # COCO's mean.


class Annotated(Dataset):
    """Photos with made-up ellipses as objects. A semantic mask is a PNG, as in Pascal VOC."""

    def __init__(self, root: Path, transform: Callable[..., Any], wants: str) -> None:
        self.paths = [path for path, _ in ImageFolder(root).samples]
        random.Random(0).shuffle(self.paths)
        del self.paths[BATCH * BATCHES :]
        self.transform, self.wants = transform, wants
        self.notes = [self._annotate(path) for path in self.paths]

    def _annotate(self, path: str) -> tuple[torch.Tensor, bytes, torch.Tensor]:
        draws, (width, height) = random.Random(path.rpartition("/")[2]), Image.open(path).size
        boxes, labels = [], Image.new("P", (width, height))
        labels.putpalette(range(3 * (OBJECTS + 1)))
        for label in range(1, OBJECTS + 1):
            across, down = draws.uniform(0.1, 0.6) * width, draws.uniform(0.1, 0.6) * height
            left, top = draws.uniform(0, width - across), draws.uniform(0, height - down)
            boxes.append((left, top, left + across, top + down))
            ImageDraw.Draw(labels).ellipse(boxes[-1], label)
        labels.save(file := io.BytesIO(), "PNG")
        instances = np.asarray(labels) == np.arange(1, OBJECTS + 1)[:, None, None]
        return torch.tensor(boxes), file.getvalue(), torch.from_numpy(instances).byte()

    def __len__(self) -> int:
        return 100 * len(self.paths)

    def __getitem__(self, index: int) -> Any:
        boxes, png, instances = self.notes[index % len(self.paths)]
        image = Image.open(self.paths[index % len(self.paths)]).convert("RGB")
        if self.wants == "semantic":
            return self.transform(image, tv_tensors.Mask(Image.open(io.BytesIO(png))))
        target = {
            "boxes": tv_tensors.BoundingBoxes(boxes.clone(), format="XYXY", canvas_size=image.size[::-1]),
            "labels": torch.arange(OBJECTS),
        }
        if self.wants == "instances":
            target["masks"] = tv_tensors.Mask(instances)
        return self.transform(image, target)


def as_lists(samples: Sequence[Any]) -> Any:
    return tuple(zip(*samples))


def loaders(root: Path) -> dict[str, DataLoader]:
    floats = v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}, scale=True)
    segmentation = [
        v2.RandomResize(260, 1040),
        v2.RandomHorizontalFlip(),
        v2.RandomCrop(480, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0}),
        *(v2.ToImage(), floats, v2.Normalize(MEAN, STD), v2.ToPureTensor()),
    ]
    grey = {tv_tensors.Mask: 0, "others": (123, 117, 104)}
    ssd = [v2.RandomPhotometricDistort(), v2.RandomZoomOut(grey), v2.RandomIoUCrop()]
    jitter = [v2.ScaleJitter((1024, 1024)), v2.RandomCrop(1024, pad_if_needed=True, fill=grey)]
    ending = [
        *(v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)),
        *(v2.SanitizeBoundingBoxes(), v2.ToPureTensor()),
    ]
    recipes = {
        "segmentation": (segmentation, "semantic", None),
        "SSD": (ssd + ending, "boxes", as_lists),
        "large-scale jitter": (jitter + ending, "boxes", as_lists),
        "large-scale jitter, masks": (jitter + ending, "instances", as_lists),
    }
    return {
        name: DataLoader(Annotated(root, v2.Compose(steps), wants), BATCH, num_workers=1, collate_fn=collate)
        for name, (steps, wants, collate) in recipes.items()
    }


def _seconds_an_image(loader: Any) -> float:
    torch.manual_seed(0)
    batches = iter(loader)
    for _ in range(WARM_UP):
        next(batches)
    started = settled_cpu_seconds(own=False)
    for _ in range(BATCHES):
        next(batches)
    return (settled_cpu_seconds(own=False) - started) / (BATCHES * BATCH)


def cpu(arguments: argparse.Namespace) -> None:
    """The one worker's CPU time, on the same photos and draws: the median of three rounds, taken in turn."""
    for name, loader in loaders(arguments.data).items():
        stock, ours = [], []
        for _ in range(ROUNDS):
            stock.append(_seconds_an_image(loader))
            with contextlib.nullcontext() if HAS_GPU else stubbed(), CudaPrefetcher(loader, "cuda") as prefetcher:
                ours.append(_seconds_an_image(prefetcher))
                held = prefetcher.plan().on_cpu
        before, after = statistics.median(stock), statistics.median(ours)
        print(
            f"{name:26} stock {1000 * before:5.2f} ms, ours {1000 * after:5.2f} ms, {before / after:.1f}x less",
            flush=True,
        )
        if held:
            print(f"  on the CPU: {held}")


if __name__ == "__main__":
    run({"cpu": cpu}, __doc__)
