"""Photos at batch 256, beside the stock DataLoader, timm's prefetch loader and turboloader."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import peers
import psutil
from common import BATCH, CORES, HAS_GPU, heavy, needs_gpu, on_cores, photos, rate, run, standard
from training import LAYOUT, step_and_ceiling

Contenders = dict[str, Callable[[int], Iterator[Any]]]  # By name, from a number of workers.


def contenders(root: Path, **options: Any) -> Contenders:
    dataset = photos(root, standard())
    found: Contenders = {
        "ours": lambda workers: peers.ours(dataset, workers, **options),
        "stock": lambda workers: peers.stock(dataset, workers),
        "timm": lambda workers: peers.timm(root, workers),
        "turboloader": lambda workers: peers.turbo(root, workers),
    }
    return {name: make for name, make in found.items() if name in ("ours", "stock") or importlib.util.find_spec(name)}


def _cpu_per_image(batches: Iterator[Any], in_threads: bool) -> float:
    """turboloader works in this process. The others have one worker, which is timed over four batches."""
    next(batches)
    process = psutil.Process() if in_threads else max(psutil.Process().children(), key=psutil.Process.create_time)

    def settled() -> float:
        """Once the read-ahead is full, the same number of batches is made as taken."""
        before = -1.0
        while before != (before := sum(process.cpu_times()[:2])):
            time.sleep(0.15)
        return before

    started = settled()
    for _ in range(4):
        next(batches)
    return (settled() - started) / (4 * BATCH)


def cpu(arguments: argparse.Namespace) -> None:
    """The median of three rounds, taken in turn."""
    makers, dataset = contenders(arguments.data), photos(arguments.data, heavy())
    makers["ours, heavy"] = lambda workers: peers.ours(dataset, workers)
    makers["stock, heavy"] = lambda workers: peers.stock(dataset, workers)
    rounds = [{name: _cpu_per_image(make(1), name == "turboloader") for name, make in makers.items()} for _ in range(3)]
    times = {name: statistics.median(taken[name] for taken in rounds) for name in makers}
    for name, seconds in times.items():
        ours = times["ours, heavy" if "heavy" in name else "ours"]
        print(f"{name:14} {1000 * seconds:5.2f} ms of CPU an image, {seconds / ours:.2f}x ours")


def _consume(root: Path, name: str, workers: int, step: float, talk: Any) -> None:
    multiprocessing.set_start_method("fork", force=True)
    make = contenders(root)[name]
    if HAS_GPU:  # The CUDA context and the compiled kernels count as imports.
        next(contenders(root)["ours"](1))
    talk.send(None)
    talk.recv()
    for _ in itertools.islice(make(workers), 4 * workers):
        time.sleep(step)


def _held(process: psutil.Process) -> np.ndarray:
    """The tree's PSS, and the same with all of the machine's shared memory, mapped or not. In MB."""
    pss = mapped = 0
    with contextlib.suppress(psutil.Error, OSError):
        for member in [process, *process.children(recursive=True)]:
            rollup = Path(f"/proc/{member.pid}/smaps_rollup").read_text()
            sizes = {name: 1024 * int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", rollup)}
            pss, mapped = pss + sizes.get("Pss", 0), mapped + sizes.get("Pss_Shmem", 0)
    return np.array([pss, pss - mapped + psutil.virtual_memory().shared]) / 1e6


def memory(arguments: argparse.Namespace) -> None:
    """The peak of a fresh process and its workers, less what it had after its imports.

    PSS overlooks the stock loader's finished batches: no process maps them while they wait in its queue.
    """
    context = multiprocessing.get_context("forkserver")
    for workers, limit in itertools.product((2, 8), ("loader", "step")):
        peaks, step = {}, 2.0 / min(workers, CORES) if limit == "step" else 0.0
        for name in ("ours", "stock"):
            ours, theirs = context.Pipe()
            process = context.Process(target=_consume, args=(arguments.data, name, workers, step, theirs))
            process.start()
            ours.recv()
            watched = psutil.Process(process.pid)
            base = peak = _held(watched)
            ours.send(None)
            while process.is_alive():
                peak = np.maximum(peak, _held(watched))
                time.sleep(0.1)
            peaks[name] = peak - base
        print(f"{workers} workers, the {limit} is the limit")
        for measure, mine, stock in zip(("PSS", "with queued batches"), peaks["ours"], peaks["stock"]):
            print(f"  {measure}: ours {mine:.0f} MB, stock {stock:.0f} MB, {mine / stock:.0%}")


def _best(make: Any, name: str, seconds: float, cores: int, step: Any = None) -> tuple[float, float, int]:
    """The stock loader, which pins in a thread, gets the better of two worker counts."""
    counts = {cores, cores - max(1, cores // 8)} if name == "stock" and not step else {cores}
    return max((*rate(make(workers), seconds, step, workers), workers) for workers in counts)


def compare(makers: Contenders, seconds: float) -> None:
    results = {}
    for name, make in makers.items():
        batches, cores, workers = results[name] = _best(make, name, seconds, CORES)
        ratio = next(iter(results.values()))[0] / batches
        print(
            f"{name:12} {batches * BATCH:8,.0f} images/s, {workers} workers on {cores:.1f} cores; ours is {ratio:.2f}x"
        )


def alone(arguments: argparse.Namespace) -> None:
    compare(contenders(arguments.data), arguments.seconds)


def alone_heavy(arguments: argparse.Namespace) -> None:
    dataset = photos(arguments.data, heavy())
    compare({"ours": lambda n: peers.ours(dataset, n), "stock": lambda n: peers.stock(dataset, n)}, arguments.seconds)


def train(arguments: argparse.Namespace) -> None:
    compare_training(contenders(arguments.data, **LAYOUT), {"resnet50": 6, "resnet18": 16}, arguments.seconds)


def compare_training(makers: Contenders, cases: dict[str, int], seconds: float) -> None:
    next(makers["ours"](1))  # Compiling in a timed run would let the workers get ahead.
    for model, wanted in cases.items():
        cores = min(wanted, CORES)
        step, ceiling = step_and_ceiling(model)
        print(f"{model} on {cores} cores; ceiling {ceiling * BATCH:,.0f} images/s")
        for name, make in makers.items():
            with on_cores(cores):
                batches, used, _ = _best(make, name, seconds, cores, step)
            print(f"  {name:12} {batches * BATCH:8,.0f} images/s, {batches / ceiling:.1%}, {used:.1f} cores in use")


if __name__ == "__main__":
    on_gpu = {"alone": alone, "heavy": alone_heavy, "train": train}
    run({"cpu": cpu, "memory": memory, **{name: needs_gpu(part) for name, part in on_gpu.items()}}, __doc__)
