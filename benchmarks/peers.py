"""Each loader, set up as its own documentation advises, yielding normalised batches on the device."""

from __future__ import annotations

import importlib.util
import itertools
import tarfile
import tempfile
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import torch
from common import BATCH, DEVICE, HAS_GPU, IS_SIMULATED, MEAN, SIDE, STD, photos, standard
from torch.utils.data import DataLoader
from torchvision import transforms

from prefetch import CudaPrefetcher

Batches = Generator[Any, None, None]
Contenders = dict[str, Callable[[int], Batches]]  # By name, from a number of workers.

MODULES = {"DALI": "nvidia.dali", "timm": "timm", "turboloader": "turboloader"}
_IS_REAL_GPU = HAS_GPU and not IS_SIMULATED  # A peer's own C++ cannot use the simulated one.
_TAR_IMAGES = 20 * BATCH
_scratch = tempfile.TemporaryDirectory()


def data_loader(dataset: Any, workers: int, size: int = BATCH, **settings: Any) -> DataLoader[Any]:
    return DataLoader(dataset, size, shuffle=True, num_workers=workers, drop_last=True, **settings)


def stock(dataset: Any, workers: int) -> Batches:
    for batch in data_loader(dataset, workers, pin_memory=_IS_REAL_GPU):
        yield [part.to(DEVICE, non_blocking=True) for part in batch]


def ours(dataset: Any, workers: int, **options: Any) -> Batches:
    with CudaPrefetcher(data_loader(dataset, workers), **options) as loader:
        yield from loader


def timm(root: Path, workers: int, normalises: bool = True) -> Batches:
    from timm.data.loader import PrefetchLoader, fast_collate

    dataset = photos(root, transforms.Compose([*standard().transforms[:2], transforms.PILToTensor()]))
    loader = data_loader(dataset, workers, collate_fn=fast_collate, pin_memory=_IS_REAL_GPU)
    for batch in PrefetchLoader(loader, MEAN, STD, device=DEVICE) if normalises else loader:
        for part in batch if IS_SIMULATED else ():  # timm leaves this out, which the simulated GPU reports.
            part.record_stream(torch.cuda.current_stream())
        yield batch


def turbo(root: Path, workers: int) -> Batches:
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
        image_size=SIDE,
        output_format="pytorch",
        train_aug=True,
        antialias=True,
        pin_memory=_IS_REAL_GPU,
    )
    labels = torch.zeros(BATCH, dtype=torch.int64, device=DEVICE)
    while True:
        for images, _ in loader:
            yield torch.as_tensor(images).to(DEVICE, non_blocking=True), labels


def dali(root: Path, workers: int, channels_last: bool = False) -> Batches:
    """On a GPU it decodes there, with the JPEG engines if there are any."""
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    files, classes = zip(*photos(root, None, _TAR_IMAGES).samples)

    @pipeline_def(batch_size=BATCH, num_threads=workers, device_id=0 if _IS_REAL_GPU else None)
    def pipeline() -> Any:
        encoded, labels = fn.readers.file(files=list(files), labels=list(classes), random_shuffle=True)
        crop = {"random_area": [0.08, 1.0], "random_aspect_ratio": [3 / 4, 4 / 3]}
        images = fn.decoders.image_random_crop(encoded, device="mixed" if _IS_REAL_GPU else "cpu", **crop)
        images = fn.crop_mirror_normalize(
            fn.resize(images, size=[SIDE, SIDE], antialias=True),
            mirror=fn.random.coin_flip(),
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in STD],
            dtype=types.FLOAT16 if channels_last else types.FLOAT,
            output_layout="HWC" if channels_last else "CHW",
        )
        labels = fn.cast(labels, dtype=types.INT64)
        return images, labels.gpu() if _IS_REAL_GPU else labels

    built = pipeline()
    if _IS_REAL_GPU:
        pairs = ((batch["images"], batch["labels"]) for (batch,) in DALIGenericIterator(built, ["images", "labels"]))
    else:  # Its iterator for torch needs a device.
        pairs = ([torch.from_dlpack(part.as_tensor()).to(DEVICE) for part in built.run()] for _ in itertools.count())
    for images, labels in pairs:
        yield images.permute(0, 3, 1, 2) if channels_last else images, labels.flatten()


def is_installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(MODULES[name]) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False


def contenders(root: Path, **options: Any) -> Contenders:
    """On the standard recipe. The options are ours."""
    dataset = photos(root, standard())
    found: Contenders = {"ours": lambda workers: ours(dataset, workers, **options)}
    found["stock"] = lambda workers: stock(dataset, workers)
    others: Contenders = {
        "DALI": lambda workers: dali(root, workers, "memory_format" in options),
        "timm": lambda workers: timm(root, workers),
        "turboloader": lambda workers: turbo(root, workers),
    }
    return found | {name: make for name, make in others.items() if is_installed(name)}
