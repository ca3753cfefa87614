"""Images, datasets and the oracle that the tests share: the unwrapped loader."""

import dataclasses
import random
from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from prefetch import CudaPrefetcher

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def picture(height, width, seed=0, mode="RGB"):
    """Smooth colour with hard edges and a little noise, so that any misplaced pixel shows."""
    draws = np.random.default_rng(seed)
    coarse = Image.fromarray(draws.integers(0, 256, (4, 5, 3), dtype=np.uint8))
    pixels = np.array(coarse.resize((width, height), Image.Resampling.BICUBIC)).astype(int)
    pixels[height // 3 : height // 2, width // 4 : width // 2] = draws.integers(0, 256, 3)
    pixels += draws.integers(-12, 13, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert(mode)


def write_folder(root, count=24, **save):
    for number in range(count):
        folder = root / f"class{number % 3}"
        folder.mkdir(parents=True, exist_ok=True)
        image = picture(40 + 7 * (number % 9), 90 - 5 * (number % 7), number)
        image.save(folder / f"{number:03}.jpg", subsampling=number % 3, **save)
    return root


class Pictures(Dataset):
    def __init__(self, transform=None, sizes=((37, 52), (64, 41), (48, 48), (33, 70)), mode="RGB", repeat=2):
        self.images = [picture(*size, seed, mode) for seed, size in enumerate(list(sizes) * repeat)]
        self.transform = transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        return (self.transform(image) if self.transform else image), index


class Draws(Dataset):
    """Each sample shows its index and all three global generators."""

    def __init__(self, size=22):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, torch.rand(2), random.random(), np.random.rand(1)


class Stream(IterableDataset):
    """Worker w yields 7 + 3w samples."""

    def __iter__(self):
        worker = get_worker_info().id if get_worker_info() else 0
        for number in range(7 + 3 * worker):
            yield 100 * worker + number, torch.rand(2), random.random(), np.random.rand(1)


def seed_all(seed=0):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def generator_states():
    return torch.rand(1).item(), random.random(), np.random.rand()


def assert_same(got, want, device=None, levels=0.0):
    """Same types and values. `levels` is the tolerance for images, as a number of levels of 255."""
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert device is None or got.device.type == device
        if levels and want.ndim == 4:
            assert difference(got, want).max() <= levels + 1e-3
        else:
            assert torch.equal(got.cpu().to_dense(), want.cpu().to_dense())
    elif isinstance(want, np.ndarray):
        assert np.array_equal(got, want)
    elif isinstance(want, Mapping):
        assert list(got) == list(want)
        for key in want:
            assert_same(got[key], want[key], device, levels)
    elif isinstance(want, (list, tuple)):
        assert len(got) == len(want)
        for got_item, want_item in zip(got, want):
            assert_same(got_item, want_item, device, levels)
    elif dataclasses.is_dataclass(want):
        for field in dataclasses.fields(want):
            assert_same(getattr(got, field.name), getattr(want, field.name), device, levels)
    else:
        assert got == want


def difference(got, want):
    """In levels, for images that are uint8 or scaled to [0, 1]. For normalised ones it overstates."""
    scale = 1 if want.dtype == torch.uint8 else 255
    return (got.cpu().float() - want.cpu().float()).abs() * scale


def epochs_of(loader, count=1, seed=0):
    seed_all(seed)
    return [list(loader) for _ in range(count)]


def assert_matches_unwrapped(make_loader, device="cpu", epochs=1, levels=0.0, **options):
    """The same batches, and the same generator states afterwards. Returns the plan."""
    want, want_states = epochs_of(make_loader(), epochs), generator_states()
    with CudaPrefetcher(make_loader(), device, **options) as prefetcher:
        assert_same(epochs_of(prefetcher, epochs), want, device, levels)
        assert generator_states() == want_states
        return prefetcher.plan()


def both_ways(dataset, device="cpu", seed=0, batch_size=8):
    """One epoch's images, offloaded and stock, and the plan."""
    loader = DataLoader(dataset, batch_size)
    want, want_states = epochs_of(loader, seed=seed)[0], generator_states()
    with CudaPrefetcher(loader, device, offload=True) as prefetcher:
        got = epochs_of(prefetcher, seed=seed)[0]
        assert generator_states() == want_states
        return torch.cat([batch[0] for batch in got]), torch.cat([batch[0] for batch in want]), prefetcher.plan()
