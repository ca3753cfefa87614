"""Images, datasets and the oracle that the tests share: the unwrapped loader."""

import contextlib
import dataclasses
import importlib.metadata
import math
import multiprocessing
import random
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from prefetch import CudaPrefetcher
from prefetch._intercepting import Serving
from prefetch.images.model.shortcut import Shortcut
from prefetch.launcher.choices import Choices
from prefetch.launcher.server import ProgramServer

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]

TRITON = tuple(map(int, importlib.metadata.version("triton").split(".")[:2])) if find_spec("triton") else ()
DECODES_ON_GPU = TRITON >= (3, 4)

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


_FAULT = multiprocessing.get_context("spawn").RawArray("c", 400)


@contextlib.contextmanager
def failed_checks():
    """Gives what the last failed check on first use said, in this process or in a forked worker, as its `value`."""
    judge, _FAULT.value = Shortcut.judge, b""

    def noting(shortcut, fault, *args, **kwargs):
        if fault:
            _FAULT.value = fault.encode()[:399]
        return judge(shortcut, fault, *args, **kwargs)

    with mock.patch.object(Shortcut, "judge", noting):
        yield _FAULT


def seed_all(seed=0):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def generator_states():
    return torch.rand(1).item(), random.random(), np.random.rand()


class Bound(NamedTuple):
    """How far each image may be from the stock one, as docs/images.md has it. With no arguments, not at all."""

    levels: float = 0
    level: float | None = None  # One of the 256, in the image's values. By default that of uint8, or of ToTensor.
    in_floats: bool = False  # Adds 2 / 255 of the stock image's own range, and its dtype's rounding.
    outliers: bool = False  # Lets 0.5% of its pixels, rounded up, be farther.

    def problem(self, got, want):
        """What is wrong with the worst image, or "". An image is the last three dimensions."""
        got = got.cpu().as_subclass(torch.Tensor)
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"{got.shape} {got.dtype} for {want.shape} {want.dtype}"
        if not want.numel():
            return ""
        level = (1 / 255 if want.is_floating_point() else 1) if self.level is None else self.level
        rounding = torch.finfo(want.dtype).eps if want.is_floating_point() and (self.levels or self.in_floats) else 0
        shape = (-1, *(1, 1, *want.shape)[-3:])
        pairs = zip(*(side.as_subclass(torch.Tensor).double().nan_to_num().reshape(shape) for side in (got, want)))
        for number, (ours, theirs) in enumerate(pairs):
            allowed = self.levels * level + 2 * rounding * theirs.abs().max()
            if self.in_floats:  # The second part is float32's own rounding, for an image that is all but flat.
                allowed += 2 / 255 * (theirs.max() - theirs.min()) + level / 100
            apart = (ours - theirs).abs().amax(0)
            beyond = int((apart > allowed).sum())
            if beyond > self.outliers * math.ceil(0.005 * apart.numel()):
                return f"image {number} has {beyond} pixels that are over {allowed:.3g} off, up to {apart.max():.3g}"
        return ""


def photo(height, width, seed=0):
    """Like `picture`, but quick to make at a camera's size, and as quick to compress as a real one."""
    tile = np.asarray(picture(min(height, 251), min(width, 241), seed))
    shade = np.asarray(picture(8, 9, seed + 1).resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(np.tile(tile // 2, (height // 251 + 1, width // 241 + 1, 1))[:height, :width] + shade // 2)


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


@contextlib.contextmanager
def launched(**choices):
    """This thread's DataLoaders are served as `python -m prefetch` serves them. It gives the summary, as a function."""
    with mock.patch("multiprocessing.util.Finalize"):
        server = ProgramServer()
        server.choices = Choices(**choices)
        with Serving(server.serve):
            yield lambda: "\n".join(server._summary.lines())
        for entry in list(server._entries.values()):
            entry.engine.close()
