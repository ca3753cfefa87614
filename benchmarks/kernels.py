"""What a batch costs the GPU and the caller."""

from __future__ import annotations

import argparse
import collections
import statistics
import time
from collections.abc import Callable
from typing import Any

import peers
import torch
from common import BATCH, CORES, MEAN, STD, heavy, needs_gpu, now, photos, run, standard
from torchvision import transforms
from torchvision.transforms import v2

from prefetch import CudaPrefetcher

_BATCHES = 12


def _kernel_milliseconds(arguments: argparse.Namespace, recipe: Any) -> float:
    """The GPU's time in our kernels, by torch.profiler."""
    dataset = photos(arguments.data, recipe, _BATCHES * BATCH)
    with CudaPrefetcher(peers.data_loader(dataset, min(CORES, _BATCHES))) as loader:
        collections.deque(loader, 0)
        batches = iter(loader)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            collections.deque(batches, 0)
            now()
    events = [event for event in profile.key_averages() if event.device_time_total]
    for event in events:
        print(
            f"  {event.key[:40]:40} {event.count / _BATCHES:4.1f}x, {event.device_time_total / _BATCHES / 1e3:.3f} ms"
        )
    return sum(event.device_time_total for event in events if "HtoD" not in event.key) / _BATCHES / 1000


def _milliseconds(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(5):
        started = now()
        work()
        times.append(1000 * (now() - started))
    return statistics.median(times)


def kernels(arguments: argparse.Namespace) -> None:
    import kornia.augmentation as K

    print(f"standard recipe: {_kernel_milliseconds(arguments, standard()):.3f} ms a batch")
    ours = _kernel_milliseconds(arguments, heavy())
    print(f"heavy recipe: {ours:.3f} ms a batch")
    images = [image.cuda() for image, _ in photos(arguments.data, transforms.PILToTensor(), BATCH)]
    recipe = heavy(v2, v2.ToDtype(torch.float32, scale=True))
    per_sample = _milliseconds(lambda: torch.stack([recipe(image) for image in images]))
    print(f"torchvision v2, a sample at a time on the GPU: {per_sample:.1f} ms, {per_sample / ours:.0f}x ours")
    # kornia needs images of one size, and draws one TrivialAugment op for the whole batch.
    batch = torch.stack([v2.functional.resize(image, [375, 500]) for image in images]) / 255
    steps = (
        K.RandomResizedCrop((224, 224), cropping_mode="resample"),
        K.ColorJitter(0.4, 0.4, 0.4, 0.1),
        K.auto.TrivialAugment(),
    )
    module = torch.nn.Sequential(*steps, K.Normalize(MEAN, STD), K.RandomErasing(p=0.1))
    with torch.no_grad():
        batched = _milliseconds(lambda: module(batch))
    print(f"kornia: {batched:.1f} ms, {batched / ours:.0f}x ours")


def caller(arguments: argparse.Namespace) -> None:
    """next() with the batch ready. It also stages a later one, and any host sync raises."""
    for name, recipe in (("standard", standard()), ("heavy", heavy())):
        with CudaPrefetcher(peers.data_loader(photos(arguments.data, recipe), min(8, CORES))) as loader:
            batches, times = iter(loader), []
            for _ in range(20):
                next(batches)
            time.sleep(0.7)
            torch.cuda.set_sync_debug_mode("error")
            for _ in range(30):
                rest = time.perf_counter() + 0.06
                while time.perf_counter() < rest:  # Busy, as a training loop is.
                    pass
                started = time.perf_counter()
                next(batches)
                times.append(1000 * (time.perf_counter() - started))
            torch.cuda.set_sync_debug_mode("default")
        print(f"{name} recipe: median {statistics.median(times):.3f} ms, least {min(times):.3f} ms")


if __name__ == "__main__":
    run({"kernels": needs_gpu(kernels), "caller": needs_gpu(caller)}, __doc__)
