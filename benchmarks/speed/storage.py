"""Slow storage and the cache on disk, with no GPU. A preloaded library gives each file its delay."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pandas as pd
import psutil
import slow_storage
import torch
from PIL import Image
from support import peers
from support.common import BATCH, TINY, photos, run, settled_cpu_seconds, standard
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset
from torchvision.datasets import ImageFolder

from prefetch import Cache, CudaPrefetcher

ROUNDS = int(os.environ.get("ROUNDS", 1 if TINY else 3))
DELAY = 0.01


def _write(source: Path, root: Path, suffix: str = "jpg") -> Path:
    """An epoch of files that all differ, since the cache would keep equal ones only once."""
    (folder := root / suffix / "photos").mkdir(parents=True)
    files = []
    for path, _ in ImageFolder(source).samples[: peers.EPOCH]:
        if suffix != "jpg":
            Image.open(path).convert("RGB").save(path := root / f"scratch.{suffix}")
        files.append(Path(path).read_bytes())
    for number, data in zip(range(peers.EPOCH), itertools.cycle(files)):
        mark = b"%06d" % number  # As a comment, or after the end.
        marked = data[:2] + b"\xff\xfe\0\x08" + mark + data[2:] if suffix == "jpg" else data + mark
        (folder / f"{number:06}.{suffix}").write_bytes(marked)
    os.sync()
    return folder.parent


class Table(Dataset[Any]):
    """The usual dataset of one's own: a folder, and a DataFrame of names."""

    def __init__(self, root: Path) -> None:
        self.folder, self.transform = root / "photos", standard()
        self.frame = pd.DataFrame({"name": sorted(os.listdir(self.folder)), "label": 0})

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, index: int) -> Any:
        row = self.frame.iloc[index]
        return self.transform(Image.open(self.folder / row["name"]).convert("RGB")), row["label"]


