"""End to end with no GPU and default options, beside the stock loader and the peers that are installed."""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import peers
import torch
from common import (
    BATCH,
    CORES,
    TINY,
    heavy,
    on_cores,
    photos,
    rate,
    run,
    settled_cpu_seconds,
    standard,
    validation,
    write_mosaics,
)
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

from prefetch import CudaPrefetcher

ROUNDS = 1 if TINY else 3


RECIPES = {"standard": standard, "validation": validation, "heavy": heavy}


def _compare_cpu_time(title: str, loaders: dict[str, peers.Batches], size: int = BATCH, batches: int = 2) -> None:
    """The loaders take turns, so that all meet the same machine. Each turn starts and ends with the read-ahead full."""
    times: dict[str, list[float]] = {name: [] for name in loaders}
    with contextlib.ExitStack() as stack:
        # Those that fork start before those that have threads.
        for name in sorted(loaders, key=lambda name: name in ("DALI", "turboloader")):
            loader = stack.enter_context(contextlib.closing(loaders[name]))
            held = [next(loader) for _ in range(2)]
        for _ in range(ROUNDS):
            for name, loader in loaders.items():
                before = settled_cpu_seconds(own=True)
                for _ in range(batches):
                    held = [next(loader)]
                held.clear()
                times[name].append((settled_cpu_seconds(own=True) - before) / (batches * size))
    for name, seconds in times.items():
        ratio = statistics.median(theirs / ours for theirs, ours in zip(seconds, times["ours"]))
        print(f"{title}, {name}: {1e3 * statistics.median(seconds):.2f} ms an image, {ratio:.2f}x ours", flush=True)


def cpu_time(arguments: argparse.Namespace) -> None:
    """Of the whole process tree, with one worker or thread."""
    _compare_cpu_time("standard", {name: make(1) for name, make in peers.contenders(arguments.data).items()})


def throughput(arguments: argparse.Namespace) -> None:
    """On two cores, each loader at its best number of workers."""
    cores, best = min(CORES, 2), {}
    with on_cores(cores):
        for workers in (cores, cores + 1):
            for name, make in peers.contenders(arguments.data).items():
                with contextlib.closing(make(workers)) as loader:
                    result = (BATCH * rate(loader, arguments.seconds, turn=workers).batches, workers)
                best[name] = max(best.get(name, result), result)
    for name, (images, workers) in best.items():
        print(f"{name}: {images:,.0f} images/s with {workers} workers; ours is {best['ours'][0] / images:.2f}x that")


def recipes(arguments: argparse.Namespace) -> None:
    for name in ("validation", "heavy"):
        dataset = photos(arguments.data, RECIPES[name]())
        _compare_cpu_time(name, {"ours": peers.ours(dataset, 1), "stock": peers.stock(dataset, 1)})


def large(arguments: argparse.Namespace) -> None:
    """12-megapixel mosaics of the photos."""
    size = 2 if TINY else 8
    with tempfile.TemporaryDirectory() as scratch:
        dataset = photos(write_mosaics(arguments.data, Path(scratch), 4), standard())

        def batches(wrap: Callable[[DataLoader], object]) -> peers.Batches:
            yield from wrap(peers.data_loader(dataset, 1, size))

        _compare_cpu_time("12 megapixels", {"ours": batches(CudaPrefetcher), "stock": batches(iter)}, size, 3)


def exact(arguments: argparse.Namespace) -> None:
    """Every file under --data, with each recipe. A file that Pillow refuses must raise the same kind of error."""
    for name, recipe in RECIPES.items():
        dataset, equal, refused, wrong = ImageFolder(arguments.data, recipe()), 0, 0, 0
        for index in range(len(dataset)):
            results = []
            for wrap in (iter, CudaPrefetcher):
                torch.manual_seed(index)
                try:
                    results += [images for images, _ in wrap(DataLoader(Subset(dataset, [index] * 2), 2))]
                except OSError as error:
                    results.append(error)
            want, got = results
            if isinstance(want, OSError) and isinstance(got, type(want)):
                refused += 1
            elif torch.is_tensor(want) and torch.is_tensor(got) and torch.equal(want, got):
                equal += 1
            else:
                wrong += 1
        print(f"{name}: {equal} files are bit for bit the same, {refused} raise as they do unwrapped, {wrong} differ")


if __name__ == "__main__":
    run({part.__name__: part for part in (cpu_time, throughput, recipes, large, exact)}, __doc__)
