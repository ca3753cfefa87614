"""Does offloading change what a model learns? A small network on Fashion-MNIST, three seeds each way.

--data is a folder with the four .gz files of Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research).
"""

from __future__ import annotations

import argparse
import gzip
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from support.common import DEVICE, run
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from prefetch import CudaPrefetcher

TRAINING_IMAGES, EPOCHS = 12_000, 2


class Clothes(Dataset[Any]):
    def __init__(self, root: Path, part: str, count: int, *steps: Any) -> None:
        def load(name: str, header: int) -> np.ndarray:
            return np.frombuffer(
                gzip.decompress((root / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
            )

        self.images, self.labels = load("images-idx3", 16).reshape(-1, 28, 28)[:count], load("labels-idx1", 8)
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def train(root: Path, seed: int, ours: bool) -> float:
    finish = transforms.ToTensor(), transforms.Normalize([0.29], [0.35])
    steps = transforms.RandomCrop(28, 2), transforms.RandomHorizontalFlip(), transforms.TrivialAugmentWide()
    dataset = Clothes(root, "train", TRAINING_IMAGES, *steps, *finish, transforms.RandomErasing(0.1))
    loader: Any = DataLoader(dataset, 64, shuffle=True, num_workers=1)
    # With seed=, the draws are not the stock loader's. Without it the two runs would be identical.
    loader = CudaPrefetcher(loader, offload=True, seed=seed) if ours else loader
    torch.manual_seed(seed)
    blocks = [(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((1, 16), (16, 32))]
    model = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(32 * 49, 10)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * len(loader))
    for _ in range(EPOCHS):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE)).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.no_grad():
        test = DataLoader(Clothes(root, "t10k", 10_000, *finish), 500)
        return sum((model(images.to(DEVICE)).argmax(1).cpu() == labels).sum().item() for images, labels in test) / 100


def accuracy(arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    for name in ("stock", "ours"):
        scores = [train(arguments.data, seed, name == "ours") for seed in range(3)]
        print(f"{name}: mean {statistics.mean(scores):.2f}% of {scores}")


if __name__ == "__main__":
    run({"accuracy": accuracy}, __doc__)
