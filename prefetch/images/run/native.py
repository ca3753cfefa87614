"""The native back end: the process that loads a batch also finishes its images, one at a time.

An image goes from its decoded window to its place in the batch without leaving the processor's cache. The
canvas does the longest part of a recording that it can, and the recorded calls themselves do the rest.
"""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...monitor.stats import CPU, DEVICE, BatchStats
from ..model.payload import Slot
from ..model.recorded import PIL, RecordedImage, RecordedTensor, WholeBatch
from ..model.source import ImageSource, to_pil
from ..model.unhooked import Unhooked
from ..model.view import Window
from . import canvas
from .backend import Filled
from .plan import Plan

_NOT_EXACT = "the recipe has a step that only its own library gives bit for bit"

# By source, the images that the canvas is to draw: each with the bits of its place, and their dtype.
_Drawings = dict[ImageSource, list[tuple[RecordedImage, np.ndarray, torch.dtype]]]


@dataclass(frozen=True)
class NativeBackend:
    exact: bool  # Whether every result must be the stock one bit for bit.
    is_asked_for: bool  # By an option or a GPU. Otherwise plan() tells which recipes the canvas had to leave.
    is_on = True

    def needs_no_calls(self, image: RecordedImage) -> bool:
        return (not self.exact or image.exact) and canvas.can_draw(image)

    def fill(self, plan: Plan, slot: Slot, stats: BatchStats) -> Filled:
        started, itemised = time.perf_counter(), stats.itemised()
        drawings: _Drawings = defaultdict(list)
        made = []
        for output, tensor in plan:
            written = result = output.within(slot.empty((output.size,), output.dtype))
            if output.written_as != output.dtype:
                written = torch.empty_like(result, dtype=output.written_as)
            self._start(tensor, written.view(len(tensor.rows), *output.image_shape), drawings, stats)
            made.append((output, written, result))
        _draw(drawings)
        for output, written, result in made:
            output.finish(written, result)
        stats.transform += time.perf_counter() - started - (stats.itemised() - itemised)
        return [output.in_class(result) for output, _, result in made], None

    def _start(self, tensor: RecordedTensor, places: torch.Tensor, drawings: _Drawings, stats: BatchStats) -> None:
        """Writes the rows that the canvas cannot draw, and adds the others to `drawings`."""
        placements: dict[tuple[tuple[str, ...], bool], None] = {}
        dtype, is_whole = places.dtype, isinstance(tensor.rows, WholeBatch)
        for number, (row, out) in enumerate(zip(tensor.rows, canvas.bits_of(places))):
            if not isinstance(row, RecordedImage):
                places[number] = row.as_subclass(torch.Tensor).reshape(out.shape)
                continue
            is_drawn = is_whole or self.needs_no_calls(row)
            if is_drawn:
                drawings[row.source].append((row, out, dtype))
            else:
                places[number] = stock_result(row)
            placements[row.names, is_drawn or self.is_asked_for] = None
        for names, has_moved in placements:
            for name in (*names, *tensor.names):
                stats.place(name, *((DEVICE,) if has_moved else (CPU, _NOT_EXACT)))


def _draw(drawings: _Drawings) -> None:
    """Each source is read once, however many views it has."""
    if not drawings:
        return
    surface = canvas.new_canvas()
    for source, views in drawings.items():
        window = functools.reduce(Window.union, [image.first_view.window() for image, _, _ in views])
        pixels = source.read(window)
        for image, out, dtype in views:
            canvas.draw(surface, image, pixels, window, out, dtype)


def stock_result(recorded: RecordedImage) -> Any:
    """What `recorded.replay()` gives, only sooner: a new PIL image, or a new tensor of channels x height x width."""
    if recorded.form != PIL and recorded.exact and _is_contiguous(recorded) and canvas.can_draw(recorded):
        tensor = torch.empty(recorded.shape, dtype=recorded.levels.dtype, device="cpu")
        _draw_alone(recorded, canvas.bits_of(tensor))
        return tensor
    # A tensor's strides decide the last bit of some later results, so only a PIL image is handed over midway.
    start: RecordedImage | None = recorded
    while start is not None and not (start.form == PIL and start.exact and canvas.can_draw(start)):
        start = start.parent
    if start is None or (not start.calls and (start.source.held or start is recorded)):
        return recorded.replay()
    if start.calls:
        pixels = np.empty((start.height, start.width, start.channels), np.uint8)
        _draw_alone(start, pixels.transpose(2, 0, 1))
        image = to_pil(pixels)
        image = image.copy() if image.readonly else image
    else:
        image = ImageSource.open(start.source, recorded.first_view.window())
    with Unhooked():
        for call in recorded.calls[len(start.calls) :]:
            image = call(image)
    return image


def _is_contiguous(recorded: RecordedImage) -> bool:
    """Whether the stock tensor surely is: it comes from ToTensor, and only its values have changed since."""
    steps = recorded.steps
    while recorded.parent is not None and recorded.parent.form != PIL:
        recorded = recorded.parent
    return recorded.parent is not None and recorded.calls[-1].name == "to_tensor" and recorded.steps is steps


def _draw_alone(recorded: RecordedImage, out: np.ndarray) -> None:
    window = recorded.first_view.window()
    canvas.draw(canvas.new_canvas(), recorded, recorded.source.read(window), window, out, recorded.levels.dtype)
