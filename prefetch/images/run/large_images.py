"""Keeps large images out of the ring. A batch of camera photos would otherwise lock gigabytes there.

There is one rule, `is_oversized`: an image that is shrunk that much is shrunk on the CPU. That happens when the batch
is packed, by which time later crops have made the window smaller, unless originals.py has seen to it sooner.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from ..model import view as v
from ..model.payload import Payload
from ..model.recorded import RecordedImage, TooInexact, Unsupported, windows_of
from ..model.unhooked import Unhooked
from ..model.view import View
from . import sharing

_ALWAYS_SENT = 1 << 20  # Pixels.
_MOST_SHRINKAGE = 4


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


def require_sendable(image: RecordedImage) -> None:
    """For an image that has just been through a call. Raises Unsupported if that has to be made for real."""
    view, last = image.first_view, image.steps[-1]
    if last is not view and type(last) is View and _is_shrunk_by(last) and sends_too_much(image):
        raise Unsupported("shrinks a large photo after other steps; put it first")
    # The worker shrinks it, and knows only whole levels.
    if image.floats_from == 0 and view.method in v.SUPPORT and _is_shrunk_by(view):
        raise TooInexact("shrinks a large photo that is already float; put it before ToTensor or ToDtype")


def shrunk(images: Sequence[RecordedImage], payload: Payload) -> Sequence[RecordedImage]:
    """For a back end, the same images of one source, which is decoded once for all of them."""
    large = [at for at, image in enumerate(images) if _is_shrunk_by(image.first_view)]
    if not large:
        return images
    ((source, window),) = windows_of(images).items()
    if source.can_place_large(window, payload):
        return images
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for at in large:
        alike[sharing.first_work(images[at])].append(at)
    results = list(images)
    with Unhooked():
        if len(images) > 1:
            source.expect(window)
        for places in alike.values():
            group = [images[at] for at in places]
            small = sharing.after_resize(group) or [
                one for image in group for one in sharing.after_resize([image]) or ()
            ]
            for at, image in zip(places, small, strict=True):
                results[at] = image
    return results
