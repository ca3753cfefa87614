"""The work of a recorded call in the library, and of a recorded image on the canvas, in model/ledger.py's unit."""

from __future__ import annotations

from ..model.recorded import PIL, RecordedImage, Step
from ..model.view import SUPPORT, View
from ..ops import colour, homography

# Python's own share, whatever the image's size. By form, PIL and then tensor.
RECORDING_A_CALL = (32e3, 50e3)
_A_LIBRARY_CALL = (5e3, 25e3)
_A_LIBRARY_OP = (15e3, 50e3)  # On top of that.
_A_CALL_OF_TORCHS = 3e3  # In place of both, since it has no Python.
MAKING_A_LAZY_TENSOR, COMPUTING_ONE, ERASING = 15e3, 30e3, 30e3
PASSING_A_CALL_ON = 5e3
FINISHING_AN_IMAGE = 20e3
COPYING = 0.4  # A pixel, as are all the numbers below.

_VIEWS = ("__getitem__", "crop", "center_crop", "expand")
# By op: in the library, and on the canvas.
_OPS = {"colour": (2, 1), "tone": (3, 1.2), "sharpen": (12, 2), "box_blur": (30, 10), "blur": (30, 30), "warp": (20, 9)}
_HUE, _NEAREST_WARP, _ANY_OTHER = (30, 4), (2, 3), (2, 1)
# For each pixel that is read, and for each that is written.
_PILLOWS_RESIZE, _TORCHS_RESIZE, _OUR_RESIZE = (3, 8), (1, 2), (0.4, 1)
_ELEMENTWISE, _STORING = 2, 0.8


def _of_op(step: Step) -> tuple[float, float]:
    if step.op == "colour" and step.parameters[0] == colour.HUE:
        return _HUE
    if step.op == "warp" and step.parameters[0] == homography.NEAREST:
        return _NEAREST_WARP
    return _OPS.get(step.op, _ANY_OTHER)


def in_library(before: RecordedImage, after: RecordedImage) -> float:
    """Of the one call between the two."""
    old, last = before.steps[-1], after.steps[-1]
    work, pixels = _A_LIBRARY_CALL[after.form], last.height * last.width
    if (
        after.form != PIL
        and after.calls
        and not str(getattr(after.calls[-1].function, "__module__", "")).startswith("torchvision")
    ):
        work = _A_CALL_OF_TORCHS
    if len(after.erasures) > len(before.erasures):
        return work  # It writes just the rectangle.
    if after.form != PIL and after.calls and after.calls[-1].name in _VIEWS:
        return work
    if last is old:
        return work + pixels * (COPYING if after.levels is before.levels else _ELEMENTWISE)
    if isinstance(last, Step):
        return work + _A_LIBRARY_OP[after.form] + pixels * _of_op(last)[0]
    if last.method in SUPPORT and (len(after.steps) > len(before.steps) or not getattr(old, "method", 0)):
        read, written = _PILLOWS_RESIZE if after.form == PIL or after.in_floats else _TORCHS_RESIZE
        return work + last.rows.length * last.columns.length * read + pixels * written
    return work + pixels * COPYING


def on_canvas(image: RecordedImage) -> float:
    work = FINISHING_AN_IMAGE + image.height * image.width * _STORING
    for step in image.steps:
        pixels = step.height * step.width
        if not isinstance(step, View):
            work += pixels * _of_op(step)[1]
        elif step.method in SUPPORT:
            work += pixels * (step.rows.scale * step.columns.scale * _OUR_RESIZE[0] + _OUR_RESIZE[1])
        else:
            work += pixels * COPYING
    return work
