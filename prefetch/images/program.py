"""Turns a batch of recorded images into a few launches, each with a table of one row per image.

Images advance in rounds: in round n every image takes its n-th step, with one launch for each op
that occurs in the round. The launches are bounded by the recipe, whatever the batch size. Between
steps an image is in scratch memory, at four bytes a pixel (red, green, blue, unused); a grey image
has three equal channels there.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from ..monitor.stats import DEVICE, BatchStats
from .levels import Levels
from .ops import erase, resample
from .pixels import SCRATCH, Pixels, Placed, Sink, Window
from .record.stand_ins import DeferredBatch
from .recorded import RecordedImage
from .view import View

# A row of any op but resample and erase: these, then the step's own parameters.
SOURCE, TARGET, HEIGHT, WIDTH, SOURCE_HEIGHT, SOURCE_WIDTH, PARAMETERS = range(7)

_LAST_ROUND = 1 << 30


class Launch(NamedTuple):
    op: str  # A name in ops/, or "finish" for the resample that writes the batch.
    table: int  # The offset of `rows` x `columns` float64 values.
    rows: int
    columns: int
    pixels: int  # The most that one row writes.
    side: int = 0  # For resample: the longest output side, and the most taps.
    taps: int = 0


class Program(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    launches: list[Launch]
    computed: tuple[tuple[int, int], ...] = ()  # Images made on the CPU: (place in the batch, offset).
    mixes: tuple[tuple[Any, ...], ...] = ()


def put(sink: Sink, values: np.ndarray) -> int:
    offset, memory = sink.allocate(values.nbytes)
    memory.view(values.dtype).reshape(values.shape)[:] = values
    return offset


def launch_of(op: str, rows: Any, sink: Sink) -> Launch:
    table = np.asarray(rows, dtype=np.float64)
    side = taps = 0
    if op in ("resample", "finish"):
        axes = table[:, resample.ROWS_AT :].reshape(len(table), 2, -1)
        sizes = axes[..., resample.SIZE]
        side, taps = int(sizes.max()), int(axes[..., resample.TAPS].max())
    else:
        sizes = table[:, [erase.HEIGHT, erase.WIDTH] if op == "erase" else [HEIGHT, WIDTH]]
    return Launch(op, put(sink, table), len(table), table.shape[1], int(sizes.prod(axis=1).max()), side, taps)


def place_sources(batches: list[DeferredBatch], sink: Sink) -> dict[Any, Placed]:
    """Send each source once, however many views read it."""
    windows: dict[Pixels, Window] = {}
    for batch in batches:
        for recorded in batch.recorded_images():
            source, window = recorded.source(), recorded.first_view.window()
            windows[source] = window.union(windows[source]) if source in windows else window
    return {source: source.place(window, sink) for source, window in windows.items()}


def compile_batch(batch: DeferredBatch, places: dict[Any, Placed], sink: Sink, stats: BatchStats) -> Program:
    if batch.compile is not None:
        return batch.compile(sink)
    tables: dict[tuple[int, str], list[tuple[float, ...]]] = defaultdict(list)
    levels: dict[Levels, int] = {}
    computed = []
    for index, recorded in enumerate(batch.rows):
        if not isinstance(recorded, RecordedImage):
            computed.append((index, put(sink, recorded.contiguous().view(torch.uint8).numpy())))
            continue
        if recorded.levels not in levels:
            levels[recorded.levels] = put(sink, recorded.levels.values)
        view, placed = _add_steps(recorded, places[recorded.origin], tables, sink)
        tables[_LAST_ROUND, "finish"].append(resample.row(view, placed, index, levels[recorded.levels]))
        for turn, (*box, values) in enumerate(recorded.erasures, _LAST_ROUND + 1):
            offset = put(sink, values.float().numpy())
            tables[turn, "erase"].append((index, *box, offset, values[0].numel() > 1))
    for names in {recorded.names for recorded in batch.recorded_images()} | {(mix[0],) for _, mix in batch.mixes}:
        for name in names:
            stats.place(name, DEVICE)
    launches = [launch_of(op, tables[turn, op], sink) for turn, op in sorted(tables)]
    return Program(tuple(batch.shape), batch.dtype, launches, tuple(computed), tuple(m for _, m in batch.mixes))


def _add_steps(
    recorded: RecordedImage, placed: Placed, tables: dict[tuple[int, str], list[tuple[float, ...]]], sink: Sink
) -> tuple[View, Placed]:
    """Add all but the image's last resample to the tables, and return that one with its input."""
    steps, last = recorded.steps[:-1], recorded.steps[-1]
    if not isinstance(last, View):
        steps, last = recorded.steps, View.whole(last.height, last.width)
    if not steps:
        return last, placed
    size = 4 * max(step.height * step.width for step in steps)
    buffers = [sink.allocate_scratch(size) for _ in steps[:2]]
    for turn, step in enumerate(steps):
        target = buffers[turn % 2]
        if isinstance(step, View):
            tables[turn, "resample"].append(resample.row(step, placed, target, -1))
        else:
            before = steps[turn - 1]
            sizes = (step.height, step.width, before.height, before.width)
            tables[turn, step.op].append((placed.origin, target, *sizes, *step.parameters))
        placed = Placed(SCRATCH, target, 4 * step.width, 4, 1)
    return last, placed
