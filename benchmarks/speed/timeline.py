"""Draws docs/overlap.png from the trace of a real training run."""

from __future__ import annotations

import argparse
import itertools
import json
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from support.common import BATCH, HAS_GPU, photos, run, standard
from support.training import LAYOUT, step_and_ceiling
from torch.utils.data import DataLoader

from prefetch import CudaPrefetcher

COLOURS = {"batch": "#7fa6c9", "step": "#5c9e6f", "next()": "#c4453c", "copy": "#e39a2d", "augment": "#7a4fa3"}
_SKIPPED_STEPS, _DRAWN_STEPS = 24, 12


def _cpu_step() -> Callable[[Any], None]:
    """On one thread, which leaves the other cores to the workers."""
    torch.set_num_threads(1)
    model = torchvision.models.shufflenet_v2_x0_5()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    return step


def record(arguments: argparse.Namespace) -> None:
    if HAS_GPU:
        model, step, size, workers, options = "ResNet-50", step_and_ceiling("resnet50")[0], BATCH, 8, LAYOUT
    else:
        model, step, size, workers, options = "ShuffleNet V2", _cpu_step(), 32, 2, {}
    plain = DataLoader(photos(arguments.data, standard()), size, shuffle=True, num_workers=workers)
    with CudaPrefetcher(plain, **options) as loader:
        for batch in itertools.islice(loader, 56):
            step(batch)
        report = loader.report()
        report.save_trace(arguments.out / "trace.json")
    print(report)
    title = f"{model}, batch {size}, on {report.device if HAS_GPU else 'a CPU, with no GPU'}"
    (arguments.out / "trace-title.txt").write_text(title, encoding="utf-8")


def draw(arguments: argparse.Namespace) -> None:
    from matplotlib import patches, pyplot

    events = json.loads((arguments.out / "trace.json").read_text(encoding="utf-8"))["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    calls = sorted(event["ts"] for event in spans if event["name"] == "next()")
    first, last = calls[_SKIPPED_STEPS], calls[_SKIPPED_STEPS + _DRAWN_STEPS]
    figure, axes = pyplot.subplots(figsize=(10, 1.3 + 0.3 * len(tracks)), layout="constrained")
    for event in spans:
        colour, is_long = COLOURS[event["name"]], event["name"] in ("batch", "step")
        style = {"color": colour, "ec": "white" if is_long else colour, "lw": 0.8, "zorder": 1 if is_long else 2}
        axes.barh(event["tid"], event["dur"] / 1e3, 0.7, (event["ts"] - first) / 1e3, **style)
    axes.set(xlim=(0, (last - first) / 1e3), xlabel="milliseconds", yticks=[*tracks], yticklabels=[*tracks.values()])
    axes.set_title((arguments.out / "trace-title.txt").read_text(encoding="utf-8"))
    names = {event["name"] for event in spans}
    handles = [patches.Patch(color=colour, label=name) for name, colour in COLOURS.items() if name in names]
    figure.legend(handles=handles, loc="outside right")
    figure.savefig(arguments.out / "overlap.png", dpi=100)


if __name__ == "__main__":
    run({"record": record, "draw": draw}, __doc__)
