"""Rows, generated batches and cached images, beside the stock DataLoader."""

from __future__ import annotations

import argparse
import collections
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from support import peers
from support.common import (
    BATCH,
    CORES,
    DEVICE,
    HAS_GPU,
    IS_SIMULATED,
    MEAN,
    STD,
    TINY,
    Row,
    endless,
    photos,
    rate,
    run,
    standard,
)
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset
from torchvision import datasets, transforms

from prefetch import ArrayDataset, CudaPrefetcher, Generated
from prefetch.monitor.meter import Meter


def table(rows: int = 1000 if TINY else 1_000_000) -> TensorDataset:
    return TensorDataset(torch.randint(50_000, (rows, 5)), torch.randint(2, (rows,)))


def _rows_a_second(loader: Any, size: int, seconds: float, device: torch.device) -> float:
    moved = ([part.to(device, non_blocking=True) for part in batch] for batch in endless(loader))
    return rate(moved, seconds, turn=max(loader.num_workers, 1)).batches * size


def _stock(dataset: TensorDataset, size: int, seconds: float, device: torch.device) -> dict[str, float]:
    """The stock loader as it is usually set up, and as torch's documentation advises for tensors."""
    pins = device.type == "cuda" and not IS_SIMULATED

    def by_batch(data: TensorDataset, **settings: Any) -> DataLoader[Any]:
        return DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), size, False), **settings)

    counts = (0, CORES)
    ways = {
        "stock, a row at a time": [DataLoader(dataset, size, True, num_workers=n, pin_memory=pins) for n in counts],
        "stock with a BatchSampler": [by_batch(dataset, num_workers=n, pin_memory=pins) for n in counts],
    }
    if device.type == "cuda":
        ways["stock with a BatchSampler"].append(
            by_batch(TensorDataset(*(part.to(device) for part in dataset.tensors)))
        )
    return {name: max(_rows_a_second(way, size, seconds, device) for way in some) for name, some in ways.items()}


def _ours(dataset: Any, size: int, seconds: float, device: torch.device, **options: Any) -> float:
    with CudaPrefetcher(DataLoader(dataset, size, shuffle=True), device, seed=0, **options) as loader:
        return rate(endless(loader), seconds, turn=2 if TINY else 512).batches * size


def rows(arguments: argparse.Namespace) -> None:
    """A million rows of five int64 and a label, batch 1,024, shuffled, on the CPU."""
    dataset, cpu = table(), torch.device("cpu")
    ours = _ours(dataset, 1024, arguments.seconds, cpu)
    print(f"ours: {ours:,.0f} rows/s")
    for name, theirs in _stock(dataset, 1024, arguments.seconds, cpu).items():
        print(f"{name}, at its best: {theirs:,.0f} rows/s; ours is {ours / theirs:.1f}x")


def billion(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        values = np.memmap(Path(folder, "rows"), np.int64, "w+", shape=(10**9, 6))
        before, started = psutil.Process().memory_info(), time.perf_counter()
        loader = DataLoader(ArrayDataset(values[:, :5], values[:, 5]), 1024, shuffle=True)
        batches = iter(CudaPrefetcher(loader, "cpu", seed=0))
        next(batches)
        first = time.perf_counter() - started
        collections.deque(itertools.islice(batches, 100), 0)
        after = psutil.Process().memory_info()
        grown = (after.rss - after.shared) - (before.rss - before.shared)
        print(f"first batch after {first:.3f} s; {grown / 1e6:.1f} MB beyond the file's pages after 100 more")


def resident(arguments: argparse.Namespace) -> Iterator[Row]:
    """A part of gpu.py."""
    dataset = table()
    for size in (32,) if TINY else (32, 256, 4096):
        title, ours = f"Rows on the GPU, batch {size}", _ours(dataset, size, 0.5, DEVICE, cache="device")
        yield Row(title, "ours", f"{ours:,.0f} rows/s")
        for name, theirs in _stock(dataset, size, 0.5, DEVICE).items():
            yield Row(title, name, f"{theirs:,.0f} rows/s", f"ours is {ours / theirs:.1f}x")


def generated(arguments: argparse.Namespace) -> None:
    loader = CudaPrefetcher(
        Generated(lambda generator: torch.randn(256, 32, generator=generator, device=generator.device))
    )
    print(f"{1e6 / rate(loader, 0.5, turn=100).batches:.0f} microseconds a batch of 256 x 32")


def _after_first_epoch(loader: CudaPrefetcher, size: int, seconds: float) -> float:
    with loader:
        collections.deque(loader, 0)
        return rate(endless(loader), seconds, turn=len(loader)).batches * size


def cached(arguments: argparse.Namespace) -> Iterator[Row]:
    """A part of gpu.py."""
    workers, count = max(1, CORES - 2), 32 if TINY else 50_000
    dataset = photos(arguments.data, standard(), (2 if TINY else min(50, 8 * workers)) * BATCH)
    for where, target in (("device", "200,000"), ("host", "60,000")):
        loader = CudaPrefetcher(peers.data_loader(dataset, workers), seed=0, cache=where)
        measured = f"{_after_first_epoch(loader, BATCH, 1):,.0f} images/s"
        yield Row("Cached photos, standard recipe", f"ours, cache={where}", measured, target=target)
    small = datasets.CIFAR10.__new__(datasets.CIFAR10)
    small.data, small.targets = np.random.randint(0, 256, (count, 32, 32, 3), np.uint8), [0] * count
    steps = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    small.transform, small.target_transform = transforms.Compose([*steps, transforms.Normalize(MEAN, STD)]), None
    for size in (8,) if TINY else (256, 2048):
        loader = CudaPrefetcher(
            DataLoader(small, size, True, num_workers=min(8, CORES), drop_last=True), seed=0, cache="device"
        )
        measured = f"{_after_first_epoch(loader, size, 1):,.0f} images/s"
        yield Row(f"Cached 32 x 32 images, batch {size}", "ours, cache=device", measured, target="2 million")


def _counting_share(loader: Iterable[Any], count: int) -> float:
    """The time inside the meter, as a share of the whole. Timing it adds to it, so this is an upper bound."""
    add, spent = Meter.add, [0.0]

    def timed(*args: Any) -> None:
        started = time.perf_counter()
        add(*args)
        spent[0] += time.perf_counter() - started

    Meter.add = timed
    started = time.perf_counter()
    collections.deque(itertools.islice(loader, count), 0)
    Meter.add = add
    return spent[0] / (time.perf_counter() - started)


def counters(arguments: argparse.Namespace) -> None:
    clock = statistics.median(-time.perf_counter() + time.perf_counter() for _ in range(1001))
    for name, seed in (("with seed=", 0), ("without", None)):
        loader = CudaPrefetcher(DataLoader(table(), 256, shuffle=True), seed=seed)
        print(f"rows at batch 256, {name}: {_counting_share(endless(loader), 20_000):.1%}")
    with CudaPrefetcher(DataLoader(photos(arguments.data, standard()), 64, num_workers=1), offload=True) as loader:
        share = _counting_share(loader, 8 if not HAS_GPU else 16)
        per_image = sum(seconds for stage, seconds in loader.report().stages.items() if stage != "augment")
        per_image /= 64 * loader.report().batches
    print(f"photos: {share:.2%} of the caller's time; six clocks an image, {6 * clock / per_image:.2%} of a worker's")


if __name__ == "__main__":
    run({"rows": rows, "billion": billion, "generated": generated, "counters": counters}, __doc__)
