"""The native back end: the process that loads a batch also finishes its images, one at a time.

An image goes from its decoded window to its place in the batch without leaving the processor's cache. The
canvas does the longest part of a recording that it can, and the recorded calls themselves do the rest.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ...monitor.stats import CPU, DEVICE, BatchStats
from ..layout import Layout, row_shape
from ..mixes import mix
from ..pixels import Pixels, to_pil
from ..recorded import PIL, Bulk, RecordedImage, RecordedTensor, stock, windows_of
from ..sink import Sink, Slot
from ..view import Axis, View
from . import canvas

_NOT_EXACT = "the recipe has a step that only its own library gives bit for bit"


def compute(recorded: RecordedImage) -> Any:
    """What `recorded.replay()` gives, only sooner."""
    if recorded.form != PIL and recorded.exact and _is_contiguous(recorded) and canvas.can_draw(recorded):
        tensor = torch.empty(_shape_of(recorded), dtype=recorded.levels.dtype, device="cpu")
        _draw_alone(recorded, canvas.bits_of(tensor))
        return tensor
    # A tensor's strides decide the last bit of some later results, so only a PIL image is handed over midway.
    start: RecordedImage | None = recorded
    while start is not None and not (start.form == PIL and start.exact and canvas.can_draw(start)):
        start = start.parent
    if start is None or (not start.calls and (start.origin.held or start is recorded)):
        return recorded.replay()
    if start.calls:
        pixels = np.empty((start.height, start.width, start.channels), np.uint8)
        _draw_alone(start, pixels.transpose(2, 0, 1))
        image = to_pil(pixels)
        image = image.copy() if image.readonly else image
    else:
        image = Pixels.open(start.origin, recorded.first_view.window())

    def finish(image: Any = image) -> Any:
        for call in recorded.calls[len(start.calls) :]:
            image = call(image)
        return image

    return stock(finish)


def _shape_of(recorded: RecordedImage) -> tuple[int, int, int]:
    return recorded.channels, recorded.height, recorded.width


def _is_contiguous(recorded: RecordedImage) -> bool:
    """Whether the stock tensor surely is: it comes from ToTensor, and only its values have changed since."""
    steps = recorded.steps
    while recorded.parent is not None and recorded.parent.form != PIL:
        recorded = recorded.parent
    is_converted = recorded.parent is not None and getattr(recorded.calls[-1].function, "__name__", "") == "to_tensor"
    return is_converted and recorded.steps is steps


def _draw_alone(recorded: RecordedImage, out: np.ndarray) -> None:
    window = recorded.first_view.window()
    canvas.draw(canvas.new_canvas(), recorded, recorded.origin.read(window), window, out, recorded.levels.dtype)


class _Row(NamedTuple):
    recorded: RecordedImage
    out: np.ndarray
    dtype: torch.dtype


@dataclass(frozen=True)
class NativeBackend:
    exact: bool  # Whether every result must be the stock one bit for bit.
    is_asked_for: bool  # By an option or a GPU. Otherwise plan() tells which recipes the canvas had to leave.

    def make(
        self, tensors: Sequence[RecordedTensor], layouts: Sequence[Layout], slot: Slot, stats: BatchStats
    ) -> list[torch.Tensor]:
        """The tensors, in the slot."""
        started, itemised = time.perf_counter(), stats.itemised()
        outputs = [_empty(tensor.shape, layout, slot) for tensor, layout in zip(tensors, layouts)]
        targets = [
            out if layout.written_as == layout.dtype else torch.empty_like(out, dtype=layout.written_as)
            for layout, out in zip(layouts, outputs)
        ]
        rows: dict[Pixels, list[_Row]] = defaultdict(list)
        for tensor, target in zip(tensors, targets):
            if isinstance(tensor.rows, Bulk):
                _draw_bulk(tensor.rows, target)
                for name in tensor.names:
                    stats.place(name, DEVICE)
            else:
                self._start(tensor, target, rows, stats)
        _draw(rows)
        for tensor, target, out in zip(tensors, targets, outputs):
            mix(target, tensor.mixes)
            if target is not out:
                out.copy_(target)
        stats.transform += time.perf_counter() - started - (stats.itemised() - itemised)
        return [out.as_subclass(tensor.kind) for tensor, out in zip(tensors, outputs)]

    def _start(
        self, tensor: RecordedTensor, target: torch.Tensor, rows: dict[Pixels, list[_Row]], stats: BatchStats
    ) -> None:
        """Writes the rows that the canvas cannot draw, and adds the others to `rows`."""
        assert not isinstance(tensor.rows, Bulk)
        places = target.view(len(tensor.rows), *row_shape(tensor))
        placements: dict[tuple[tuple[str, ...], bool], None] = {}
        for number, (row, out) in enumerate(zip(tensor.rows, canvas.bits_of(places))):
            if not isinstance(row, RecordedImage):
                places[number] = row.as_subclass(torch.Tensor).reshape(out.shape)
                continue
            is_drawn = (row.exact or not self.exact) and canvas.can_draw(row)
            if is_drawn:
                rows[row.origin].append(_Row(row, out, target.dtype))
            else:
                places[number] = compute(row)
            placements[row.names, is_drawn or self.is_asked_for] = None
        for names, has_moved in placements:
            for name in (*names, *tensor.names):
                stats.place(name, *((DEVICE,) if has_moved else (CPU, _NOT_EXACT)))


def _empty(shape: tuple[int, ...], layout: Layout, slot: Slot) -> torch.Tensor:
    if not layout.channels_last:
        return slot.empty(shape, layout.dtype)
    *outer, channels, height, width = shape
    return slot.empty((*outer, height, width, channels), layout.dtype).movedim(-1, -3)


def _draw(rows: dict[Pixels, list[_Row]]) -> None:
    """Each origin is read once, however many views it has."""
    if not rows:
        return
    surface = canvas.new_canvas()
    for origin, window in windows_of([row.recorded for views in rows.values() for row in views]).items():
        pixels = origin.read(window)
        for recorded, out, dtype in rows[origin]:
            canvas.draw(surface, recorded, pixels, window, out, dtype)


class _PrivateSlot:
    """Takes the pixels that a Bulk would send to a device."""

    def __init__(self) -> None:
        self.memory = np.empty(0, np.uint8)

    def allocate(self, size: int) -> tuple[int, np.ndarray]:
        assert not self.memory.size, "a Bulk places its pixels in one piece"
        self.memory = np.empty(size, np.uint8)
        return 0, self.memory


def _draw_bulk(bulk: Bulk, target: torch.Tensor) -> None:
    slot, surface = _PrivateSlot(), canvas.new_canvas()
    view, placed = bulk.place(Sink(slot))

    def each(*columns: Any) -> Iterator[tuple[Any, ...]]:
        return zip(*(np.broadcast_to(column, len(target)).tolist() for column in columns))

    numbers = zip(each(*view.rows), each(*view.columns), each(view.down_first, *placed[1:]), canvas.bits_of(target))
    for rows, columns, (down_first, origin, row, pixel, channel), out in numbers:
        one = View(Axis(*rows), Axis(*columns), view.method, down_first, *view[4:])
        top, left, bottom, right = one.window()
        shape = (bottom - top, right - left, 3 if channel else 1)
        pixels = np.ndarray(shape, np.uint8, slot.memory, origin + top * row + left * pixel, (row, pixel, channel))
        surface.load(pixels, top, left, one)
        canvas.store(surface, one, bulk.levels, out, target.dtype)
