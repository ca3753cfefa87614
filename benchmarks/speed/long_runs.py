"""The edges of epochs, streams over ranks, and what a long run leaves behind."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from support.common import CORES, HAS_GPU, photos, run, standard
from torch.utils.data import DataLoader, Dataset

from prefetch import CudaPrefetcher, Sharded


def edges(arguments: argparse.Namespace) -> None:
    """The median wait for a first batch from the second epoch on, training and validation in turn."""
    size, workers = (128, min(CORES // 2, 8)) if HAS_GPU else (32, 1)
    step = 0.008 * size / workers  # About what the stock loader needs, so that it keeps up.

    def pair(**settings: Any) -> list[DataLoader[Any]]:
        dataset = photos(arguments.data, standard(), max(workers, 4) * size)
        return [DataLoader(dataset, size, shuffle, num_workers=workers, **settings) for shuffle in (True, False)]

    waits = {}
    for name, loaders in (
        ("ours", [CudaPrefetcher(loader, seed=0) for loader in pair()]),
        ("stock", pair(pin_memory=HAS_GPU)),
        ("stock, persistent", pair(pin_memory=HAS_GPU, persistent_workers=True)),
    ):
        firsts = []
        for loader in loaders * 3:
            started = time.perf_counter()
            for number, _ in enumerate(loader):
                if number == 0:
                    firsts.append(time.perf_counter() - started)
                time.sleep(step)
        waits[name] = statistics.median(firsts[2:])
        print(f"{name:18} {1000 * waits[name]:7.1f} ms; ours is {waits['ours'] / waits[name]:.3f} of that")


def _parse(path: Path) -> Iterator[tuple[int, torch.Tensor]]:
    with open(path, encoding="utf-8") as lines:
        for line in lines:
            number, bases = line.split()
            yield int(number), torch.tensor(["ACGU".index(base) for base in bases])


def _rank(files: list[Path], rank: int, world: int, results: Any) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world))
    opened = []
    stream = Sharded(
        files, lambda path: opened.append(path) or _parse(path), shuffle=1000, length=[10_000] * len(files)
    )
    started = time.perf_counter()
    seen = torch.cat([numbers for numbers, _ in CudaPrefetcher(DataLoader(stream, 256), "cpu")]).tolist()
    results.put((seen, len(opened), time.perf_counter() - started))


def stream(arguments: argparse.Namespace) -> None:
    """160,000 sequences in 16 files, each rank parsing in its own process."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.txt") for number in range(16)]
        for at, file in enumerate(files):
            lines = (f"{10_000 * at + n} {''.join(random.choices('ACGU', k=100))}\n" for n in range(10_000))
            file.write_text("".join(lines), encoding="utf-8")
        for world in (1, 2, 4):
            results = multiprocessing.get_context("fork").SimpleQueue()
            ranks = [
                multiprocessing.get_context("fork").Process(target=_rank, args=(files, r, world, results))
                for r in range(world)
            ]
            for process in ranks:
                process.start()
            seen, opened, seconds = zip(*(results.get() for _ in ranks))
            for process in ranks:
                process.join()
            everything = [number for share in seen for number in share]
            counts = f"{len(everything):,} samples, {len(everything) - len(set(everything))} twice"
            print(
                f"{world} ranks: {counts}; {max(opened)} files and {len(seen[0]) / max(seconds):,.0f} samples/s a rank"
            )


class Noise(Dataset[Any]):
    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[int, torch.Tensor]:
        return index, torch.rand(256)


def _held() -> str:
    tree = [psutil.Process(), *psutil.Process().children()]
    host = sum(process.memory_full_info().pss for process in tree) / 1e6
    gpu = f", GPU {torch.cuda.memory_reserved() / 1e6:.0f} MB" if HAS_GPU else ""
    return f"host {host:.0f} MB{gpu}, {tree[0].num_fds()} descriptors, {len(tree)} processes"


def flat(arguments: argparse.Namespace) -> None:
    with CudaPrefetcher(DataLoader(Noise(2048), 64, True, num_workers=2), seed=0) as loader:
        for epoch in range(1, 41):
            list(loader)
            if epoch in (10, 40):
                print(f"after {epoch} epochs: {_held()}")
        for count in range(1, 1001):
            next(iter(loader))
            if count in (100, 1000):
                print(f"after {count} breaks: {_held()}")


def soak(arguments: argparse.Namespace) -> None:
    """100,000 batches with a worker killed about every 500, each compared with an undisturbed run."""
    warnings.filterwarnings("ignore", ".*was restarted")
    calm, hit = (CudaPrefetcher(DataLoader(Noise(40_000), 4, True, num_workers=n), seed=0) for n in (0, 2))
    count = wrong = 0
    with hit:
        for epoch in range(1, 11):
            for want, got in zip(calm, hit, strict=True):
                count += 1
                wrong += not all(map(torch.equal, want, got))
                if random.random() < 1 / 500:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(random.choice(multiprocessing.active_children()).pid, signal.SIGKILL)
            if epoch in (2, 10):
                print(f"{count:,} batches, {wrong} wrong, {hit.report().restarts} restarts; {_held()}")


if __name__ == "__main__":
    run({"stream": stream, "edges": edges, "flat": flat, "soak": soak}, __doc__)
