"""The native back end: the process that loads a batch also finishes its images, one at a time.

An image goes from its decoded window to its place in the batch without leaving the processor's cache. One that the
canvas cannot finish is left to stock.py.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ...monitor.stats import CPU, DEVICE, BatchStats
from ..model.payload import Slot
from ..model.recorded import RecordedImage, RecordedTensor, WholeBatch, windows_of
from ..model.source import ImageSource
from . import canvas, sharing
from .backend import Filled
from .blends import Blender
from .plan import Plan
from .stock import has_kept_start, stock_result

NOT_EXACT = "the recipe has a step that only its own library gives bit for bit"


class _Job(NamedTuple):
    image: RecordedImage
    places: torch.Tensor
    number: int  # Of its own among the places.
    out: np.ndarray  # The bits of that place.
    is_drawn: bool


@dataclass(frozen=True)
class NativeBackend:
    exact: bool  # Whether every result must be the stock one bit for bit.
    is_asked_for: bool  # By an option or a GPU. Otherwise plan() tells which recipes the canvas had to leave.
    is_on = True

    def needs_no_calls(self, image: RecordedImage) -> bool:
        return (not self.exact or image.exact) and canvas.can_draw(image)

    def fill(self, plan: Plan, slot: Slot, stats: BatchStats) -> Filled:
        started, itemised = time.perf_counter(), stats.itemised()
        jobs: dict[ImageSource, list[_Job]] = defaultdict(list)
        made = []
        for output, tensor in plan:
            written = result = output.within(slot.empty((output.size,), output.dtype))
            if output.written_as != output.dtype:
                written = torch.empty_like(result, dtype=output.written_as)
            self._start(tensor, written.view(len(tensor.rows), *output.image_shape), jobs, stats)
            made.append((output, written, result))
        if jobs:
            surface = canvas.new_canvas() if canvas.is_built() else None
            for source, of_source in jobs.items():
                _finish(source, of_source, surface)
        for output, written, result in made:
            output.finish(written, result)
        stats.transform += time.perf_counter() - started - (stats.itemised() - itemised)
        return [output.in_class(result) for output, _, result in made], None

    def _start(
        self, tensor: RecordedTensor, places: torch.Tensor, jobs: dict[ImageSource, list[_Job]], stats: BatchStats
    ) -> None:
        """Writes the rows that have no source in common with others, and adds the rest to `jobs`."""
        placements: dict[tuple[tuple[str, ...], bool], None] = {}
        if isinstance(tensor.rows, WholeBatch):
            canvas.draw_all(tensor.rows, canvas.bits_of(places), places.dtype)
            placements[tensor.rows.first.names, True] = None
        else:
            blends = {}
            for number, (row, out) in enumerate(zip(tensor.rows, canvas.bits_of(places))):
                if isinstance(row, RecordedImage) and row.blend:
                    blends[number] = row.blend
                    placements[row.names, self.needs_no_calls(row.blend.first) or self.is_asked_for] = None
                elif isinstance(row, RecordedImage):
                    is_drawn = self.needs_no_calls(row)
                    jobs[row.source].append(_Job(row, places, number, out, is_drawn))
                    placements[row.names, is_drawn or self.is_asked_for] = None
                else:
                    places[number] = row.as_subclass(torch.Tensor).reshape(out.shape)
            if blends:
                Blender(blends).write(places)
        for names, has_moved in placements:
            for name in (*names, *tensor.names):
                stats.place(name, *((DEVICE,) if has_moved else (CPU, NOT_EXACT)))


def _finish(source: ImageSource, jobs: list[_Job], surface: Any) -> None:
    """The source is decoded once, however many views it has."""
    if len(jobs) > 1:
        source.expect(windows_of(job.image for job in jobs)[source])
    for job in jobs:
        if not job.is_drawn:
            job.places[job.number] = stock_result(job.image, is_only_read=True)
    drawn = []
    for job in jobs:
        if job.is_drawn and has_kept_start(job.image):
            job.places[job.number] = stock_result(job.image, is_only_read=True)
        elif job.is_drawn:
            drawn.append(job)
    if drawn:
        _draw(drawn, surface)
    source.forget()


def _draw(jobs: list[_Job], surface: Any) -> None:
    """For images of one source."""
    if len(jobs) > 1:
        alike: dict[Hashable, list[_Job]] = defaultdict(list)
        for job in jobs:
            alike[sharing.first_work(job.image)].append(job)
        jobs = []
        for work, group in alike.items():
            if work is not None and len(group) > 1 and (rest := sharing.after_first_work([job.image for job in group])):
                _draw([job._replace(image=image) for job, image in zip(group, rest)], surface)
            else:
                jobs += group
    for source, window in windows_of(job.image for job in jobs).items():
        pixels = source.read(window)
        for job in jobs:
            canvas.draw(surface, job.image, pixels, window, job.out, job.places.dtype)
