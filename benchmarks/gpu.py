"""Everything that needs a GPU, as one Markdown table, in under eight minutes: python benchmarks/gpu.py

The headline comes first, so a run that is cut short still has it. Peers that are not installed are left out.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from speed import small_data
from support import kernels, peers
from support.common import (
    BATCH,
    CORES,
    HAS_GPU,
    IS_SIMULATED,
    TINY,
    Rate,
    Row,
    heavy,
    on_cores,
    parsed,
    photos,
    print_row,
    rate,
    standard,
)
from support.peers import Contenders
from support.training import LAYOUT, step_and_ceiling

from prefetch import CudaPrefetcher

_LAST_START = 7 * 60  # Seconds after which no more is measured. No one row takes a minute.
_TARGETS = {"stock": "2.5x", "timm": "1.8x", "turboloader": "1.3x"}
_BY_THE_GPU = "ours, decode=gpu"


def _rates(makers: Contenders, cores: int, seconds: float, step: Any = None) -> Iterator[tuple[str, Rate | str]]:
    """A peer that cannot run gives its error in place of a rate."""
    for name, make in makers.items():
        # The stock loader pins in a thread of its own, so it gets the better of two worker counts.
        counts = {cores, max(1, cores - max(1, cores // 8))} if name == "stock" and not step else {cores}
        found: list[Rate] = []
        try:
            with on_cores(cores):
                for workers in counts:
                    with contextlib.closing(make(workers)) as batches:
                        found.append(rate(batches, seconds, step, workers))
        except Exception as error:
            if name.startswith("ours") or TINY:
                raise
            yield name, f"failed: {type(error).__name__}: {str(error).strip().splitlines()[:1]}"
        else:
            yield name, max(found)


def _compile(makers: Contenders) -> None:
    """Compiling in a timed run would let the workers get ahead."""
    for name in makers:
        if name.startswith("ours"):
            with contextlib.closing(makers[name](1)) as batches:
                next(batches)


def _alone(title: str, makers: Contenders, cores: int, seconds: float, targets: dict[str, str]) -> Iterator[Row]:
    _compile(makers)
    ours = 0.0
    for name, found in _rates(makers, cores, seconds):
        if isinstance(found, str):
            yield Row(f"{title}, {cores} cores", name, found)
            continue
        ours = ours or found.batches
        measured = f"{found.batches * BATCH:,.0f} images/s, {found.cores:.1f} cores in use"
        beside = "" if name == next(iter(makers)) else f"ours is {ours / found.batches:.2f}x"
        yield Row(f"{title}, {cores} cores", name, measured, beside, targets.get(name, ""))


def alone(arguments: argparse.Namespace) -> Iterator[Row]:
    yield from _alone("Loader alone", peers.contenders(arguments.data), CORES, arguments.seconds, _TARGETS)


def _train(makers: Contenders, model: str, wanted: int, share: str, seconds: float) -> Iterator[Row]:
    _compile(makers)
    cores = min(wanted, CORES)
    step, ceiling = step_and_ceiling(model)
    title = f"Training {model} with AMP, {cores} cores"
    yield Row(title, "ceiling: no loader", f"{ceiling * BATCH:,.0f} images/s")
    for name, found in _rates(makers, cores, seconds, step):
        if isinstance(found, str):
            yield Row(title, name, found)
            continue
        measured = f"{found.batches * BATCH:,.0f} images/s, {found.cores:.1f} cores in use"
        target = f"{share} on {wanted} cores" if name == next(iter(makers)) else ""
        yield Row(title, name, measured, f"{found.batches / ceiling:.1%} of the ceiling", target)


def train(arguments: argparse.Namespace) -> Iterator[Row]:
    makers = peers.contenders(arguments.data, **LAYOUT)
    yield from _train(makers, "resnet50", 6, "95%", arguments.seconds)
    yield from _train(makers, "resnet18", 16, "90%", arguments.seconds)


def decode(arguments: argparse.Namespace) -> Iterator[Row]:
    """Decoding on the GPU, beside the other loader that can."""

    def makers(*others: str, **options: Any) -> Contenders:
        ours = peers.contenders(arguments.data, decode="gpu", **options)["ours"]
        found = peers.contenders(arguments.data, **options)
        return {_BY_THE_GPU: ours} | {name: found[name] for name in others if name in found}

    targets = {"stock": "6x", "DALI": "Over 1x"}
    yield from _alone("Loader alone, decoding on the GPU", makers("stock", "DALI"), CORES, arguments.seconds, targets)
    yield from _train(makers("ours", "DALI", **LAYOUT), "resnet50", 2, "95%", arguments.seconds)
    yield from _train(makers("ours", "DALI", **LAYOUT), "resnet18", 4, "85%", arguments.seconds)
    measured = f"{kernels.our_milliseconds(arguments, standard(), decode='gpu'):.3f} ms"
    yield Row("GPU kernel time a batch, standard recipe", _BY_THE_GPU, measured, target="Decoding under 5 ms")


def alone_heavy(arguments: argparse.Namespace) -> Iterator[Row]:
    dataset = photos(arguments.data, heavy())
    makers = {"ours": lambda workers: peers.ours(dataset, workers), "stock": lambda n: peers.stock(dataset, n)}
    yield from _alone("Loader alone, heavy recipe", makers, CORES, arguments.seconds, {"stock": "4x"})


def flat(arguments: argparse.Namespace) -> Iterator[Row]:
    plain = peers.data_loader(photos(arguments.data, standard(), BATCH // 4 * 2), 0, BATCH // 4)
    once, epochs = CudaPrefetcher(plain), 4 if TINY else 40
    for name, wrap in (("wrapped once", lambda: once), ("wrapped anew each epoch", lambda: CudaPrefetcher(plain))):
        reserved = []
        for _ in range(epochs):
            for images, _ in wrap():
                images.sum()
            reserved.append(torch.cuda.memory_reserved() / 1e6)
        measured = f"{statistics.median(reserved[:5]):,.0f} MB at first, {reserved[-1]:,.0f} MB at the end"
        yield Row(f"Reserved GPU memory over {epochs} epochs", name, measured, target="Flat")


PARTS: dict[str, Callable[[argparse.Namespace], Iterator[Row]]] = {
    "alone": alone,
    "train": train,
    "caller": kernels.caller,
    "heavy": alone_heavy,
    "kernels": kernels.kernels,
    "flat": flat,
    "resident": small_data.resident,
    "cached": small_data.cached,
    "decode": decode,  # Last, since it is opt-in, and an error in a kernel would end all later CUDA work.
}


def main() -> int:
    started, status = time.monotonic(), 0
    with parsed(PARTS, __doc__) as arguments:
        if not HAS_GPU:
            sys.exit("torch sees no GPU. `python benchmarks` lists what a CPU can measure.")
        if missing := [name for name in peers.MODULES if not peers.is_installed(name)]:
            print(f"Not installed: {', '.join(missing)}.\n")
        print("| Figure | Of | Measured | Beside | Target |\n|---|---|---|---|---|")
        for name in arguments.parts or PARTS:
            try:
                with contextlib.closing(PARTS[name](arguments)) as rows:
                    while IS_SIMULATED or time.monotonic() - started < _LAST_START:
                        if (row := next(rows, None)) is None:
                            break
                        print_row(row)
                    else:
                        print(f"| {name} | | out of time; run `gpu.py {name}` | | |", flush=True)
            except Exception as error:
                traceback.print_exc()
                print(f"| {name} | | failed: {type(error).__name__} | | |", flush=True)
                status = 1
    return status


if __name__ == "__main__":
    if main():
        sys.exit(1)
