"""Shrinks a camera photo in the worker, so that only the small image goes through the ring."""

from __future__ import annotations

import numpy as np
import torch
from PIL import Image

from . import view as v
from .backends import canvas
from .ops import resample
from .pixels import PACKED, Pixels, PixelsInMemory, Window, from_pil, interleaved, to_pil
from .recorded import RecordedImage, stock
from .sink import Sink
from .view import Axis, View

_FILTERS = {
    v.BILINEAR: Image.Resampling.BILINEAR,
    v.BICUBIC: Image.Resampling.BICUBIC,
    v.LANCZOS: Image.Resampling.LANCZOS,
    v.BOX: Image.Resampling.BOX,
    v.HAMMING: Image.Resampling.HAMMING,
}


def shrunk(recorded: RecordedImage, sink: Sink) -> RecordedImage:
    """For a back end, the same image. Its calls no longer fit its origin."""
    view = recorded.first_view
    if not view.shrinks_a_large_photo or recorded.origin.can_place_large(view.window(), sink):
        return recorded
    rows, columns = (axis._replace(low=0, high=axis.resized, origin=0, step=1, size=axis.resized) for axis in view[:2])
    small = stock(lambda: _resized(recorded.origin, view._replace(rows=rows, columns=columns, padding=v.UNPADDED)))
    rows, columns = (Axis(0, 1, axis.resized, *axis[3:9]) for axis in view[:2])
    rest = View(rows, columns, padding=view.padding, fill=view.fill)
    return recorded._replace(origin=PixelsInMemory(small), steps=(rest, *recorded.steps[1:]), parent=None)


def _resized(origin: Pixels, view: View) -> np.ndarray:
    window = view.window()
    pixels = origin.read(window)
    if canvas.is_built():
        return canvas.resample(pixels, window, view)
    rows, columns = view[:2]
    if view.method not in _FILTERS or rows.box_length or columns.box_length:
        placed = interleaved(PACKED, 0, window, origin.channels)
        levels, _ = resample.reference(torch.from_numpy(pixels.flatten()), resample.row(view, placed, 0, -1))
        return levels[..., : origin.channels].numpy()
    pixels = pixels.transpose(1, 0, 2) if view.transposed else pixels
    image, method = to_pil(pixels[:: rows.sign, :: columns.sign]), _FILTERS[view.method]
    image = image.resize((image.width, view.height) if view.down_first else (view.width, image.height), method)
    return from_pil(image.resize((view.width, view.height), method), Window(0, 0, view.height, view.width))
