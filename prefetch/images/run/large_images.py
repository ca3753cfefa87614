"""Keeps large images small. A batch of camera photos would otherwise hold gigabytes, and lock as many in the ring.

There is one rule, `is_oversized`: an image that is shrunk that much is shrunk on the CPU, as soon as its pixels are in
memory. For a decoded image that is at the call itself. For a file that is not decoded yet, it is when the batch is
packed, by which time later crops have made the window smaller. Of any other image, only the window is kept.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from ..model import view as v
from ..model.payload import Payload
from ..model.recorded import RecordedImage, TooInexact, Unsupported, windows_of
from ..model.source import ImageSource
from ..model.unhooked import unhooked
from ..model.view import View
from ..ops import resample
from ..sources.memory import InMemory, snapshot
from . import canvas

_ALWAYS_SENT = 1 << 20  # Pixels.
_MOST_SHRINKAGE = 4
_WORTH_TRIMMING = 1 << 16  # Bytes.


def is_oversized(pixels: float, resized_pixels: float) -> bool:
    return pixels > _ALWAYS_SENT and pixels > _MOST_SHRINKAGE * resized_pixels


def _is_shrunk_by(view: View) -> bool:
    rows, columns = view.rows, view.columns
    pixels = (rows.box_length or rows.length) * (columns.box_length or columns.length)
    return is_oversized(pixels, rows.resized * columns.resized)


def sends_too_much(image: RecordedImage) -> bool:
    """Whether the window that it reads is oversized for what comes of it."""
    source, made = image.source, image.height * image.width
    if not is_oversized(source.height * source.width, made):
        return False
    window = image.first_view.window()
    return is_oversized(window.height * window.width, made)


def kept_small(image: RecordedImage) -> RecordedImage:
    """For an image that has just been through a call. Raises Unsupported if that has to be made for real."""
    view, last = image.first_view, image.steps[-1]
    if last is not view and type(last) is View and _is_shrunk_by(last) and sends_too_much(image):
        raise Unsupported("shrinks a large photo after other steps; put it first")
    if image.is_mask or not _is_shrunk_by(view):
        return image
    # The worker shrinks it, and knows only whole levels.
    if (image.floats_from == 0 and view.method in v.SUPPORT) or (
        image.source.held and image.levels.dtype != torch.uint8
    ):
        raise TooInexact("shrinks a large photo that is already float; put it before ToTensor or ToDtype")
    if not image.source.held:
        return image
    return RecordedImage.of(snapshot(image.replay()), image.form)._replace(names=image.names)


def shrunk(image: RecordedImage, payload: Payload) -> RecordedImage:
    """For a back end, the same image, but its calls no longer fit its source.

    It reads no more of the source than its first view does, since a trimmed one has no more.
    """
    view = image.first_view
    if not _is_shrunk_by(view) or image.source.can_place_large(view.window(), payload):
        return image
    (rows, later_rows), (columns, later_columns) = view.rows.split(view.padding), view.columns.split(view.padding)
    small = unhooked(_resized, image.source, view._replace(rows=rows, columns=columns, padding=v.UNPADDED))
    rest = View(later_rows, later_columns, padding=view.padding, fill=view.fill)
    return image._replace(source=InMemory(small), steps=(rest, *image.steps[1:]), parent=None)


def _resized(source: ImageSource, view: View) -> np.ndarray:
    if view.method == v.BILINEAR_IN_FLOATS:  # The canvas rounds twice, which keeps within that resize's bound.
        view = view._replace(method=v.BILINEAR)
    window = view.window()
    pixels = source.read(window)
    if canvas.is_built():
        return canvas.resample(pixels, window, view)
    return resample.of_pixels(torch.from_numpy(pixels.copy()), window, view).numpy()


def is_worth_trimming(image: RecordedImage) -> bool:
    return image.source.held > _WORTH_TRIMMING


def trimmed(images: Sequence[RecordedImage]) -> list[RecordedImage]:
    """Equal values that hold only the pixels that they read.

    A later step never reads more of the source than the image before it did, so these can still be extended.
    """
    windows = windows_of(image for image in images if image.source.held)
    parts = {source: part for source, window in windows.items() if (part := source.part(window)) is not source}
    return [
        image._replace(source=parts[image.source], parent=None) if image.source in parts else image for image in images
    ]
