"""Draws docs/overlap.png from the trace of a real training run."""

from __future__ import annotations

import argparse
import itertools
import json

import peers
from common import needs_gpu, photos, run, standard
from training import LAYOUT, step_and_ceiling

from prefetch import CudaPrefetcher

COLOURS = {"batch": "#7fa6c9", "step": "#5c9e6f", "next()": "#c4453c", "copy": "#e39a2d", "augment": "#7a4fa3"}


def record(arguments: argparse.Namespace) -> None:
    step, _ = step_and_ceiling("resnet50")
    with CudaPrefetcher(peers.data_loader(photos(arguments.data, standard()), 8), **LAYOUT) as loader:
        for batch in itertools.islice(loader, 56):
            step(batch)
        print(loader.report())
        loader.report().save_trace(arguments.out / "trace.json")


def draw(arguments: argparse.Namespace) -> None:
    from matplotlib import patches, pyplot

    events = json.loads((arguments.out / "trace.json").read_text(encoding="utf-8"))["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    first = sorted(event["ts"] for event in spans if event["name"] == "copy")[24]
    figure, axes = pyplot.subplots(figsize=(10, 3.6), layout="constrained")
    for event in spans:
        edge = "white" if event["name"] in ("batch", "step") else COLOURS[event["name"]]
        axes.barh(
            event["tid"],
            event["dur"] / 1e3,
            0.7,
            (event["ts"] - first) / 1e3,
            color=COLOURS[event["name"]],
            ec=edge,
            lw=0.8,
        )
    axes.set(xlim=(-20, 800), xlabel="milliseconds", yticks=list(tracks), yticklabels=list(tracks.values()))
    axes.set_title(f"ResNet-50, batch 256, on an {events[0]['args']['name']}")
    figure.legend(
        handles=[patches.Patch(color=colour, label=name) for name, colour in COLOURS.items()], loc="outside right"
    )
    figure.savefig(arguments.out / "overlap.png", dpi=100)


if __name__ == "__main__":
    run({"record": needs_gpu(record), "draw": draw}, __doc__)
