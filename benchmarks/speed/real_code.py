"""Worker CPU time an image, ours against the stock loader's, on pipelines shaped like popular training code.

The workers do what they would do beside a GPU, so it needs none. The parts are in tests/support/real_pipelines.py.
The last two are pipelines in which nothing can move, where wrapping should cost next to nothing.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from real_pipelines import PIPELINES, Own, paths_in, pipeline, standard
from support.common import HAS_GPU, TINY, run, settled_cpu_seconds
from support.stubbed_cuda import stubbed
from torch.utils.data import DataLoader
from torchvision import transforms

from prefetch import CudaPrefetcher

_ROUNDS = 3


@pipeline(0.95)
def nothing_moves_photos(folder: Path, scratch: Path, px: Callable[[int], int], **settings: Any) -> DataLoader:
    def make(path: Path) -> torch.Tensor:
        pixels = np.array(Image.open(path).convert("RGB"))
        return torch.from_numpy(np.resize(pixels, (3, px(224), px(224))))

    return DataLoader(Own(paths_in(folder), make), **settings)


@pipeline(0.95)
def nothing_moves_small(folder: Path, scratch: Path, px: Callable[[int], int], **settings: Any) -> DataLoader:
    recipe = transforms.Compose([standard(32), lambda image: image - image.mean()])
    arrays = np.random.default_rng(0).integers(0, 256, (40 if TINY else 2000, 32, 32, 3), np.uint8)
    return DataLoader(Own(arrays, lambda array: recipe(Image.fromarray(array))), **settings)


def _seconds(loader: Iterable[Any]) -> float:
    """Of the workers, for one epoch."""
    started = settled_cpu_seconds(own=False)
    for _ in loader:
        pass
    return settled_cpu_seconds(own=False) - started


def _as_on_a_gpu() -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    if not HAS_GPU:
        stack.enter_context(stubbed())
        stack.enter_context(mock.patch("prefetch.images.run.runner.by_kernel", lambda *_: None))
    return stack


def measure(name: str, arguments: argparse.Namespace) -> None:
    make = PIPELINES[name]
    if make.needs and not importlib.util.find_spec(make.needs):
        print(f"needs {make.needs}")
        return
    settings = {"batch_size": 4 if TINY else 50, "num_workers": 1, "persistent_workers": True}
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stock, inner = (
            make(arguments.data, Path(scratch), lambda size: size // (8 if TINY else 1), **settings) for _ in "ab"
        )
        images = len(stock.dataset) if name.startswith("nothing") else len(paths_in(arguments.data))
        with _as_on_a_gpu():
            ours = CudaPrefetcher(inner, "cuda")
        rounds: list[tuple[float, float]] = []
        while len(rounds) <= _ROUNDS and (len(rounds) < 2 or sum(map(sum, rounds)) < 3 * arguments.seconds):
            theirs = _seconds(stock)
            with _as_on_a_gpu():
                rounds.append((theirs, _seconds(ours)))
        with _as_on_a_gpu():
            on_cpu = ", ".join(ours.plan().on_cpu)
            ours.close()
    theirs, mine = (1000 * statistics.median(side) / images for side in zip(*rounds[1:]))  # The first warms up.
    note = f"; on the CPU: {on_cpu}" if on_cpu else ""
    print(f"stock {theirs:.2f} ms, ours {mine:.2f} ms: {theirs / mine:.2f}x (target {make.target}x){note}", flush=True)


if __name__ == "__main__":
    run({name: functools.partial(measure, name) for name in PIPELINES}, __doc__)
