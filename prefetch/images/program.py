"""Turns all of a batch's recorded tensors into a few launches, each with a table of one row per image.

Images advance in rounds: in round n every image takes its n-th step, with one launch for each op that occurs in the
round. Tensors of one kind share a buffer, which one more launch fills. So the launches are bounded by the recipe,
whatever the batch's size, and whether or not its images are stacked.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .backends.protocol import Launch
from .layout import Layout, row_shape
from .levels import Levels
from .ops import OPS, erase, resample
from .ops.op import pixel_bytes
from .oversized import shrunk
from .pixels import FLOAT_SCRATCH, SCRATCH, Placed
from .recorded import Bulk, RecordedImage, RecordedTensor, windows_of
from .sink import Sink
from .view import View

_ALIGNMENT = 256  # Of each tensor in its buffer, in elements. Compiled models expect aligned inputs.

# Rows by the round in which they run, their op, and whether it works on floats.
Tables = defaultdict[tuple[int, str, bool], list[Sequence[float]]]


class Output(NamedTuple):
    """Takes the place of a tensor that the batch's program will make."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    kind: type[torch.Tensor] = torch.Tensor


class Member(NamedTuple):
    """One tensor in a buffer."""

    output: Output
    offset: int  # In elements.
    mixes: tuple[tuple[Any, ...], ...]


class Buffer(NamedTuple):
    dtype: torch.dtype  # Of the recorded values.
    layout: Layout
    size: int
    image_channels: int
    members: list[Member]
    launches: list[Launch]
    computed: list[tuple[tuple[int, int, int], int]]  # Images made on the CPU: (offset, height, width), packed offset.


class Program(NamedTuple):
    launches: list[Launch]  # Those that write scratch memory.
    buffers: list[Buffer]


def compile_program(tensors: Sequence[RecordedTensor], layouts: Sequence[Layout], sink: Sink) -> Program:
    """Output n of the program is the n-th tensor."""
    compiler = _Compiler([image for tensor in tensors for image in tensor.images], sink)
    alike: dict[tuple[Any, ...], list[tuple[int, RecordedTensor]]] = defaultdict(list)
    for number, (tensor, layout) in enumerate(zip(tensors, layouts)):
        alike[layout, tensor.dtype, row_shape(tensor)[0]].append((number, tensor))
    buffers = [compiler.buffer(members, layout) for (layout, _, _), members in alike.items()]
    return Program(compiler.launches(compiler.rounds), buffers)


def _for_view(turn: int, view: View, in_floats: bool) -> tuple[int, str, bool]:
    return turn, resample.OP.name, resample.mixes_floats(view, in_floats)


class _Compiler:
    def __init__(self, images: list[RecordedImage], sink: Sink) -> None:
        self._sink = sink
        self._levels: dict[Levels, int] = {}
        self._sent = {id(image): shrunk(image, sink) for image in images}
        # Each origin is sent once, however many views read it.
        windows = windows_of(list(self._sent.values()))
        self._places = {origin: origin.place(window, sink) for origin, window in windows.items()}
        self.rounds: Tables = defaultdict(list)

    def launches(self, tables: Tables) -> list[Launch]:
        return [
            OPS[op].launch_of(np.array(tables[turn, op, in_floats], np.float64), in_floats, self._sink)
            for turn, op, in_floats in sorted(tables)
        ]

    def buffer(self, tensors: list[tuple[int, RecordedTensor]], layout: Layout) -> Buffer:
        tables: Tables = defaultdict(list)
        members, computed, size = [], [], 0
        for number, tensor in tensors:
            start = -(-size // _ALIGNMENT) * _ALIGNMENT
            size = start + math.prod(tensor.shape)
            members.append(Member(Output(number, tensor.shape, tensor.dtype, tensor.kind), start, tensor.mixes))
            channels, height, width = row_shape(tensor)
            offsets = range(start, size, channels * height * width)
            if isinstance(tensor.rows, Bulk):
                self._add_bulk(tensor.rows, offsets, tables)
                continue
            for offset, row in zip(offsets, tensor.rows, strict=True):
                if isinstance(row, RecordedImage):
                    self._add_image(self._sent[id(row)], offset, tables)
                else:
                    values = row.as_subclass(torch.Tensor).reshape(-1).contiguous().view(torch.uint8)
                    computed.append(((offset, height, width), self._sink.put(values.numpy())))
        return Buffer(tensor.dtype, layout, size, channels, members, self.launches(tables), computed)

    def _table_of(self, levels: Levels) -> int:
        if levels not in self._levels:
            self._levels[levels] = self._sink.put(levels.values)
        return self._levels[levels]

    def _add_bulk(self, bulk: Bulk, offsets: range, tables: Tables) -> None:
        view, placed = bulk.place(self._sink)
        row = resample.row(view, placed, np.array(offsets), self._table_of(bulk.levels))  # type: ignore[arg-type]
        table = np.empty((len(offsets), len(row)))
        for at, values in enumerate(row):
            table[:, at] = values
        tables[_for_view(0, view, bulk.in_floats)] += list(table)

    def _add_image(self, recorded: RecordedImage, offset: int, tables: Tables) -> None:
        view, placed = self._add_steps(recorded)
        row = resample.row(view, placed, offset, self._table_of(recorded.levels))
        tables[_for_view(0, view, recorded.in_floats)].append(row)
        for turn, erasure in enumerate(recorded.erasures, 1):
            tables[turn, erase.OP.name, False].append(erase.row(recorded, erasure, offset, self._sink))

    def _add_steps(self, recorded: RecordedImage) -> tuple[View, Placed]:
        """Add all but the image's last view to the rounds, and return that one with its input."""
        steps, last, placed = recorded.steps[:-1], recorded.steps[-1], self._places[recorded.origin]
        if not isinstance(last, View):
            steps, last = recorded.steps, View.whole(last.height, last.width)
        if not steps:
            return last, placed
        floats_from = len(steps) if recorded.floats_from is None else recorded.floats_from
        sizes = [pixel_bytes(turn >= floats_from) * step.height * step.width for turn, step in enumerate(steps)]
        # Steps take turns at two images.
        targets = [self._sink.allocate_scratch(max(sizes[turn::2])) for turn in range(len(steps[:2]))]
        for turn, step in enumerate(steps):
            target, in_floats = targets[turn % 2], turn >= floats_from
            if isinstance(step, View):
                self.rounds[_for_view(turn, step, in_floats)].append(resample.row(step, placed, target, -1))
            else:
                before = steps[turn - 1]
                data = (0, 0) if step.data is None else (self._sink.put(step.data), step.data.nbytes)
                shapes = (step.height, step.width, before.height, before.width)
                self.rounds[turn, step.op, in_floats].append((placed.origin, target, *shapes, *data, *step.parameters))
            pixel = pixel_bytes(in_floats)
            placed = Placed(
                FLOAT_SCRATCH if in_floats else SCRATCH, target, pixel * step.width, pixel, 4 if in_floats else 1
            )
        return last, placed
