"""What a batch costs the GPU and the caller. These are parts of gpu.py."""

from __future__ import annotations

import argparse
import collections
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from support import peers
from support.common import (
    BATCH,
    CORES,
    IS_SIMULATED,
    MEAN,
    SIDE,
    STD,
    TINY,
    Row,
    heavy,
    now,
    photos,
    standard,
    wait_for_workers,
)
from torchvision import transforms
from torchvision.transforms import v2

from prefetch import CudaPrefetcher

_BATCHES, _REPEATS, _NEXTS = (2, 1, 2) if TINY else (12, 3, 30)


def _gpu_milliseconds(work: Callable[[], Any]) -> float:
    """The time that the GPU spends in kernels, by torch.profiler. Copies from the host and idle gaps do not count."""
    if IS_SIMULATED:  # It has no profiler.
        work()
        return float("nan")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        now()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.device_time_total for event in events if "HtoD" not in event.name) / 1000


def our_milliseconds(arguments: argparse.Namespace, recipe: Any, **options: Any) -> float:
    dataset = photos(arguments.data, recipe, _BATCHES * BATCH)
    with CudaPrefetcher(peers.data_loader(dataset, min(CORES, _BATCHES)), **options) as loader:
        collections.deque(loader, 0)
        batches = iter(loader)
        return _gpu_milliseconds(lambda: collections.deque(batches, 0)) / _BATCHES


def _peers_of_heavy(arguments: argparse.Namespace) -> Iterator[tuple[str, Callable[[], Any]]]:
    images = [image.cuda() for image, _ in photos(arguments.data, transforms.PILToTensor(), BATCH)]
    recipe = heavy(v2, v2.ToDtype(torch.float32, scale=True))
    yield "torchvision v2, a sample at a time", lambda: torch.stack([recipe(image) for image in images])
    if importlib.util.find_spec("kornia"):
        import kornia.augmentation as K

        # kornia needs images of one size, and draws one TrivialAugment op for the whole batch.
        batch = torch.stack([v2.functional.resize(image, [SIDE * 5 // 3, SIDE * 9 // 4]) for image in images]) / 255
        module = torch.nn.Sequential(
            K.RandomResizedCrop((SIDE, SIDE), cropping_mode="resample"),
            K.ColorJitter(0.4, 0.4, 0.4, 0.1),
            K.auto.TrivialAugment(),
            K.Normalize(MEAN, STD),
            K.RandomErasing(p=0.1),
        )
        yield "kornia, on images of one size", torch.no_grad()(lambda: module(batch))


def kernels(arguments: argparse.Namespace) -> Iterator[Row]:
    """Kernel time beside kernel time. A peer's wall time is mostly Python's, which `caller` shows for ours."""
    title = "GPU kernel time a batch"
    yield Row(
        f"{title}, standard recipe", "ours", f"{our_milliseconds(arguments, standard()):.3f} ms", target="Under 1 ms"
    )
    ours = our_milliseconds(arguments, heavy())
    yield Row(f"{title}, heavy recipe", "ours", f"{ours:.3f} ms", target="Under 2.5 ms")
    for name, work in _peers_of_heavy(arguments):
        work()
        theirs = statistics.median(_gpu_milliseconds(work) for _ in range(_REPEATS))
        yield Row(f"{title}, heavy recipe", name, f"{theirs:.1f} ms", f"{theirs / ours:.1f}x ours")


def caller(arguments: argparse.Namespace) -> Iterator[Row]:
    """next() with the batch ready. It also stages a later one, and any host sync raises."""
    for name, recipe in (("standard", standard()), ("heavy", heavy())):
        with CudaPrefetcher(peers.data_loader(photos(arguments.data, recipe), min(8, CORES))) as loader:
            batches, times = iter(loader), []
            for _ in range(_NEXTS):
                next(batches)
            torch.cuda.set_sync_debug_mode("error")
            try:
                for number in range(_NEXTS):
                    if number % min(8, CORES) == 0:
                        wait_for_workers()
                    rest = time.perf_counter() + 0.06
                    while time.perf_counter() < rest:  # Busy, as a training loop is.
                        pass
                    started = time.perf_counter()
                    next(batches)
                    times.append(1000 * (time.perf_counter() - started))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        measured = f"median {statistics.median(times):.3f} ms, least {min(times):.3f} ms"
        yield Row(
            f"next() with a batch ready, {name} recipe", "ours", measured, target="Under 0.7 ms" * (name == "standard")
        )
