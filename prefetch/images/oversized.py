"""Shrinks a camera photo in the worker, so that only the small image goes through the ring."""

from __future__ import annotations

import numpy as np
import torch

from . import view as v
from .backends import canvas
from .ops import resample
from .pixels import Pixels, PixelsInMemory
from .recorded import RecordedImage, stock
from .sink import Sink
from .view import View


def shrunk(recorded: RecordedImage, sink: Sink) -> RecordedImage:
    """For a back end, the same image. It reads no more of the origin than its first view does, since a trimmed one
    has no more. Its calls no longer fit its origin.
    """
    view = recorded.first_view
    if not view.shrinks_a_large_photo or recorded.origin.can_place_large(view.window(), sink):
        return recorded
    (rows, later_rows), (columns, later_columns) = view.rows.split(view.padding), view.columns.split(view.padding)
    small = stock(lambda: _resized(recorded.origin, view._replace(rows=rows, columns=columns, padding=v.UNPADDED)))
    rest = View(later_rows, later_columns, padding=view.padding, fill=view.fill)
    return recorded._replace(origin=PixelsInMemory(small), steps=(rest, *recorded.steps[1:]), parent=None)


def _resized(origin: Pixels, view: View) -> np.ndarray:
    if view.method == v.BILINEAR_IN_FLOATS:  # The canvas rounds twice, which keeps within that resize's bound.
        view = view._replace(method=v.BILINEAR)
    window = view.window()
    pixels = origin.read(window)
    if canvas.is_built():
        return canvas.resample(pixels, window, view)
    return resample.of_pixels(torch.from_numpy(pixels.copy()), window, view).numpy()
