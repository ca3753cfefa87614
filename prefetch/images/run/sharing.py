"""Work that several images of one source have in common, done once on the CPU.

The images that come of it have steps for a back end, and calls that no longer fit their source.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch

from ..model import view as v
from ..model.levels import RAW
from ..model.recorded import RecordedImage, Step
from ..model.view import Axis, View
from ..ops import resample
from ..sources.memory import InMemory
from . import canvas


def _along_input(view: View) -> tuple[Axis, Axis]:
    """The axes that run down the view's input and across it."""
    return (view.columns, view.rows) if view.transposed else (view.rows, view.columns)


def first_work(image: RecordedImage) -> Hashable:
    """Equal for images of one source whose work starts alike, and None for one that has no work."""
    view = image.first_view
    if view.method != v.COPY:
        resizes = [(*axis[:4], axis.box_start, axis.box_length) for axis in _along_input(view)]
        return view.method, view.down_first != view.transposed, *resizes
    if len(image.steps) == 1:
        return None
    return view, id(image.steps[1]) if isinstance(image.steps[1], Step) else None


def after_first_work(images: Sequence[RecordedImage]) -> list[RecordedImage] | None:
    """For images with the same first_work(), which the canvas can draw. None if they have no pixels in common."""
    first = images[0]
    if first.first_view.method != v.COPY:
        return after_resize(images)
    count = 1 + isinstance(first.steps[1], Step)
    shared = first._replace(steps=first.steps[:count], levels=RAW[3], channels=3, erasures=())
    pixels, window = np.empty((shared.height, shared.width, 3), np.uint8), shared.first_view.window()
    canvas.draw(canvas.new_canvas(), shared, first.source.read(window), window, pixels.transpose(2, 0, 1), torch.uint8)
    source, start = InMemory(pixels), [View.whole(shared.height, shared.width)] * (count - 1)
    return [image._replace(source=source, steps=(*start, *image.steps[count:]), parent=None) for image in images]


def after_resize(images: Sequence[RecordedImage]) -> list[RecordedImage] | None:
    """For images whose first views show parts of the same resize. None if those are too far apart to share it."""
    views = [image.first_view for image in images]
    shown = np.array([[axis.shown(view.padding) for axis in _along_input(view)] for view in views])
    firsts, lasts = shown[..., 0].min(0).tolist(), shown[..., 1].max(0).tolist()
    if (np.diff(shown)[..., 0] + 1).prod(1).sum() < np.prod(np.subtract(lasts, firsts) + 1):
        return None
    like = views[0]
    rows, columns = (axis.only(first, last) for axis, first, last in zip(_along_input(like), firsts, lasts))
    read = images[0].source.read
    source = InMemory(_resized(read, View(rows, columns, like.method, like.down_first != like.transposed)))

    def rest(view: View) -> View:
        top, left = firsts[:: -1 if view.transposed else 1]
        rows, columns = view.rows.after(top, view.padding), view.columns.after(left, view.padding)
        return View(rows, columns, padding=view.padding, fill=view.fill, transposed=view.transposed)

    return [
        image._replace(source=source, steps=(rest(view), *image.steps[1:]), parent=None)
        for image, view in zip(images, views)
    ]


def _resized(read: Callable[[v.Window], np.ndarray], view: View) -> np.ndarray:
    if view.method == v.BILINEAR_IN_FLOATS:  # The canvas rounds twice, which keeps within that resize's bound.
        view = view._replace(method=v.BILINEAR)
    window = view.window()
    if canvas.is_built():
        return canvas.resample(read(window), window, view)
    return resample.of_pixels(torch.from_numpy(read(window).copy()), window, view).numpy()
