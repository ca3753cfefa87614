"""Turns all of a batch's recorded tensors into a few launches, each with a table of one row per image.

Images advance in rounds: in round n every image takes its n-th step, with one launch for each op that occurs in the
round. Tensors of one kind share a buffer, which one more launch fills. So the launches are bounded by the recipe,
whatever the batch's size, and whether or not its images are stacked.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..model import ledger
from ..model.launch import FLOAT_SCRATCH, SCRATCH, Launch, Placed
from ..model.levels import Levels
from ..model.payload import DeviceJob, Payload
from ..model.recorded import RecordedImage, RecordedTensor, WholeBatch, windows_of
from ..model.source import ImageSource
from ..model.view import View
from ..ops import OPS, erase, resample
from ..ops.op import pixel_bytes
from . import costs
from .blends import Blended
from .large_images import shrunk
from .plan import Output, Plan
from .tolerance import Sample

_ALIGNMENT = 256  # Of each tensor in its buffer, in elements. Compiled models expect aligned inputs.

# Rows by the round in which they run, their op, and whether it works on floats.
Tables = defaultdict[tuple[int, str, bool], list[Sequence[float]]]


class Buffer(NamedTuple):
    """Outputs that are written alike, one after another."""

    size: int  # In elements, as the offsets are.
    outputs: list[tuple[Output, int]]  # Each with its offset.
    launches: list[Launch]
    computed: list[tuple[tuple[int, int, int], int]]  # Images made on the CPU: (offset, height, width), packed offset.


class Program(NamedTuple):
    launches: list[Launch]  # Those that write scratch memory.
    buffers: list[Buffer]


class ImageWork(NamedTuple):
    """What is left for an ImageRunner to do. The transport carries it without looking inside."""

    jobs: list[DeviceJob]
    program: Program
    scratch: int
    samples: list[Sample]
    blended: Sequence[Blended] = ()  # Their outputs are numbered after the program's.


def compile_program(plan: Plan, payload: Payload) -> Program:
    singly = [tensor for _, tensor in plan if not isinstance(tensor.rows, WholeBatch)]
    compiler = _Compiler([image for tensor in singly for image in tensor.images], payload)
    alike: dict[Hashable, list[tuple[Output, RecordedTensor]]] = defaultdict(list)
    for output, tensor in plan:
        alike[output.recorded_as, output.written_as, output.channels_last, output.image_shape[0]].append(
            (output, tensor)
        )
    buffers = [*map(compiler.buffer, alike.values())]
    return Program(compiler.launches(compiler.rounds), buffers)


def _for_view(turn: int, view: View, in_floats: bool) -> tuple[int, str, bool]:
    return turn, resample.OP.name, resample.mixes_floats(view, in_floats)


class _Compiler:
    def __init__(self, images: list[RecordedImage], payload: Payload) -> None:
        self._payload = payload
        self._levels: dict[Levels, int] = {}
        self._sent: dict[int, RecordedImage] = {}
        self._places: dict[ImageSource, Placed] = {}
        by_source: dict[ImageSource, list[RecordedImage]] = defaultdict(list)
        for image in images:
            by_source[image.source].append(image)
        for original, views in by_source.items():  # Each source is sent once, however many views read it.
            sent = shrunk(views, payload)
            self._sent.update(zip(map(id, views), sent))
            for source, window in windows_of(sent).items():
                self._places[source] = source.place(window, payload)
            original.forget()
        ledger.spend(len(images) * costs.FINISHING_AN_IMAGE)
        self.rounds: Tables = defaultdict(list)

    def launches(self, tables: Tables) -> list[Launch]:
        return [
            OPS[op].launch_of(np.array(tables[turn, op, in_floats], np.float64), in_floats, self._payload)
            for turn, op, in_floats in sorted(tables)
        ]

    def buffer(self, plan: Plan) -> Buffer:
        tables: Tables = defaultdict(list)
        outputs, computed, size = [], [], 0
        for output, tensor in plan:
            start = -(-size // _ALIGNMENT) * _ALIGNMENT
            size = start + output.size
            outputs.append((output, start))
            channels, height, width = output.image_shape
            offsets = range(start, size, channels * height * width)
            if isinstance(tensor.rows, WholeBatch):
                self._add_whole(tensor.rows, offsets, tables)
                continue
            for offset, row in zip(offsets, tensor.rows, strict=True):
                if isinstance(row, RecordedImage):
                    self._add_image(self._sent[id(row)], offset, tables)
                else:
                    values = row.as_subclass(torch.Tensor).reshape(-1).contiguous().view(torch.uint8)
                    computed.append(((offset, height, width), self._payload.put(values.numpy())))
        return Buffer(size, outputs, self.launches(tables), computed)

    def _table_of(self, levels: Levels) -> int:
        if levels not in self._levels:
            self._levels[levels] = self._payload.put(levels.values)
        return self._levels[levels]

    def _add_whole(self, batch: WholeBatch, offsets: range, tables: Tables) -> None:
        """With an array for each column, in place of a row for each image."""
        placed = batch.sources.place(batch.views, self._payload)
        row = resample.row(batch.views, placed, np.array(offsets), self._table_of(batch.first.levels))  # type: ignore[arg-type]
        table = np.empty((len(offsets), len(row)))
        for at, values in enumerate(row):
            table[:, at] = values
        tables[_for_view(0, batch.views, batch.first.in_floats)] += list(table)

    def _add_image(self, recorded: RecordedImage, offset: int, tables: Tables) -> None:
        view, placed = self._add_steps(recorded)
        row = resample.row(view, placed, offset, self._table_of(recorded.levels))
        tables[_for_view(0, view, recorded.in_floats)].append(row)
        for turn, erasure in enumerate(recorded.erasures, 1):
            tables[turn, erase.OP.name, False].append(erase.row(recorded, erasure, offset, self._payload))

    def _add_steps(self, recorded: RecordedImage) -> tuple[View, Placed]:
        """Add all but the image's last view to the rounds, and return that one with its input."""
        steps, last, placed = recorded.steps[:-1], recorded.steps[-1], self._places[recorded.source]
        if not isinstance(last, View):
            steps, last = recorded.steps, View.whole(last.height, last.width)
        if not steps:
            return last, placed
        floats_from = len(steps) if recorded.floats_from is None else recorded.floats_from
        sizes = [pixel_bytes(turn >= floats_from) * step.height * step.width for turn, step in enumerate(steps)]
        # Steps take turns at two images.
        targets = [self._payload.allocate_scratch(max(sizes[turn::2])) for turn in range(len(steps[:2]))]
        for turn, step in enumerate(steps):
            target, in_floats = targets[turn % 2], turn >= floats_from
            if isinstance(step, View):
                self.rounds[_for_view(turn, step, in_floats)].append(resample.row(step, placed, target, -1))
            else:
                before = steps[turn - 1]
                data = (0, 0) if step.data is None else (self._payload.put(step.data), step.data.nbytes)
                shapes = (step.height, step.width, before.height, before.width)
                self.rounds[turn, step.op, in_floats].append((placed.origin, target, *shapes, *data, *step.parameters))
            pixel = pixel_bytes(in_floats)
            placed = Placed(
                FLOAT_SCRATCH if in_floats else SCRATCH, target, pixel * step.width, pixel, 4 if in_floats else 1
            )
        return last, placed
