"""What photos at batch 256 cost the host when a GPU does the pixel work: CPU time and memory. It needs no GPU."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import multiprocessing
import re
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from support import peers
from support.common import BATCH, CORES, HAS_GPU, heavy, photos, run, settled_cpu_seconds, standard
from support.peers import contenders
from support.stubbed_cuda import stubbed


def _as_on_a_gpu(name: str) -> contextlib.AbstractContextManager[None]:
    return stubbed() if name.startswith("ours") and not HAS_GPU else contextlib.nullcontext()


def _cpu_per_image(name: str, batches: peers.Batches) -> float:
    with _as_on_a_gpu(name), contextlib.closing(batches):
        for _ in range(2):
            next(batches)
        started = settled_cpu_seconds(own=True)
        for _ in range(3):
            next(batches)
        return (settled_cpu_seconds(own=True) - started) / (3 * BATCH)


def cpu(arguments: argparse.Namespace) -> None:
    """The whole process tree, with one worker or thread: the median of three rounds, taken in turn.

    With no GPU, what ours and timm would do on one is left out, and so is the stock loader's pinning. The other peers
    are left out too, since they would move work there.
    """
    root, makers = arguments.data, contenders(arguments.data)
    if not HAS_GPU:
        makers = {
            name: makers[name] for name in ("ours", "stock", "stock, decode_image", "turboloader") if name in makers
        }
        if peers.is_installed("timm"):
            makers["timm"] = lambda workers: peers.timm(root, workers, normalises=False)
    dataset = photos(root, heavy())
    makers["ours, heavy"] = lambda workers: peers.ours(dataset, workers)
    makers["stock, heavy"] = lambda workers: peers.stock(dataset, workers)
    rounds = [{name: _cpu_per_image(name, make(1)) for name, make in makers.items()} for _ in range(3)]
    times = {name: statistics.median(taken[name] for taken in rounds) for name in makers}
    for name, seconds in times.items():
        ours = times["ours, heavy" if "heavy" in name else "ours"]
        print(f"{name:20} {1000 * seconds:5.2f} ms of CPU an image, {seconds / ours:.2f}x ours")


def _consume(root: Path, name: str, workers: int, step: float, talk: Any) -> None:
    multiprocessing.set_start_method("fork", force=True)
    dataset = photos(root, standard())
    with _as_on_a_gpu(name):
        if HAS_GPU or name == "ours":  # The CUDA context and the compiled kernels count as imports.
            next(peers.ours(dataset, 1))
        talk.send(None)
        talk.recv()
        for _ in itertools.islice(getattr(peers, name)(dataset, workers), 4 * workers):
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


if __name__ == "__main__":
    run({"cpu": cpu, "memory": memory}, __doc__)
