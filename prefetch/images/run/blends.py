"""Images that are made of two others. A back end makes those as it makes any, and torch's own calls do the rest."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..model.levels import RAW
from ..model.mixes import Blending
from ..model.recorded import Blend, RecordedImage, RecordedTensor, Row, WholeBatch
from ..model.view import View
from ..sources.memory import InMemory
from . import canvas
from .plan import Output, Plan, output_for
from .stock import stock_result


class Part(NamedTuple):
    """The rows of one tensor that are blended alike, or not at all."""

    rows: list[int]
    first: int  # The numbers of the outputs that hold their images.
    other: int
    how: Blending | None


class Blended(NamedTuple):
    output: Output
    parts: list[Part]

    def write(self, made: Sequence[torch.Tensor], written: torch.Tensor) -> None:
        places = written.view(-1, *self.output.image_shape)
        for rows, first, other, how in self.parts:
            start = 0
            for _, run in itertools.groupby(enumerate(rows), lambda pair: pair[1] - pair[0]):
                these = slice(start, start + len(list(run)))
                out, start = places[rows[start] : rows[these.stop - 1] + 1], these.stop
                if how is None:
                    out.copy_(made[first][these])
                else:
                    how.write(made[first][these], made[other][these], out)


def _blend_of(row: Row) -> Blend | None:
    return row.blend if isinstance(row, RecordedImage) else None


def taken_apart(plan: Plan) -> tuple[Plan, list[Blended], list[Output]]:
    """For a GPU: a plan with no blends, the tensors to make of its outputs, and what stands for each in the batch."""
    has_blends = [not isinstance(tensor.rows, WholeBatch) and any(map(_blend_of, tensor.rows)) for _, tensor in plan]
    if not any(has_blends):
        return plan, [], [output for output, _ in plan]
    plain: list[tuple[Output, RecordedTensor]] = []

    def add(rows: list[Row], like: RecordedTensor) -> int:
        first = rows[0]
        shape, dtype = (
            (first.shape, first.levels.dtype) if isinstance(first, RecordedImage) else (like.image_shape, like.dtype)
        )
        tensor = RecordedTensor((len(rows), *shape), dtype, rows, names=like.names)
        plain.append((output_for(len(plain), tensor), tensor))
        return len(plain) - 1

    def parts_of(tensor: RecordedTensor) -> list[Part]:
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for at, blend in enumerate(map(_blend_of, tensor.rows)):
            alike[blend and (blend.how, blend.first.levels.dtype, blend.other.shape)].append(at)
        parts = []
        for rows in alike.values():
            if blends := [blend for at in rows if (blend := _blend_of(tensor.rows[at]))]:
                firsts, others = (add([blend[side] for blend in blends], tensor) for side in (0, 1))  # type: ignore[misc]
                parts.append(Part(rows, firsts, others, blends[0].how))
            else:
                parts.append(Part(rows, add([tensor.rows[at] for at in rows], tensor), 0, None))
        return parts

    outputs, waiting = [], {}
    for at, (output, tensor) in enumerate(plan):
        outputs.append(output._replace(number=len(plain)))
        if has_blends[at]:
            waiting[at] = parts_of(tensor)
        else:
            plain.append((outputs[at], tensor))
    for number, at in enumerate(waiting, len(plain)):
        outputs[at] = outputs[at]._replace(number=number)
    return plain, [Blended(outputs[at], parts) for at, parts in waiting.items()], outputs


class Blender:
    """On the CPU, one image at a time. An image is usually in two blends, and its steps are done once for both."""

    def __init__(self, blends: dict[int, Blend]) -> None:
        """By their places."""
        self._blends = blends
        self._users: dict[Hashable, list[int]] = defaultdict(list)
        for at, blend in blends.items():
            for image in (blend.first, blend.other):
                self._users[_steps_of(image)].append(at)
        self._kept: dict[Hashable, InMemory] = {}
        self._rooms: dict[Hashable, torch.Tensor] = {}  # Fresh memory for each image would cost more than the blend.
        self._surface: Any = canvas.new_canvas() if canvas.is_built() else None

    def write(self, places: torch.Tensor) -> None:
        """A blend is followed by those that share an image with it, so that few images are kept at a time."""
        waiting = list(reversed(self._blends))
        while waiting:
            if (blend := self._blends.pop(at := waiting.pop(), None)) is not None:
                blend.how.write(self._value(blend.first, at, 0), self._value(blend.other, at, 1), places[at])
                waiting += (*self._users[_steps_of(blend.first)], *self._users[_steps_of(blend.other)])

    def _value(self, image: RecordedImage, at: int, side: int) -> torch.Tensor:
        key = _steps_of(image)
        (later := self._users[key]).remove(at)
        if not canvas.can_draw(image):
            return stock_result(image).as_subclass(torch.Tensor).reshape(image.shape)
        if later and key not in self._kept and not image.has_value_padding:
            levels = np.empty((3, image.height, image.width), np.uint8)
            self._draw(image._replace(levels=RAW[3], channels=3, erasures=()), levels, torch.uint8)
            self._kept[key] = InMemory(levels.transpose(1, 2, 0))
        if key in self._kept:
            source = self._kept[key] if later else self._kept.pop(key)
            image = image._replace(source=source, steps=(View.whole(image.height, image.width),))
        room = side, image.shape, image.levels.dtype
        if room not in self._rooms:
            self._rooms[room] = torch.empty(image.shape, dtype=image.levels.dtype, device="cpu")
        self._draw(image, canvas.bits_of(self._rooms[room]), image.levels.dtype)
        return self._rooms[room]

    def _draw(self, image: RecordedImage, out: np.ndarray, dtype: torch.dtype) -> None:
        window = image.first_view.window()
        canvas.draw(self._surface, image, image.source.read(window), window, out, dtype)
        image.source.forget()


def _steps_of(image: RecordedImage) -> Hashable:
    return id(image.source), id(image.steps)
