"""End to end with no GPU and default options, beside the stock loader and the peers that are installed."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
from support import peers
from support.common import (
    BATCH,
    CORES,
    TINY,
    heavy,
    on_cores,
    photos,
    run,
    settled_cpu_seconds,
    standard,
    time_of_settling,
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
        for loader in loaders.values():
            stack.enter_context(contextlib.closing(loader))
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


class _Epoch(NamedTuple):
    images: float  # A second.
    cpu: float  # Seconds an image, of the whole process tree.


def _epoch(loader: peers.Batches) -> _Epoch:
    """It starts and ends with the read-ahead full, so both figures are for one epoch's work, no more and no less."""
    cpu, started = settled_cpu_seconds(own=True), time.perf_counter()
    for _ in itertools.islice(loader, peers.EPOCH // BATCH):
        pass
    seconds = time_of_settling() - started
    return _Epoch(peers.EPOCH / seconds, (settled_cpu_seconds(own=True) - cpu) / peers.EPOCH)


def _epochs(root: Path, workers: int) -> dict[str, list[_Epoch]]:
    """The loaders take turns, after an epoch each to warm up. Those that fork come first, before any has threads."""
    with contextlib.ExitStack() as stack:
        makers = peers.contenders(root, peers.EPOCH)
        loaders = {name: stack.enter_context(contextlib.closing(make(workers))) for name, make in makers.items()}
        rounds = [{name: _epoch(loader) for name, loader in loaders.items()} for _ in range(1 + ROUNDS)][1:]
    return {name: [taken[name] for taken in rounds] for name in loaders}


def _spread(values: list[float], style: str) -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def epochs(arguments: argparse.Namespace) -> None:
    """On two cores, each loader at the better of two numbers of workers. Both figures are from the same epochs."""
    cores = min(CORES, 2)
    with on_cores(cores):
        tried = {workers: _epochs(arguments.data, workers) for workers in (cores, cores + 1)}
    print("| Loader | Workers | Images a second | CPU ms an image | Ours over this |\n|---|---|---|---|---|")
    ours = 0.0
    for name in tried[cores]:
        rates = {workers: statistics.median(epoch.images for epoch in found[name]) for workers, found in tried.items()}
        workers = max(rates, key=rates.__getitem__)
        ours, found = ours or rates[workers], tried[workers][name]
        images, cpu = _spread([one.images for one in found], ",.0f"), _spread([1e3 * one.cpu for one in found], ".2f")
        print(f"| {name} | {workers} | {images} | {cpu} | {ours / rates[workers]:.2f}x |")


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
    run({part.__name__: part for part in (epochs, recipes, large, exact)}, __doc__)
