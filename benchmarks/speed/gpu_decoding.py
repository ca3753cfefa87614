"""decode="gpu": what it leaves for a worker, whether its pixels are Pillow's, and how fast its kernels are.

With no GPU, `pixels` and `mutants` run the compiled kernels on the simulated one.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import statistics
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import scan_compile
import simulated_gpu
import torch
from jpegs import random_window
from scan_batches import Batch, decode_mutants
from support.common import BATCH, HAS_GPU, needs_gpu, photos, run, settled_cpu_seconds, standard
from support.stubbed_cuda import stubbed
from torch.utils.data import DataLoader
from torchvision.transforms import RandomResizedCrop

from prefetch import CudaPrefetcher, _jpeg
from prefetch.images.model.view import Window
from prefetch.images.run.program import ImageWork
from prefetch.images.run.runner import ImageRunner, Images
from prefetch.images.sources.gpu_jpeg import huffman, launches

TARGETS = ("75", "80", "86", "89", "90", "100", "120", "gfx942")


def a_gpu() -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if HAS_GPU else simulated_gpu.running()


def plain_jpegs(root: Path) -> tuple[list[bytes], list[Window], int]:
    """The files whose decoding is put off, their whole windows, and how many files there are in all."""
    files = [path.read_bytes() for path in sorted(root.rglob("*")) if path.is_file()]
    plain = [(file, size) for file in files if (size := _jpeg.probe(file))]
    return [file for file, _ in plain], [Window(0, 0, *size[:2]) for _, size in plain], len(files)


def reasons(flags: list[int]) -> str:
    kinds = {"unsettled": huffman.UNSETTLED, "damaged": huffman.DAMAGED, "out of range": huffman.OUT_OF_RANGE}
    return ", ".join(f"{sum(bool(flag & bit) for flag in flags)} {name}" for name, bit in kinds.items())


def worker(arguments: argparse.Namespace) -> None:
    """One worker's CPU time on the standard recipe, with the same crops for all. The device's work is left out."""
    sizes: dict[str, list[int]] = collections.defaultdict(list)
    times: dict[str, list[float]] = collections.defaultdict(list)

    def skip(_: ImageRunner, work: ImageWork, packed: torch.Tensor, *__: object) -> Images:
        sizes[name].append(len(packed))
        return Images([torch.empty(0) for buffer in work.program.buffers for _ in buffer.outputs])

    with contextlib.nullcontext() if HAS_GPU else stubbed(), mock.patch.object(ImageRunner, "run", skip):
        loaders = {}
        for name in ("stock", "cpu", "gpu"):
            draws = torch.Generator().manual_seed(0)
            loader = DataLoader(photos(arguments.data, standard()), BATCH, num_workers=1, generator=draws)
            loaders[name] = iter(loader if name == "stock" else CudaPrefetcher(loader, decode=name))
            for _ in range(2):  # By then each slot's pages are in place.
                next(loaders[name])
        for _ in range(5):
            for name, batches in loaders.items():
                count, started = {"stock": 1, "cpu": 2, "gpu": 6}[name], settled_cpu_seconds(own=False)
                for _ in range(count):
                    next(batches)
                times[name].append((settled_cpu_seconds(own=False) - started) / count / BATCH)
    seconds = {name: statistics.median(taken) for name, taken in times.items()}
    both = min(map(len, sizes.values()))
    sent = {name: statistics.mean(found[1:both]) / BATCH for name, found in sizes.items()}
    print(f"stock: {1000 * seconds['stock']:.2f} ms an image")
    for name in sent:
        print(
            f'decode="{name}": {1000 * seconds[name]:.3f} ms an image, {seconds["stock"] / seconds[name]:.1f}x less; '
            f"{sent[name] / 1000:.0f} KB an image through the ring, {sent[name] / sent['cpu']:.0%}"
        )


def pixels(arguments: argparse.Namespace) -> None:
    """Every image whole, from the kernels alone. Small ones also in a random window."""
    files, windows, total = plain_jpegs(arguments.data)
    print(f"{len(files)} of {total} files are plain JPEGs")
    draws = np.random.default_rng(0)
    for file, window in list(zip(files, windows)):
        if len(file) < 10_000:
            files.append(file)
            windows.append(random_window(window.bottom, window.right, draws))
    flags, wrong, declined = [], 0, 0
    for first in range(0, len(files), 50):
        batch = Batch(files[first : first + 50], windows[first : first + 50])
        declined += batch.placed.count(None)
        with a_gpu():
            flags += batch.run_kernels()
            wrong += len(batch.wrong())
        print(f"{len(flags)} so far, {wrong} wrong, {len(flags) - flags.count(0)} flagged", file=sys.stderr)
    print(f"{len(flags)} windows decoded, {wrong} differ from Pillow's; flagged: {reasons(flags)}; {declined} declined")


def mutants(_: argparse.Namespace) -> None:
    """decode_mutants raises at any pixel that is not Pillow's, and the simulated GPU at any stray address."""
    with a_gpu():
        made, flags = decode_mutants(2000, seed=1)
    print(f"{len(flags)} of {made} mutated files reached the kernels, and all have Pillow's pixels")
    print(f"{flags.count(0)} are the kernels' own; flagged: {reasons(flags)}")


def compiling(_: argparse.Namespace) -> None:
    command = [sys.executable, scan_compile.__file__, *TARGETS]
    output = subprocess.check_output(command, text=True)
    found = collections.defaultdict(list)
    for line in map(json.loads, output.splitlines()):
        usage = f" {line['registers']} registers, {line['spilled_bytes']} spilled" if "registers" in line else ""
        found[line["target"]].append(line["kernel"] + usage)
    for target, kernels in found.items():
        print(f"{target}: {'; '.join(kernels)}")


@needs_gpu
def kernels(arguments: argparse.Namespace) -> None:
    """The device's time for a batch of the standard recipe's crops."""
    files, wholes, _ = plain_jpegs(arguments.data)
    picks = [number % len(files) for number in range(BATCH)]
    torch.manual_seed(0)
    windows = []
    for number in picks:
        like = torch.empty(3, wholes[number].bottom, wholes[number].right, device="meta")
        top, left, height, width = RandomResizedCrop.get_params(like, [0.08, 1], [3 / 4, 4 / 3])
        windows.append(Window(top, left, top + height, left + width))
    batch = Batch([files[number] for number in picks], windows)
    print(f"flagged: {reasons(batch.run_kernels())}; {len(batch.wrong())} differ from Pillow's")
    packed, times = torch.from_numpy(batch.packed()).cuda(), []
    for _ in range(30):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        launches.decode(packed, *batch.jobs[0], batch.scratch)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    print(f"{statistics.median(times):.2f} ms a batch of {BATCH}")


if __name__ == "__main__":
    run({"worker": worker, "pixels": pixels, "mutants": mutants, "compiling": compiling, "kernels": kernels}, __doc__)
