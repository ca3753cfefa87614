"""Each loader, set up as its own documentation advises, yielding normalised batches on the device."""

from __future__ import annotations

import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from common import BATCH, DEVICE, HAS_GPU, MEAN, STD, photos, standard
from torch.utils.data import DataLoader
from torchvision import transforms

from prefetch import CudaPrefetcher

_TAR_IMAGES = 20 * BATCH
_scratch = tempfile.TemporaryDirectory()


def data_loader(dataset: Any, workers: int, **settings: Any) -> DataLoader[Any]:
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=workers, drop_last=True, **settings)


def stock(dataset: Any, workers: int) -> Iterator[Any]:
    for batch in data_loader(dataset, workers, pin_memory=HAS_GPU):
        yield [part.to(DEVICE, non_blocking=True) for part in batch]


def ours(dataset: Any, workers: int, **options: Any) -> Iterator[Any]:
    with CudaPrefetcher(data_loader(dataset, workers), offload=True, **options) as loader:
        yield from loader


def timm(root: Path, workers: int) -> Iterator[Any]:
    from timm.data.loader import PrefetchLoader, fast_collate

    dataset = photos(root, transforms.Compose([*standard().transforms[:2], transforms.PILToTensor()]))
    loader = data_loader(dataset, workers, collate_fn=fast_collate, pin_memory=HAS_GPU)
    yield from PrefetchLoader(loader, MEAN, STD, device=DEVICE)


def turbo(root: Path, workers: int) -> Iterator[Any]:
    import turboloader

    tar = Path(_scratch.name, "photos.tar")
    if not tar.exists():
        with tarfile.open(tar, "w") as archive:
            for number, (path, _) in enumerate(photos(root, None, _TAR_IMAGES).samples):
                with open(path, "rb") as file:
                    entry = tarfile.TarInfo(f"{number:06}.jpg")
                    entry.size = Path(path).stat().st_size
                    archive.addfile(entry, file)
    loader = turboloader.DataLoader(
        str(tar),
        BATCH,
        workers,
        shuffle=True,
        transform=turboloader.ImageNetNormalize(),
        image_size=224,
        output_format="pytorch",
        train_aug=True,
        antialias=True,
        pin_memory=HAS_GPU,
    )
    labels = torch.zeros(BATCH, dtype=torch.int64, device=DEVICE)
    while True:
        for images, _ in loader:
            yield torch.as_tensor(images).to(DEVICE, non_blocking=True), labels
