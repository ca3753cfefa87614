"""Train an image classifier. The only line that is about cuda-prefetch is marked.

python examples/train_classifier.py                  # on JPEGs of shapes that it draws itself
python examples/train_classifier.py --data photos/   # on an ImageFolder, with a ResNet-18
python examples/train_classifier.py --no-prefetch    # with the stock loader, to compare
"""

from __future__ import annotations

import argparse
import os
import random
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, models, transforms
from tqdm import tqdm

from prefetch import CudaPrefetcher

SHAPES = ("disc", "ring", "square", "triangle")


def draw_shapes(root: Path, each: int = 300) -> Path:
    draws = random.Random(0)
    for shape in SHAPES:
        (root / shape).mkdir()
        for number in range(each):
            image = Image.new("RGB", (128, 112), tuple(draws.randrange(100) for _ in range(3)))
            pen, colour = ImageDraw.Draw(image), tuple(draws.randrange(120, 256) for _ in range(3))
            circle = (draws.randrange(54, 74), draws.randrange(48, 64), draws.randrange(26, 40))
            if shape in ("disc", "ring"):
                pen.circle(circle[:2], circle[2], colour if shape == "disc" else None, colour, width=8)
            else:
                pen.regular_polygon(circle, 4 if shape == "square" else 3, draws.randrange(360), colour)
            image.save(root / shape / f"{number}.jpg")
    return root


def make_loaders(root: Path, side: int, least_area: float, batch_size: int, workers: int) -> list[DataLoader[Any]]:
    """A tenth of the folder is kept for validation."""
    finish = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    crop = [transforms.RandomResizedCrop(side, (least_area, 1)), transforms.RandomHorizontalFlip()]
    centre = [transforms.Resize(side * 8 // 7), transforms.CenterCrop(side)]
    training, validation = (datasets.ImageFolder(root, transforms.Compose(steps + finish)) for steps in (crop, centre))
    order = torch.randperm(len(training)).tolist()
    kept = max(1, len(order) // 10)
    settings = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": torch.cuda.is_available()}
    return [
        DataLoader(Subset(training, order[kept:]), batch_size, shuffle=True, **settings),
        DataLoader(Subset(validation, order[:kept]), batch_size, **settings),
    ]


def small_network(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 16), (16, 32), (32, 64), (64, 64)):
        layers += [nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def run_epoch(
    model: nn.Module, loader: Iterable[Any], optimizer: Any = None, scaler: Any = None
) -> tuple[float, float]:
    """Accuracy and images a second. It trains if there is an optimizer."""
    device = next(model.parameters()).device
    model.train(optimizer is not None)
    right, seen, started = torch.zeros((), device=device), 0, time.perf_counter()
    for images, labels in tqdm(loader, leave=False, disable=None):
        # These two do nothing to a prefetched batch. The stock loader needs them.
        images = images.to(device, memory_format=torch.channels_last, non_blocking=True)
        labels = labels.to(device, non_blocking=True)
        with torch.autocast(device.type, enabled=device.type == "cuda"), torch.set_grad_enabled(model.training):
            scores = model(images)
            loss = nn.functional.cross_entropy(scores, labels)
        if optimizer is not None:
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        right += (scores.argmax(1) == labels).sum()  # It stays on the GPU: .item() here would stall every step.
        seen += len(labels)
    return right.item() / seen, seen / (time.perf_counter() - started)


def train(root: Path, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    side, least_area = (224, 0.08) if options.data else (48, 0.6)
    loaders = make_loaders(root, side, least_area, options.batch_size, options.workers)
    if options.prefetch:
        loaders = [CudaPrefetcher(loader, memory_format=torch.channels_last) for loader in loaders]  # The one line.
        print(loaders[0].plan(), end="\n\n")

    classes = len(loaders[0].dataset.dataset.classes)
    model = models.resnet18(num_classes=classes) if options.data else small_network(classes)
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=device.type == "cuda")
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
    scaler = torch.amp.GradScaler(device.type, enabled=device.type == "cuda")
    for epoch in range(1, options.epochs + 1):
        accuracy, speed = run_epoch(model, loaders[0], optimizer, scaler)
        schedule.step()
        held_out, _ = run_epoch(model, loaders[1])
        print(f"epoch {epoch}: {speed:,.0f} images/s, training {accuracy:.1%}, validation {held_out:.1%}")
    if options.prefetch:
        print(f"\n{loaders[0].report()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with one folder of images for each class")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=min(8, len(os.sched_getaffinity(0))))
    parser.add_argument("--no-prefetch", dest="prefetch", action="store_false", help="use the stock loader")
    options = parser.parse_args()
    if options.data and not options.data.is_dir():
        parser.error(f"{options.data} is not a folder")
    with tempfile.TemporaryDirectory() as scratch:
        train(options.data or draw_shapes(Path(scratch)), options)


if __name__ == "__main__":
    main()
