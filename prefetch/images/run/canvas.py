"""Takes one recorded image through its steps in C++ (csrc/pixels), with the libraries' arithmetic."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..model import ledger
from ..model.levels import RAW, Levels
from ..model.recorded import RecordedImage, Step, WholeBatch
from ..model.shortcut import Shortcut
from ..model.view import BILINEAR_IN_FLOATS, VALUE, Axis, View, Window
from ..ops import colour, homography
from . import canvas_check, costs

if TYPE_CHECKING:
    from ..._pixels import Canvas

_pixels: Any = importlib.import_module("prefetch._pixels") if importlib.util.find_spec("prefetch._pixels") else None

# NumPy has no bfloat16, and a table lookup only moves bits.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_RUN: dict[str, Callable[[Canvas, Any], None]] = {
    "colour": lambda canvas, step: canvas.colour(*(step.parameters[at] for at in (0, 2, 3, 1))),
    "tone": lambda canvas, step: canvas.tone(step.parameters[0], step.parameters[3], *step.parameters[1:3]),
    "sharpen": lambda canvas, step: canvas.sharpen(step.parameters[0]),
    "lookup": lambda canvas, step: canvas.lookup(step.data),
    "permute": lambda canvas, step: canvas.permute(*step.parameters),
    "box_blur": lambda canvas, step: canvas.box_blur(step.parameters[4:], step.parameters[1:4], step.parameters[0]),
    "warp": lambda canvas, step: canvas.warp(
        step.height, step.width, step.parameters[0], step.parameters[1:4], step.parameters[4:]
    ),
}

# These ops also stand for torchvision's tensor code, whose arithmetic the canvas lacks.
_IS_PILLOWS: dict[str, Callable[[tuple[float, ...]], bool]] = {
    "sharpen": lambda parameters: parameters[1] == colour.PILLOW,
    "warp": lambda parameters: parameters[0] <= homography.BICUBIC,
}


def is_built() -> bool:
    return _pixels is not None


def new_canvas() -> Canvas:
    """It keeps its memory from image to image, and belongs to one thread."""
    return _pixels.Canvas()


@functools.cache
def _is_trusted(op: str) -> bool:
    return is_built() and Shortcut("the library does that step").allows(
        op, lambda: canvas_check.fault_of(op, new_canvas())
    )


def can_draw(recorded: RecordedImage) -> bool:
    if recorded.in_floats or recorded.blend:
        return False
    for step in recorded.steps:
        if type(step) is Step:
            if step.op not in _RUN or (step.op in _IS_PILLOWS and not _IS_PILLOWS[step.op](step.parameters)):
                return False
            is_of_tensors = step.op in ("colour", "tone") and step.parameters[1] != colour.PILLOW
            if not _is_trusted(canvas_check.OF_TENSORS if is_of_tensors else step.op):
                return False
        elif step.method == BILINEAR_IN_FLOATS or not _is_trusted("resize" if step.method else "copy"):  # type: ignore[union-attr]
            return False
    return True


def bits_of(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(_BITS[tensor.element_size()]).numpy()


def table_of(levels: Levels, dtype: torch.dtype) -> np.ndarray:
    if dtype not in levels.as_bits:
        levels.as_bits[dtype] = bits_of(levels.table.to(dtype).contiguous())
    return levels.as_bits[dtype]


def load(canvas: Canvas, pixels: np.ndarray, window: Window, view: View) -> None:
    """`pixels` are the window of the view's input, as height x width x channels."""
    if not 0 < pixels.strides[1] <= 4:
        pixels = np.ascontiguousarray(pixels)
    canvas.load(pixels, window.top, window.left, view)


def draw(
    canvas: Canvas, recorded: RecordedImage, pixels: np.ndarray, window: Window, out: np.ndarray, dtype: torch.dtype
) -> None:
    """`out` has the bits of a channels x height x width tensor of `dtype`, in any layout."""
    ledger.spend(costs.on_canvas(recorded))
    load(canvas, pixels, window, recorded.first_view)
    for step in recorded.steps[1:]:
        if isinstance(step, Step):
            _RUN[step.op](canvas, step)
        else:
            canvas.resample(step)
    store(canvas, recorded.steps[-1], recorded.levels, out, dtype)
    for top, left, height, width, values in recorded.erasures:
        out[:, top : top + height, left : left + width] = bits_of(values.to(dtype))


def draw_all(batch: WholeBatch, outs: np.ndarray, dtype: torch.dtype) -> None:
    """As draw(), for each image of the batch, with little Python for each."""
    canvas, table = new_canvas(), table_of(batch.first.levels, dtype)
    for (pixels, top), view, out in zip(batch.sources.rows(batch.views), batch.views.each(len(batch)), outs):
        canvas.load(pixels, top, 0, view)
        if view.padding == VALUE:
            store(canvas, view, batch.first.levels, out, dtype)
        else:
            canvas.store(table, out)


def store(canvas: Canvas, last: View | Step, levels: Levels, out: np.ndarray, dtype: torch.dtype) -> None:
    """Writes the values of the canvas's levels, and those that its `last` step pads with."""
    canvas.store(table_of(levels, dtype), out)
    if isinstance(last, View) and last.padding == VALUE:
        values = torch.tensor(last.fill[: len(out)], dtype=torch.float64, device="cpu").to(levels.dtype)
        fill = bits_of(values.to(dtype))[:, None, None]
        out[:, _is_padding(last.rows)] = fill
        out[:, :, _is_padding(last.columns)] = fill


def _is_padding(axis: Axis) -> np.ndarray:
    positions = axis.origin + axis.step * np.arange(axis.size)
    return (positions < axis.low) | (positions >= axis.high)


def resample(pixels: np.ndarray, window: Window, view: View) -> np.ndarray:
    """What a view makes of the window of its input. Both are height x width x channels."""
    canvas, out = new_canvas(), np.empty((view.height, view.width, pixels.shape[2]), np.uint8)
    load(canvas, pixels, window, view)
    store(canvas, view, RAW[pixels.shape[2]], out.transpose(2, 0, 1), torch.uint8)
    return out
