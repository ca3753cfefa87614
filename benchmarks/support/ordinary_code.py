"""The loaders of `python benchmarks pipelines`: common pipelines, and ordinary code that recording could make dear."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from support.common import MEAN, SIDE, STD, TINY, photos, standard, validation
from torch.utils.data import Dataset
from torchvision import datasets, io
from torchvision import transforms as v1
from torchvision.transforms import v2


class Files(NamedTuple):
    photos: Path
    scratch: Path

    @property
    def paths(self) -> list[str]:
        return [path for path, _ in datasets.ImageFolder(self.photos).samples]

    def enlarged(self, name: str, width: int, height: int) -> str:
        """The first photo at this size, in the format that the name says."""
        path = self.scratch / f"{width}x{height}" / "class" / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.open(self.paths[0]).convert("RGB").resize((width, height)).save(path)
        return str(path)


class Pipeline(NamedTuple):
    dataset: Any
    batch: int
    collate: Any = None
    workers: int = 1


class Calls(Dataset):
    def __init__(self, read: Callable[[int], Any], count: int) -> None:
        self.read, self.count = read, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.read(index)


_BATCH, _EPOCH = (2, 4) if TINY else (64, 384)


def _folder(files: Files, transform: Any, loader: Any = None, collate: Any = None) -> Pipeline:
    dataset = photos(files.photos, transform, _EPOCH)
    dataset.loader = loader or dataset.loader
    return Pipeline(dataset, _BATCH, collate)


def open_rgb(path: str) -> Image.Image:
    return Image.open(path).convert("RGB")


def _tensors(files: Files, *colour: Any) -> Pipeline:
    steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), *colour, v2.ToDtype(torch.float32, scale=True)]
    return _folder(files, v2.Compose([*steps, v2.Normalize(MEAN, STD)]), functools.partial(io.decode_image, mode="RGB"))


def _cifar(files: Files) -> Pipeline:
    small = np.stack([open_rgb(path).resize((32, 32)) for path in files.paths])
    dataset = datasets.CIFAR10.__new__(datasets.CIFAR10)  # Its constructor wants the download.
    dataset.data, dataset.target_transform = np.resize(small, (16 * _EPOCH, 32, 32, 3)), None
    dataset.targets = [index % 10 for index in range(len(dataset.data))]
    steps = [v1.RandomCrop(32, padding=4), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)]
    dataset.transform = v1.Compose(steps)
    return Pipeline(dataset, 2 * _BATCH)


def _phone(files: Files, kind: str) -> Pipeline:
    folder = files.scratch / kind / "class"
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(map(open_rgb, files.paths)):
        second = {"save_all": True, "append_images": [image.resize((160, 120))]} if kind == "MPO" else {}
        image.save(folder / f"{number}.jpg", kind, quality=92, **second)
    return _folder(files._replace(photos=folder.parent), standard(), open_rgb)


def _albumentations(files: Files, by_opencv: bool) -> Pipeline:
    import albumentations as A
    import cv2

    def read(path: str) -> np.ndarray:
        return cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB) if by_opencv else np.array(open_rgb(path))

    cv2.setNumThreads(0)  # As albumentations advises for a DataLoader.
    compose = A.Compose([A.RandomResizedCrop((SIDE, SIDE)), A.HorizontalFlip(), A.Normalize(), A.ToTensorV2()])
    return _folder(files, lambda image: compose(image=image)["image"], read)


def _processor(name: str) -> Any:
    import transformers

    return functools.partial(getattr(transformers, name)(), return_tensors="pt")


def _in_dataset(files: Files, name: str) -> Pipeline:
    process = _processor(name)
    return _folder(files, lambda image: process(image)["pixel_values"][0], open_rgb)


def _in_collate(files: Files, name: str) -> Pipeline:
    process = _processor(name)
    return _folder(files, None, open_rgb, lambda samples: process([image for image, _ in samples])["pixel_values"])


def _saved_as(files: Files, suffix: str, **options: Any) -> Pipeline:
    folder = files.scratch / f"{suffix}{len(options)}" / "class"
    folder.mkdir(parents=True, exist_ok=True)
    for number, path in enumerate(files.paths[:50]):
        open_rgb(path).save(folder / f"{number}.{suffix}", **options)
    return _folder(files._replace(photos=folder.parent), standard())


COMMON: dict[str, Callable[[Files], Pipeline]] = {
    "The standard recipe": lambda files: _folder(files, standard()),
    "The validation recipe": lambda files: _folder(files, validation()),
    "decode_image and version 2": _tensors,
    "decode_image and version 2, with ColorJitter": lambda files: _tensors(files, v2.ColorJitter(0.4, 0.4, 0.4, 0.1)),
    "CIFAR's crop, flip and Normalize": _cifar,
    "Image.open of plain JPEGs": lambda files: _phone(files, "JPEG"),
    "Image.open of the same as a phone's MPO": lambda files: _phone(files, "MPO"),
    "albumentations after cv2.imread": lambda files: _albumentations(files, True),
    "albumentations after np.array(Image.open(...))": lambda files: _albumentations(files, False),
    "ViT's processor in the dataset": lambda files: _in_dataset(files, "ViTImageProcessor"),
    "ViT's processor in the collate function": lambda files: _in_collate(files, "ViTImageProcessor"),
    "CLIP's processor in the dataset": lambda files: _in_dataset(files, "CLIPImageProcessor"),
    "CLIP's processor in the collate function": lambda files: _in_collate(files, "CLIPImageProcessor"),
    "The standard recipe on PNGs": lambda files: _saved_as(files, "png", compress_level=1),
    "The standard recipe on progressive JPEGs": lambda files: _saved_as(files, "jpg", progressive=True),
}


class Size(NamedTuple):
    """Factors on a pipeline's usual batch, and on its images' area."""

    batch: int = 1
    area: int = 1

    def of(self, width: int, height: int) -> tuple[int, int]:
        factor = self.area**0.5 / (8 if TINY else 1)
        return max(round(width * factor), 32), max(round(height * factor), 32)

    def loader(self, read: Callable[[int], Any], batch: int, batches: int, collate: Any = None) -> Pipeline:
        batch = 2 if TINY else batch * self.batch
        return Pipeline(Calls(read, batch * max(batches // self.batch // self.area, 2)), batch, collate)


_to_tensor = v1.ToTensor()


def _affine_patch(files: Files, size: Size) -> Pipeline:
    large = open_rgb(files.enlarged("0.bmp", *size.of(2000, 1500)))

    def read(index: int) -> torch.Tensor:
        return _to_tensor(large.transform((128, 128), Image.AFFINE, (1, 0.1, index % 999, -0.1, 1, 50), Image.BILINEAR))

    return size.loader(read, 32, 12 * size.area)


def _rotated_crop(files: Files, size: Size) -> Pipeline:
    path = files.enlarged("0.bmp", *size.of(2000, 1500))
    transform = v1.Compose([v1.RandomRotation(10), v1.RandomCrop(SIDE), _to_tensor])
    return size.loader(lambda _: transform(open_rgb(path)), 8, 4)


def _nested(files: Files, size: Size) -> Pipeline:
    def read(_: int) -> Any:
        return {"a": [{"b": number, "c": [1.0, 2.0], "d": "x"} for number in range(50 * size.area)]}

    return size.loader(read, 32, 200, list)._replace(workers=0)


def _padded(images: list[torch.Tensor]) -> torch.Tensor:
    batch = images[0].new_zeros(len(images), 3, *(max(image.shape[side] for image in images) for side in (1, 2)))
    for image, place in zip(images, batch):
        place[:, : image.shape[1], : image.shape[2]].copy_(image)
    return batch


def _padding_collate(files: Files, size: Size) -> Pipeline:
    width, height = size.of(32, 32)
    path = files.enlarged("0.jpg", width, height)
    return size.loader(lambda at: _to_tensor(Image.open(path).crop((0, 0, width - at % 9, height))), 256, 8, _padded)


def _ten_crops(files: Files, size: Size) -> Pipeline:
    path, crop = files.enlarged("0.jpg", *size.of(2000, 1500)), v2.RandomResizedCrop(96)

    def read(_: int) -> list[torch.Tensor]:
        image = io.decode_image(path)
        return [crop(image) for _ in range(10)]

    return size.loader(read, 4, 4)


def _polygons(files: Files, size: Size) -> Pipeline:
    path, steps = files.enlarged("0.jpg", *size.of(500, 375)), standard().transforms
    objects = [{"segmentation": [[1.0] * 200], "bbox": [1, 2, 3, 4]} for _ in range(20)]
    on_dicts = v1.Compose([lambda sample, step=step: {**sample, "image": step(sample["image"])} for step in steps])
    return size.loader(lambda _: on_dicts({"image": open_rgb(path), "objects": objects})["image"], 16, 12)


def _one_at_a_time(files: Files, size: Size) -> Pipeline:
    rows = torch.rand(100, 16 * size.area)
    return size.loader(lambda index: (rows[index % 100], index), 1, 4000)._replace(workers=0)


def _llava(files: Files, size: Size) -> Pipeline:
    path, process = files.enlarged("0.jpg", *size.of(500, 375)), _processor("LlavaNextImageProcessor")
    return size.loader(lambda _: open_rgb(path), 4, 16, lambda images: dict(process(images)))


def _thumbnails(files: Files, size: Size) -> Pipeline:
    root = os.path.dirname(os.path.dirname(files.enlarged("0.png", *size.of(1024, 1024))))
    dataset = datasets.ImageFolder(root, v1.Compose([v1.Resize(64), _to_tensor]))
    return size.loader(lambda _: dataset[0], 32, 2)


def _small_images(files: Files, size: Size) -> Pipeline:
    image = open_rgb(files.enlarged("0.bmp", *size.of(32, 32)))
    transform = v1.Compose([v1.RandomCrop(image.height, 4), v1.RandomHorizontalFlip(), _to_tensor])
    return size.loader(lambda _: transform(image), 128, 16)


def _numpy_at_the_end(files: Files, size: Size) -> Pipeline:
    path, transform = files.enlarged("0.png", *size.of(64, 64)), v1.Compose(standard().transforms[:2])
    return size.loader(lambda _: torch.from_numpy(np.array(transform(open_rgb(path)))), 32, 16)


AWKWARD: dict[str, Callable[[Files, Size], Pipeline]] = {
    "A small affine patch of a large image in memory": _affine_patch,
    "A rotation and then a small crop of a large BMP": _rotated_crop,
    "Lists of nested dicts, with no workers": _nested,
    "A padding collate function on small JPEGs": _padding_collate,
    "decode_image and then ten crops": _ten_crops,
    "A Compose over dicts that hold polygons": _polygons,
    "batch_size=1, with no workers": _one_at_a_time,
    "LLaVA-NeXT's processor": _llava,
    "1024-pixel PNGs, resized to 64": _thumbnails,
    "Small images from a dataset of your own": _small_images,
    "Small PNGs that end in np.array": _numpy_at_the_end,
}
