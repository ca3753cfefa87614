"""What each kind of pipeline gains with default options, and that awkward ones lose neither time nor memory.

CPU time is that of the whole process tree. With --stubbed it takes the CUDA path, with every CUDA call doing nothing.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import gc
import os
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import psutil
import torch
from support.common import TINY, run, settled_cpu_seconds
from support.ordinary_code import AWKWARD, COMMON, Files, Pipeline, Size
from support.stubbed_cuda import stubbed
from torch.utils.data import DataLoader

from prefetch import CudaPrefetcher

_ROUNDS = 1 if TINY else int(os.environ.get("ROUNDS", "5"))
_IS_STUBBED = "--stubbed" in sys.argv


@contextlib.contextmanager
def _loader(pipeline: Pipeline, *, is_wrapped: bool) -> Iterator[Any]:
    workers = pipeline.workers or _IS_STUBBED  # The stubs would show in a dataset's code in this process.
    loader = DataLoader(
        pipeline.dataset, pipeline.batch, collate_fn=pipeline.collate, num_workers=workers, persistent_workers=workers
    )
    if not is_wrapped:
        yield loader
        return
    with stubbed() if _IS_STUBBED else contextlib.nullcontext(), CudaPrefetcher(loader) as wrapped:
        yield wrapped


def _epoch(loader: Any) -> float:
    before = settled_cpu_seconds(own=True)
    for _ in loader:
        pass
    return settled_cpu_seconds(own=True) - before


def _times(pipeline: Pipeline) -> tuple[float, float, float]:
    """Stock's and our seconds a sample, and the median of the rounds' own ratios. The loaders take turns."""
    with _loader(pipeline, is_wrapped=False) as stock:
        _epoch(stock)
        with _loader(pipeline, is_wrapped=True) as ours:
            _epoch(ours)
            rounds = [(_epoch(stock), _epoch(ours)) for _ in range(_ROUNDS)]
    theirs, own = (statistics.median(seconds) / len(pipeline.dataset) for seconds in zip(*rounds))
    return theirs, own, statistics.median(stock / ours for stock, ours in rounds)


def _megabytes(pid: int, field: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1000


def _peak(pipeline: Pipeline, *, is_wrapped: bool) -> float:
    """How far the process that runs the dataset grows in one epoch, beyond the ring."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = _megabytes(os.getpid(), "RssAnon")
    with _loader(pipeline, is_wrapped=is_wrapped) as loader:
        _epoch(loader)
        pid = max(psutil.Process().children() or [psutil.Process()], key=psutil.Process.create_time).pid
        ring = _megabytes(pid, "RssShmem") if is_wrapped else 0
        return max(_megabytes(pid, "VmHWM") - _megabytes(pid, "RssFile") - ring - before, 0)


def _chosen(arguments: argparse.Namespace, table: dict[str, Callable[..., Pipeline]]) -> Iterator[tuple[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        for name, make in table.items():
            if any(word in name for word in arguments.only or [""]):
                yield name, lambda *size, make=make: make(Files(arguments.data, Path(scratch)), *size)


def common(arguments: argparse.Namespace) -> None:
    print("| Pipeline | Stock, ms an image | Ours | Stock over ours |\n|---|---|---|---|")
    for name, make in _chosen(arguments, COMMON):
        theirs, ours, ratio = _times(make())
        print(f"| {name} | {1e3 * theirs:.3g} | {1e3 * ours:.3g} | {ratio:.2f}x |", flush=True)


def _awkward(arguments: argparse.Namespace, size: Size) -> None:
    print("| Code | Stock, µs a batch | Ours | Ours over stock | Stock's peak, MB | Ours |\n|---|---|---|---|---|---|")
    for name, make in _chosen(arguments, AWKWARD):
        pipeline = make(size)
        theirs, ours, ratio = _times(pipeline)
        times = " | ".join(f"{1e6 * seconds * pipeline.batch:,.0f}" for seconds in (theirs, ours))
        peaks = " | ".join(f"{_peak(pipeline, is_wrapped=is_wrapped):.0f}" for is_wrapped in (False, True))
        print(f"| {name} | {times} | {1 / ratio:.2f}x | {peaks} |", flush=True)


def awkward(arguments: argparse.Namespace) -> None:
    _awkward(arguments, Size())


def large_batches(arguments: argparse.Namespace) -> None:
    _awkward(arguments, Size(batch=10))


def large_images(arguments: argparse.Namespace) -> None:
    _awkward(arguments, Size(area=10))


def _options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", action="append", help="only the rows whose names have this in them")
    parser.add_argument("--stubbed", action="store_true", help="take the CUDA path")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "cuda-prefetch")
    torch.set_num_threads(1)  # As in a worker. Idle threads would spin.
    run({part.__name__: part for part in (common, awkward, large_batches, large_images)}, __doc__, options=_options)
