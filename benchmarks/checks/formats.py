"""Every file under --data that Pillow opens, offloaded and stock, on the same draws."""

from __future__ import annotations

import argparse

import torch
from support.common import run
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from prefetch import CudaPrefetcher, ImageDecodeError


def formats(arguments: argparse.Namespace) -> None:
    steps = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.PILToTensor()
    dataset = ImageFolder(arguments.data, transforms.Compose(steps))
    opened = refused = worst = 0
    for index in range(len(dataset)):
        loader = DataLoader(Subset(dataset, [index] * 4), 4)
        results = []
        for each in (loader, CudaPrefetcher(loader, offload=True)):
            torch.manual_seed(index)
            try:
                results.append(next(iter(each))[0].cpu().int())
            except OSError as error:
                results.append(error)
        if torch.is_tensor(results[0]):
            opened, worst = opened + 1, max(worst, int((results[0] - results[1]).abs().max()))
        else:
            refused += isinstance(results[1], ImageDecodeError)
    print(
        f"{opened} of {len(dataset)} files open, and differ by at most {worst} levels; {refused} give ImageDecodeError"
    )


if __name__ == "__main__":
    run({"formats": formats}, __doc__)
