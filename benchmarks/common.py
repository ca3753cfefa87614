"""What the benchmarks share: the photos, the recipes, and how a rate is taken."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import platform
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torchvision import transforms
from torchvision.datasets import ImageFolder

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH = 256
HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
CORES = len(os.sched_getaffinity(0))

for _noise in ("This DataLoader will create", "Synchronization debug mode", ".*Profiler clears", ".*has no workers"):
    warnings.filterwarnings("ignore", _noise)


def run(parts: dict[str, Callable[[argparse.Namespace], None]], doc: str | None, *, data: bool = True) -> None:
    """Runs the parts named on the command line, or all."""
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(parts)}")
    parser.add_argument("--seconds", type=float, default=3, help="the least time for one measurement")
    parser.add_argument("--out", type=Path, default=Path(tempfile.gettempdir()), help="where files are saved")
    if data:
        parser.add_argument("--data", required=True, type=Path, help="an ImageFolder of JPEG photos")
    arguments = parser.parse_args()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    print(
        f"# {torch.cuda.get_device_name() if HAS_GPU else 'no GPU'}; {CORES} cores of {cpu}; torch {torch.__version__}"
    )
    for name in arguments.parts or parts:
        print(f"## {name}", flush=True)
        parts[name](arguments)


def needs_gpu(part: Callable[[argparse.Namespace], None]) -> Callable[[argparse.Namespace], None]:
    return part if HAS_GPU else lambda _: print("needs a GPU")


def standard() -> transforms.Compose:
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def heavy(version: Any = transforms, to_tensor: Any = None) -> Any:
    steps = [version.RandomResizedCrop(224), version.ColorJitter(0.4, 0.4, 0.4, 0.1), version.TrivialAugmentWide()]
    return version.Compose(
        [*steps, to_tensor or version.ToTensor(), version.Normalize(MEAN, STD), version.RandomErasing(0.1)]
    )


def photos(root: Path, transform: Any, count: int = 400_000) -> ImageFolder:
    """The folder, with its files listed again and again."""
    dataset = ImageFolder(root, transform)
    dataset.samples = list(itertools.islice(itertools.cycle(dataset.samples), count))
    return dataset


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
    while time.perf_counter() - started < seconds:
        take()
        count += turn
    elapsed = now() - started
    return Rate(count / elapsed, (cpu_seconds() - cpu) / elapsed)


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader
