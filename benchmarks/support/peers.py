"""Each loader, set up as its own documentation advises, yielding normalised batches on the device."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import random
import tarfile
import tempfile
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from support.common import BATCH, CORES, DEVICE, HAS_GPU, IS_SIMULATED, MEAN, SIDE, STD, endless, photos, standard
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

from prefetch import CudaPrefetcher

Batches = Generator[Any, None, None]
Contenders = dict[str, Callable[[int], Batches]]  # By name, from a number of workers.

MODULES = {"DALI": "nvidia.dali", "FFCV": "ffcv", "SPDL": "spdl.io", "timm": "timm", "turboloader": "turboloader"}
_IS_REAL_GPU = HAS_GPU and not IS_SIMULATED  # A peer's own C++ cannot use the simulated one.
# Images, for the peers that are given all of their files at the start. Two or three workers share 12 batches evenly.
EPOCH = (20 if HAS_GPU else 12) * BATCH
_scratch = tempfile.TemporaryDirectory()


def data_loader(dataset: Any, workers: int, size: int = BATCH, **settings: Any) -> DataLoader[Any]:
    return DataLoader(dataset, size, shuffle=True, num_workers=workers, drop_last=True, **settings)


def stock(dataset: Any, workers: int) -> Batches:
    for batch in endless(data_loader(dataset, workers, pin_memory=_IS_REAL_GPU, persistent_workers=workers > 0)):
        yield [part.to(DEVICE, non_blocking=True) for part in batch]


def quickest_stock(root: Path, count: int) -> ImageFolder:
    """The standard recipe as torchvision advises it for speed: on uint8 tensors, straight from its own decoder."""
    steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    dataset = photos(root, v2.Compose([*steps, v2.Normalize(MEAN, STD, inplace=True)]), count)
    dataset.loader = functools.partial(decode_image, mode="RGB")
    return dataset


def ours(dataset: Any, workers: int, **options: Any) -> Batches:
    with CudaPrefetcher(data_loader(dataset, workers, persistent_workers=workers > 0), **options) as loader:
        yield from endless(loader)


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
            for number, (path, _) in enumerate(photos(root, None, EPOCH).samples):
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

    files, classes = zip(*photos(root, None, EPOCH).samples)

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


def ffcv_file(stored_as: str) -> Path:
    return Path(_scratch.name, f"photos.{stored_as}.beton")


def ffcv(root: Path, workers: int, stored_as: str = "jpg") -> Batches:
    yield from endless(ffcv_loader(root, workers, stored_as))


def ffcv_loader(root: Path, workers: int, stored_as: str) -> Any:
    """From a file of its own, into which it has encoded the photos again, or written their raw pixels."""
    from ffcv import transforms as steps
    from ffcv.fields import IntField, RGBImageField, decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    file = ffcv_file(stored_as)
    if not file.exists():
        fields = {"image": RGBImageField(stored_as), "label": IntField()}
        DatasetWriter(str(file), fields, num_workers=CORES).from_indexed_dataset(photos(root, None, EPOCH))
    normalise = steps.NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32)
    moved = [steps.ToTensor(), steps.ToDevice(DEVICE, non_blocking=True)]
    image = [decoders.RandomResizedCropRGBImageDecoder((SIDE, SIDE)), steps.RandomHorizontalFlip()]
    image += [*moved, steps.ToTorchImage(), normalise] if _IS_REAL_GPU else [normalise, moved[0], steps.ToTorchImage()]
    label = [decoders.IntDecoder(), steps.ToTensor(), steps.Squeeze(), steps.ToDevice(DEVICE, non_blocking=True)]
    threads = min(workers, CORES)  # It refuses more.
    pipelines = {"image": image, "label": label}
    return Loader(str(file), BATCH, threads, order=OrderOption.RANDOM, pipelines=pipelines)


def spdl(root: Path, workers: int) -> Batches:
    """Threads that decode, crop, resize and flip with FFmpeg. The device converts and normalises each batch."""
    import spdl.io as media
    from spdl.pipeline import PipelineBuilder

    samples = photos(root, None, EPOCH).samples
    crop = transforms.RandomResizedCrop(SIDE)
    scale, shift = (torch.tensor(each, device=DEVICE).view(3, 1, 1) for each in (STD, MEAN))
    scale, shift = 1 / (255 * scale), -shift / scale

    def decode(sample: tuple[str, int]) -> tuple[Any, int]:
        packets = media.demux_image(sample[0])
        size = torch.empty(1, packets.height, packets.width, device="meta")
        top, left, height, width = crop.get_params(size, crop.scale, crop.ratio)
        filters = f"crop={width}:{height}:{left}:{top},scale={SIDE}:{SIDE}:flags=bilinear"
        filters += ",hflip" * (random.random() < 0.5) + ",format=pix_fmts=rgb24"
        return media.decode_packets(packets, filter_desc=filters), sample[1]

    def collate(decoded: list[tuple[Any, int]]) -> list[torch.Tensor]:
        frames, labels = zip(*decoded)
        images = media.to_torch(media.convert_frames(list(frames))).to(DEVICE).permute(0, 3, 1, 2)
        return [images.float().mul_(scale).add_(shift), torch.tensor(labels, device=DEVICE)]

    shuffled = (sample for _ in itertools.count() for sample in random.sample(samples, len(samples)))
    stages = PipelineBuilder().add_source(shuffled).pipe(decode, concurrency=workers).aggregate(BATCH).pipe(collate)
    pipeline = stages.add_sink(2).build(num_threads=workers)
    with pipeline.auto_stop():
        yield from pipeline


def is_installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(MODULES[name]) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False


def contenders(root: Path, count: int = 1600 * BATCH, **options: Any) -> Contenders:
    """On the standard recipe, with `count` images in a DataLoader's epoch. The options are ours."""
    dataset, quickest = photos(root, standard(), count), quickest_stock(root, count)
    found: Contenders = {"ours": lambda workers: ours(dataset, workers, **options)}
    found["stock"] = lambda workers: stock(dataset, workers)
    found["stock, decode_image"] = lambda workers: stock(quickest, workers)
    others: Contenders = {
        "DALI": lambda workers: dali(root, workers, "memory_format" in options),
        "FFCV": lambda workers: ffcv(root, workers),
        "FFCV, raw pixels": lambda workers: ffcv(root, workers, "raw"),
        "SPDL": lambda workers: spdl(root, workers),
        "turboloader": lambda workers: turbo(root, workers),
    }
    if HAS_GPU:  # Its prefetcher is made for one.
        others["timm"] = lambda workers: timm(root, workers)
    return found | {name: make for name, make in others.items() if is_installed(name.partition(",")[0])}
