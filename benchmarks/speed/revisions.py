"""This checkout beside another revision, in turns: the CPU's share of the CUDA path, with CUDA's calls stubbed.

git worktree add /tmp/other REVISION && (cd /tmp/other && python setup.py build_ext --inplace)
python benchmarks revisions --against /tmp/other [--data PHOTOS]
"""

from __future__ import annotations

import argparse
import cProfile
import os
import pstats
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from support.common import BATCH, heavy, photos, settled_cpu_seconds, standard, wait_for_workers
from support.stubbed_cuda import stubbed
from support.synthetic import write_photos
from torch.utils.data import DataLoader

from prefetch import CudaPrefetcher

_PAUSE = 0.06


def _next_times(root: Path, recipe: object) -> Iterator[float]:
    """The caller's CPU time in next() with a batch ready, after a pause that lets the CPU's caches go cold."""
    with tempfile.TemporaryDirectory() as folder:
        # The caller's work does not depend on the photos' size, and small ones are ready sooner.
        dataset = photos(write_photos(Path(folder), 16, shrink=8), recipe)
        with CudaPrefetcher(DataLoader(dataset, BATCH, shuffle=True, num_workers=2)) as loader:
            batches, profile = iter(loader), cProfile.Profile(time.thread_time)
            for _ in range(12):
                next(batches)
            try:
                while True:
                    wait_for_workers()
                    time.sleep(_PAUSE)
                    started = time.thread_time()
                    profile.runcall(next, batches) if os.environ.get("PROFILE") else next(batches)
                    yield 1000 * (time.thread_time() - started)
            finally:
                if os.environ.get("PROFILE"):
                    pstats.Stats(profile).dump_stats(f"{os.environ['PROFILE']}.{os.getpid()}")


def _worker_times(root: Path, recipe: object, size: int = 100) -> Iterator[float]:
    with CudaPrefetcher(DataLoader(photos(root, recipe), size, num_workers=1)) as loader:
        batches = iter(loader)
        for _ in range(400 // size):
            next(batches)
        while True:
            before = settled_cpu_seconds(own=False)
            for _ in range(200 // size):
                next(batches)
            yield 1000 * (settled_cpu_seconds(own=False) - before) / 200


def _first_waits(root: Path, seed: int | None, persistent: bool) -> Iterator[float]:
    plain = DataLoader(photos(root, standard(), 64), 16, shuffle=True, num_workers=1, persistent_workers=persistent)
    with CudaPrefetcher(plain, seed=seed) as loader:
        list(loader)
        while True:
            wait_for_workers()  # As a validation pass would let them.
            started = time.perf_counter()
            batches = iter(loader)
            next(batches)
            waited = time.perf_counter() - started
            for _ in batches:
                wait_for_workers()
            wait_for_workers()
            yield 1000 * waited


# By name: what is measured, how many times, and the measurements.
FIGURES = {
    "next": ("CPU time of next(), standard recipe", 30, lambda root: _next_times(root, standard())),
    "next-heavy": ("CPU time of next(), heavy recipe", 15, lambda root: _next_times(root, heavy())),
    "worker": ("Worker CPU an image, standard recipe", 7, lambda root: _worker_times(root, standard())),
    "worker-8": ("The same at batch 8", 7, lambda root: _worker_times(root, standard(), 8)),
    "worker-25": ("The same at batch 25", 7, lambda root: _worker_times(root, standard(), 25)),
    "worker-heavy": ("Worker CPU an image, heavy recipe", 5, lambda root: _worker_times(root, heavy())),
    "start": ("Wait at an epoch's start, with seed=", 11, lambda root: _first_waits(root, 0, False)),
    "start-unseeded": ("Wait at an epoch's start, persistent workers", 11, lambda root: _first_waits(root, None, True)),
}


def serve(root: Path) -> None:
    """Takes one measurement for each line that names a figure."""
    name, values = "", (value for value in ())
    with stubbed():
        for line in sys.stdin:
            if line.strip() != name:
                values.close()
                name = line.strip()
                values = FIGURES[name][2](root)
            value = next(values)
            wait_for_workers()
            print(value, flush=True)
        values.close()


def compare(names: list[str], against: Path, root: Path) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    sides = [
        subprocess.Popen(
            [sys.executable, checkout / "benchmarks", "revisions", "--serve", "--data", root],
            env={**os.environ, "PYTHONPATH": str(checkout)},
            **pipes,
        )
        for checkout in (Path(__file__).resolve().parents[2], against)
    ]

    def measure(side: subprocess.Popen[str], name: str) -> float:
        print(name, file=side.stdin, flush=True)
        return float(side.stdout.readline())

    print("| Median, in ms | This | The other | The other over this |\n|---|---|---|---|")
    for name in names:
        title, count, _ = FIGURES[name]
        ours, theirs = map(statistics.median, zip(*([measure(side, name) for side in sides] for _ in range(count))))
        print(f"| {title} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f}x |", flush=True)
    for side in sides:
        side.communicate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", nargs="*", help=f"any of: {', '.join(FIGURES)}")
    parser.add_argument("--data", type=Path, help="an ImageFolder of JPEG photos; without it, some are made")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--against", type=Path, help="the other checkout, with its extensions built in place")
    which.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments.data)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(
                arguments.figures or list(FIGURES), arguments.against, arguments.data or write_photos(Path(scratch))
            )