def _rate(dataset: Any, delay: float, wrap: Callable[..., Iterable[Any]] = CudaPrefetcher, **options: Any) -> float:
    """Images a second of a new loader's first epoch, from iter() on, with one worker and nothing in the page cache."""
    loader = wrap(DataLoader(dataset, BATCH // 4, shuffle=True, num_workers=1), **options)
    slow_storage.start_cold(delay)
    started = time.perf_counter()
    for _ in loader:
        pass
    return len(dataset) / (time.perf_counter() - started)


def _spread(values: Iterable[float], style: str) -> str:
    low, *_, high = values = sorted([*values] * 2)
    return f"{statistics.median(values):{style}} ({low:{style}} to {high:{style}})"


def ahead(arguments: argparse.Namespace) -> None:
    if "SLOW_STORAGE_ROOT" not in os.environ:
        with tempfile.TemporaryDirectory(dir=arguments.out) as scratch:
            options = [argument for argument in sys.argv[1:] if argument not in PARTS]
            command = [sys.executable, Path(__file__).parents[1], "storage", "ahead", *options]
            subprocess.run(command, env=slow_storage.environment(Path(scratch, "mount"), scratch), check=True)
        return
    mount = Path(os.environ["SLOW_STORAGE_ROOT"])
    root, cache = _write(arguments.data, mount), Cache("disk", directory=mount.parent)
    folder = ImageFolder(root, standard())
    cases: dict[str, tuple[Any, dict[str, Any]]] = {
        "ImageFolder": (folder, {}),
        "A DataFrame of names": (Table(root), {}),
        "ImageFolder, warm cache on disk": (folder, {"cache": cache}),
        "ImageFolder, not read ahead": (Subset(folder, range(2 * BATCH)), {"read_files_ahead": False}),
        "ImageFolder, stock": (Subset(folder, range(2 * BATCH)), {"wrap": iter}),
    }
    _rate(folder, 0, cache=cache)
    files = [*root.glob("*/*"), *mount.parent.glob("images-*/*")]
    os.sync()
    print(f"| First epoch | Local | At {1e3 * DELAY:g} ms a file | Kept |\n|---|---|---|---|")
    for name, (dataset, options) in cases.items():
        rates = []
        for delay in (0, DELAY) * ROUNDS:
            slow_storage.start_cold(0)
            _read_all(files)
            rates.append(_rate(dataset, delay, **options))
        local, slow = rates[::2], rates[1::2]
        kept = _spread((one / other for one, other in zip(slow, local)), ".0%")
        print(f"| {name} | {statistics.median(local):,.0f} | {statistics.median(slow):,.0f} | {kept} |", flush=True)


def _read_all(files: Iterable[Path]) -> None:
    """Into a buffer, since a virtual machine also pays for the first touch of each page."""
    buffer = bytearray(1 << 20)
    for path in files:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _an_epoch(loader: Any) -> peers.Batches:
    """FFCV's thread and its buffers would outlive the iterator."""
    with contextlib.closing(iter(loader)) as batches:
        yield from batches


def _turns(loaders: dict[str, peers.Batches], turns: int, files: Iterable[Path] = ()) -> dict[str, list[float]]:
    """CPU seconds an image. Each turn is two batches, and starts and ends with the read-ahead full.

    The `files` are read before each, since some virtual machines soon drop idle ones from the page cache.
    """
    times: dict[str, list[float]] = {name: [] for name in loaders}
    with contextlib.ExitStack() as stack:
        for loader in loaders.values():
            next(stack.enter_context(contextlib.closing(loader)))
        for loader in loaders.values():  # Only now, since each fork makes the memory of earlier batches dear again.
            next(loader), next(loader)
        for _ in range(turns):
            for name, loader in loaders.items():
                _read_all(files)
                before = settled_cpu_seconds(own=True)
                next(loader), next(loader)
                times[name].append((settled_cpu_seconds(own=True) - before) / (2 * BATCH))
    return times


def _print(title: str, times: dict[str, list[float]], base: str) -> None:
    for name, seconds in times.items():
        ratios = _spread((theirs / ours for theirs, ours in zip(seconds, times[base])), ".2f")
        print(f"{title}, {name}: {1e3 * statistics.median(seconds):.2f} ms an image, {ratios} times {base}", flush=True)


def local(arguments: argparse.Namespace) -> None:
    """What reading ahead costs where it is not needed."""
    dataset = photos(arguments.data, standard())
    loaders = {"off": peers.ours(dataset, 1, read_files_ahead=False), "on": peers.ours(dataset, 1)}
    _print("Local files", _turns(loaders, 10 * ROUNDS), "off")
    count, least = BATCH * BATCH, {False: math.inf, True: math.inf}
    for is_on in (False, True) * 10 * ROUNDS:  # Samples that cost next to nothing show what photos' noise hides.
        loader = CudaPrefetcher(DataLoader(range(count), BATCH // 4, collate_fn=len), read_files_ahead=is_on)
        started = time.process_time()
        for _ in loader:
            pass
        least[is_on] = min(least[is_on], time.process_time() - started)
    print(f"Being on adds {1e6 * (least[True] - least[False]) / count:.2f} microseconds a sample", flush=True)


def _fill(root: Path, cache: Cache) -> None:
    torch.set_num_threads(1)
    for dataset in (ImageFolder(root, standard()), Table(root)):
        for _ in CudaPrefetcher(DataLoader(dataset, BATCH, num_workers=2), cache=cache):
            pass


def disk(arguments: argparse.Namespace) -> None:
    """Another process has filled the warm cache. All turns, with their read-ahead, lie within the first epoch."""
    ffcv = peers.ffcv_loader(arguments.data, 1, "raw") if peers.is_installed("FFCV") else None
    for suffix in ("jpg", "png"):
        with tempfile.TemporaryDirectory(dir=arguments.out) as scratch:
            root = _write(arguments.data, Path(scratch), suffix)
            warm, new = (Cache("disk", directory=Path(scratch, name)) for name in ("warm", "new"))
            filler = multiprocessing.get_context("fork").Process(target=_fill, args=(root, warm))
            filler.start()
            filler.join()
            folder, times = ImageFolder(root, standard()), dict[str, list[float]]()
            files = [*root.glob("*/*"), *Path(scratch).glob("warm/*/*")]
            if ffcv is not None:
                files.append(peers.ffcv_file("raw"))
            os.sync()
            for _ in range(ROUNDS + ROUNDS // 2):
                loaders = {"warm": peers.ours(folder, 1, cache=warm), "stock": peers.stock(folder, 1)}
                loaders["warm, own dataset"] = peers.ours(Table(root), 1, cache=warm)
                loaders |= {"no cache": peers.ours(folder, 1), "filling": peers.ours(folder, 1, cache=new)}
                loaders["warm, no worker"] = peers.ours(folder, 0, cache=warm)
                if ffcv is not None:  # A new epoch of the same loader, which takes half a minute to compile.
                    loaders["FFCV, raw pixels"] = _an_epoch(ffcv)
                for name, seconds in _turns(loaders, 2, files).items():
                    times.setdefault(name, []).extend(seconds)
                shutil.rmtree(Path(scratch, "new"))
            _print(suffix, times, "warm")
            _print(suffix, times, "warm, no worker")
            _print(suffix, {name: times[name] for name in ("filling", "no cache")}, "no cache")


def _rank(rank: int, root: Path, cache: Cache, barrier: Any) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
    torch.set_num_threads(1)
    dataset = ImageFolder(root, standard())
    sampler = DistributedSampler(dataset, 4, rank)
    with CudaPrefetcher(DataLoader(dataset, BATCH // 8, sampler=sampler), cache=cache) as loader:
        for epoch in range(8):
            sampler.set_epoch(epoch)
            for _ in loader:
                pass
        barrier.wait()
        barrier.wait()


def ranks(arguments: argparse.Namespace) -> None:
    """What the system says that four ranks take after eight epochs, beside the size of the pixels."""
    with tempfile.TemporaryDirectory(dir=arguments.out) as scratch:
        root, context = _write(arguments.data, Path(scratch)), multiprocessing.get_context("fork")
        pixels = sum(3 * image.width * image.height for image in map(Image.open, root.glob("*/*")))
        for cache in (Cache("host"), Cache("disk", directory=scratch)):
            barrier, before = context.Barrier(5), psutil.virtual_memory().shared
            processes = [context.Process(target=_rank, args=(rank, root, cache, barrier)) for rank in range(4)]
            for process in processes:
                process.start()
            barrier.wait()
            size = psutil.virtual_memory().shared - before
            size += sum(512 * path.stat().st_blocks for path in Path(scratch).glob("images-*/*"))
            barrier.wait()
            for process in processes:
                process.join()
            print(f"{cache.where}: {size / 1e6:,.0f} MB, {size / pixels:.2f} times the pixels", flush=True)


PARTS = {part.__name__: part for part in (ahead, local, disk, ranks)}

if __name__ == "__main__":
    run(PARTS, __doc__)
