"""What the benchmarks share: the photos, the recipes, and how a rate is taken."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import platform
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from PIL import Image
from support.synthetic import write_photos
from torchvision import transforms
from torchvision.datasets import ImageFolder

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TINY = "--tiny" in sys.argv  # Only to see that everything runs.
BATCH, SIDE = (4, 32) if TINY else (256, 224)
CAMERA = (400, 300) if TINY else (4000, 3000)
HAS_GPU = torch.cuda.is_available()
IS_SIMULATED = HAS_GPU and torch.cuda.get_device_name() == "simulated GPU"
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
CORES = len(os.sched_getaffinity(0))
_waiting = [0.0]  # The CPU time spent on watching the workers, which is no loader's.

for _noise in ("This DataLoader will create", "Synchronization debug mode", ".*Profiler clears", ".*has no workers"):
    warnings.filterwarnings("ignore", _noise)


class Row(NamedTuple):
    figure: str
    of: str
    measured: str
    beside: str = ""
    target: str = ""


def print_row(row: Row) -> None:
    if IS_SIMULATED:  # A simulated time is no speed.
        row = row._replace(measured="ran", beside="")
    print(f"| {' | '.join(row)} |", flush=True)


@contextlib.contextmanager
def parsed(
    parts: Iterable[str],
    doc: str | None,
    *,
    data: bool = True,
    options: Callable[[argparse.ArgumentParser], None] | None = None,
) -> Iterator[argparse.Namespace]:
    """The command line, to which `options` may add. It also prints what machine this is."""
    parser = argparse.ArgumentParser(description=doc)
    if options is not None:
        options(parser)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(parts)}")
    parser.add_argument("--seconds", type=float, default=3, help="the least time for one measurement")
    parser.add_argument("--out", type=Path, default=Path(tempfile.gettempdir()), help="where files are saved")
    parser.add_argument("--tiny", action="store_true", help="only see that it runs")
    if data:
        parser.add_argument("--data", type=Path, help="an ImageFolder of JPEG photos; without it, some are made")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part is called {', '.join(unknown)}; choose from {', '.join(parts)}")
    if data and arguments.data and not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder")
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    gpu = torch.cuda.get_device_name() if HAS_GPU else "No GPU"
    source = f"; photos from {arguments.data or 'synthetic.py'}" if data else ""
    print(f"{gpu}; {CORES} cores of {cpu}; torch {torch.__version__}{source}.\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        if data and arguments.data is None:
            arguments.data = write_photos(Path(scratch), *((8, 8) if TINY else ()))
        yield arguments


def run(parts: dict[str, Callable[[argparse.Namespace], None]], doc: str | None, **settings: Any) -> None:
    """Runs the parts named on the command line, or all."""
    with parsed(parts, doc, **settings) as arguments:
        for name in arguments.parts or parts:
            print(f"## {name}", flush=True)
            parts[name](arguments)


def needs_gpu(part: Callable[[argparse.Namespace], None]) -> Callable[[argparse.Namespace], None]:
    return part if HAS_GPU else lambda _: print("needs a GPU")


def standard() -> transforms.Compose:
    steps = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def validation() -> transforms.Compose:
    steps = [transforms.Resize(SIDE * 8 // 7), transforms.CenterCrop(SIDE)]
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def heavy(version: Any = transforms, to_tensor: Any = None) -> Any:
    steps = [version.RandomResizedCrop(SIDE), version.ColorJitter(0.4, 0.4, 0.4, 0.1), version.TrivialAugmentWide()]
    return version.Compose(
        [*steps, to_tensor or version.ToTensor(), version.Normalize(MEAN, STD), version.RandomErasing(0.1)]
    )


def photos(root: Path, transform: Any, count: int = 1600 * BATCH) -> ImageFolder:
    """The folder, with its files listed again and again."""
    dataset = ImageFolder(root, transform)
    dataset.samples = list(itertools.islice(itertools.cycle(dataset.samples), count))
    return dataset


def write_mosaics(source: Path, root: Path, count: int) -> Path:
    """An ImageFolder of 12-megapixel photos. Each is made of small ones, since an enlargement has too little detail."""
    tiles = iter(photos(source, None))
    (root / "camera").mkdir()
    for number in range(count):
        mosaic = Image.new("RGB", CAMERA)
        for left in range(0, CAMERA[0], 500):
            for top in range(0, CAMERA[1], 375):
                mosaic.paste(next(tiles)[0].resize((500, 375)), (left, top))
        mosaic.save(root / "camera" / f"{number}.jpg", quality=92)
    return root


@contextlib.contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Confines every thread of this process, and so the workers that it starts."""

    def confine(cores: Iterable[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(int(thread), cores)

    everything = sorted(os.sched_getaffinity(0))
    confine(everything[:count])
    try:
        yield
    finally:
        confine(everything)


def now() -> float:
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def cpu_seconds() -> float:
    """Of this process and its workers."""
    total = 0.0
    for process in [psutil.Process(), *psutil.Process().children()]:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def wait_for_workers() -> None:
    """Until they have made all that they were asked for."""
    workers, quiet = psutil.Process().children(), 0
    while quiet < 3:
        time.sleep(0.003)
        quiet = 0 if any(map(_is_working, workers)) else quiet + 1


def _is_working(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return False


def _cpu_clock(*, own: bool) -> float:
    """Of the workers, and with `own` of this process's other threads."""
    # A process's CPU clock counts nanoseconds, where /proc has hundredths of a second.
    workers = sum(time.clock_gettime((~child.pid << 3) | 2) for child in psutil.Process().children())
    return workers + (time.process_time() - time.thread_time() if own else 0)


def settled_cpu_seconds(*, own: bool) -> float:
    """Of the workers, and with `own` of this process, once the read-ahead is full.

    Between two such moments, as many batches are made as taken.
    """
    started, before = time.thread_time(), -1.0
    while abs(before - (before := _cpu_clock(own=own))) > 0.001:
        wait_for_workers()
        time.sleep(0.05)
    _waiting[0] += time.thread_time() - started
    return before + (time.thread_time() - _waiting[0] if own else 0)


def time_of_settling() -> float:
    """Waits until the read-ahead is full, and gives the perf_counter() of the last work on it."""
    started, busy_until, before = time.thread_time(), time.perf_counter(), _cpu_clock(own=True)
    while time.perf_counter() - busy_until < 0.1:
        time.sleep(0.01)
        if (after := _cpu_clock(own=True)) - before > 0.002:
            busy_until = time.perf_counter()
        before = after
    _waiting[0] += time.thread_time() - started
    return busy_until


class Rate(NamedTuple):
    batches: float  # A second.
    cores: float  # In use meanwhile.


def rate(loader: Iterable[Any], seconds: float, step: Callable[[Any], Any] | None = None, turn: int = 1) -> Rate:
    """Workers finish in turns of `turn` batches, so whole turns are timed, after two to warm up."""
    batches = iter(loader)

    def take() -> None:
        for _ in range(turn):
            batch = next(batches)
            if step is not None:
                step(batch)

    take()
    take()
    count, cpu, started = 0, cpu_seconds(), now()
    while not count or (time.perf_counter() - started < seconds and not TINY):
        take()
        count += turn
    elapsed = now() - started
    return Rate(count / elapsed, (cpu_seconds() - cpu) / elapsed)


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader
