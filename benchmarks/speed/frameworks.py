"""Unedited scripts of other libraries, run by `python` and by `python -m prefetch`: their losses, and their loading.

A library that is not installed is left out. The scripts are in support/scripts/frameworks.py. With --simulated, each is
only trained, both ways, on the simulated GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import psutil
from support.common import TINY, run

_SCRIPTS = Path(__file__).parents[1] / "support" / "scripts" / "frameworks.py"
_SIMULATOR = Path(__file__).parents[2] / "tests" / "support"
_ROUNDS, _IMAGES = (1, 100) if TINY else (int(os.environ.get("ROUNDS", 5)), 1000)
_LIBRARIES = {
    **dict.fromkeys(("plain", "subclass", "spawned"), "torch"),
    **dict.fromkeys(("timm", "timm_mixup"), "timm"),
    **dict.fromkeys(("ultralytics_classifier", "ultralytics_detector"), "ultralytics"),
    "trainer": "transformers",
    **{name: name for name in ("lightning", "mmengine", "fastai", "monai", "detectron2")},
}
_WAYS = ([], ["-m", "prefetch"])


def _result(output: IO[str], errors: IO[str]) -> Any:
    for line in output:
        if line.startswith("RESULT "):
            return json.loads(line.partition(" ")[2])
    errors.seek(0)
    raise RuntimeError(errors.read()[-3000:])


@contextlib.contextmanager
def _started(way: list[str], name: str, data: Path, *, takes_turns: bool) -> Iterator[tuple[Any, IO[str], Path]]:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as errors:
        os.mkfifo(turns := Path(scratch, "turns"))
        command = [sys.executable, *way, _SCRIPTS, name, data.resolve(), scratch, *[turns] * takes_turns]
        path = os.pathsep.join(filter(None, [str(_SIMULATOR), os.environ.get("PYTHONPATH")]))
        settings = {"PYTHONPATH": path, "YOLO_OFFLINE": "1", "YOLO_CONFIG_DIR": scratch, "OMP_WAIT_POLICY": "PASSIVE"}
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, cwd=scratch, env=os.environ | settings
        ) as process:
            yield process, errors, turns


def _trained(way: list[str], name: str, data: Path) -> tuple[list[float], list[str]]:
    with _started(way, name, data, takes_turns=False) as (process, errors, _):
        losses = _result(process.stdout, errors)
        process.communicate()
        errors.seek(0)
        text = errors.read()
    if process.returncode:
        raise RuntimeError(text[-3000:])
    return losses, [line for line in text.splitlines() if line.startswith(("cuda-prefetch:", "Simulated GPU:"))]


def _settled_cpu_seconds(pid: int) -> float:
    """Of a process, its descendants and those that have ended, once its read-ahead is full."""

    def total() -> float:
        seconds = 0.0
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])
        return seconds

    before = -1.0
    while abs(before - (before := total())) > 0.015:
        time.sleep(0.15)
    return before


def _repeated(data: Path, root: Path) -> Path:
    """An ImageFolder of links, for epochs that are not mostly the workers' start."""
    for number, path in zip(range(_IMAGES), itertools.cycle(sorted(data.resolve().glob("*/*")))):
        (root / path.parent.name).mkdir(exist_ok=True)
        (root / path.parent.name / f"{number}.jpg").symlink_to(path)
    return root


def _loading(name: str, data: Path) -> list[tuple[float, ...]]:
    """For each round, the milliseconds an image both ways. The two processes take turns."""
    with contextlib.ExitStack() as stack:
        sides, data = [], _repeated(data, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        for way in _WAYS:
            process, errors, turns = stack.enter_context(_started(way, name, data, takes_turns=True))
            sides.append((process, errors, stack.enter_context(open(os.open(turns, os.O_RDWR), "w", 1))))

        def epoch(process: Any, errors: IO[str], turns: IO[str]) -> float:
            before = _settled_cpu_seconds(process.pid)
            print(file=turns)
            images = _result(process.stdout, errors)
            return 1000 * (_settled_cpu_seconds(process.pid) - before) / images

        return [tuple(epoch(*side) for side in sides) for _ in range(1 + _ROUNDS)][1:]


def measure(name: str, arguments: argparse.Namespace) -> None:
    if not importlib.util.find_spec(_LIBRARIES[name]):
        print(f"needs {_LIBRARIES[name]}")
        return
    if not arguments.no_training:
        before = ["-m", "simulated_gpu"] * arguments.simulated
        try:
            theirs, _ = _trained(before, name, arguments.data)
        except RuntimeError as error:
            print(f"It does not run here even without us: {str(error).strip().splitlines()[-1]}")
            return
        ours, summary = _trained(before + _WAYS[1], name, arguments.data)
        verdict = "are the same" if ours == theirs else f"DIFFER: {theirs} and {ours}"
        print(*summary, f"The {len(theirs)} losses {verdict}.", sep="\n", flush=True)
    if not (arguments.simulated or arguments.no_timing):
        rounds = _loading(name, arguments.data)
        stock, mine = map(statistics.median, zip(*rounds))
        ratio = statistics.median(one / other for one, other in rounds)
        print(f"stock {stock:.2f} ms an image, ours {mine:.2f} ms: {ratio:.2f}x", flush=True)


def _options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--simulated", action="store_true", help="train on the simulated GPU, and time nothing")
    parser.add_argument("--no-training", action="store_true", help="only time the loading")
    parser.add_argument("--no-timing", action="store_true", help="only compare the losses")


if __name__ == "__main__":
    run({name: functools.partial(measure, name) for name in _LIBRARIES}, __doc__, options=_options)
