"""The stock result of a recorded image, for code on the CPU that wants its pixels. Nothing is computed twice.

The canvas does the longest part that it can, and the recorded calls themselves do the rest. A result that other
images still need is kept with its source, and they go on from there.
"""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch

from ..._tensors import copy_of
from ..model import ledger
from ..model.recorded import PIL, Call, Calls, RecordedImage, RecordedTensor
from ..model.source import ImageSource, to_pil
from ..model.unhooked import Unhooked
from . import canvas, costs

# These never write to their input, and need not read all of it.
_CROPS = ("crop", "center_crop", "resized_crop", "__getitem__")
_INTERLEAVING = ("pil_to_tensor", "through_albumentations")


def stock_result(image: RecordedImage, *, is_only_read: bool = False) -> Any:
    """What `image.replay()` gives, only sooner: a PIL image, or a tensor of channels x height x width."""
    with Unhooked(), _as_recorded():
        value, is_shared = _value(image)
        return _copy(value) if is_shared and not is_only_read else value


def stock_pixels(image: RecordedImage) -> np.ndarray:
    """The same for a PIL image, as height x width x channels that nobody may write to."""
    if not image.calls:
        return image.source.read(image.source.whole)
    if _branch_of(image) is None and not is_needed_again(image) and _suits_the_canvas(image):
        return _drawn_pixels(image)
    return np.atleast_3d(np.asarray(stock_result(image, is_only_read=True)))


def with_stock_layout(tensor: RecordedTensor) -> RecordedTensor:
    """For a back end. An image that is not stacked keeps its channels side by side, if it surely had them so."""
    image = tensor.rows[0] if len(tensor.rows) == 1 and len(tensor.shape) == 3 else None
    is_interleaved = isinstance(image, RecordedImage) and image.channels > 1 and _laid_out_by(image) in _INTERLEAVING
    return tensor._replace(channels_last=True) if is_interleaved else tensor


def _as_recorded() -> contextlib.AbstractContextManager[Any]:
    """Nothing is recorded under autocast, but its pixels may be wanted there."""
    return torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else contextlib.nullcontext()


def has_kept_start(image: RecordedImage) -> bool:
    """Whether a part of its work has been done for another image."""
    kept = image.source.results
    return kept is not None and any(id(earlier.calls) in kept for earlier in image.lineage())


def _copy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value.copy()
    return copy_of(value.as_subclass(torch.Tensor)).as_subclass(type(value))


def is_needed_again(image: RecordedImage) -> bool:
    """Without work of its own it is only a part of its source, which sees to its own decoding."""
    has_work = len(image.steps) > 1 or image.first_view.method or not image.is_raw
    return bool(has_work) and type(image.calls) is Calls and image.calls.takers() > 1


def _branch_of(image: RecordedImage) -> RecordedImage | None:
    """The latest value on the way to it that is kept, or is to be."""
    kept = image.source.results or ()
    for earlier in image.lineage():
        if id(earlier.calls) in kept or (earlier is not image and is_needed_again(earlier)):
            return earlier
    return None


def _value(image: RecordedImage) -> tuple[Any, bool]:
    """With it, whether others have it too."""
    source, branch = image.source, _branch_of(image)
    if branch is image and (kept := (source.results or {}).get(id(image.calls))):
        return kept[1], True
    value, is_shared = _afresh(image) if branch is None or branch is image else _after(branch, image, *_value(branch))
    if is_needed_again(image):
        source.keep(image.calls, value, image.size)
        return value, True
    return value, is_shared


def _after(start: RecordedImage, image: RecordedImage, value: Any, is_shared: bool) -> tuple[Any, bool]:
    """Takes the value of `start` through the calls that follow."""
    ledger.spend(getattr(image.calls, "work", 0) - getattr(start.calls, "work", 0))
    return _through(image.calls[len(start.calls) :], value, is_shared)


def _through(calls: tuple[Call, ...], value: Any, is_shared: bool) -> tuple[Any, bool]:
    for call in calls:
        if is_shared and isinstance(value, torch.Tensor) and call.name not in _CROPS:
            value, is_shared = _copy(value), False
        before, value = value, call(value)
        is_shared = is_shared and _share_memory(before, value)
    return value, is_shared


def _share_memory(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
    return one is other


def _afresh(image: RecordedImage) -> tuple[Any, bool]:
    start = next(filter(_suits_the_canvas, image.lineage()), None)
    if start is None:
        return _from_source(image)
    if start.form == PIL:
        value: Any = to_pil(_drawn_pixels(start))
        return _after(start, image, value, bool(value.readonly))
    value = torch.empty(start.shape, dtype=start.levels.dtype, device="cpu")
    _draw(start, canvas.bits_of(value))
    return _after(start, image, value, False)


def _suits_the_canvas(image: RecordedImage) -> bool:
    """A tensor's strides decide the last bit of some later results, so they have to be known."""
    if not image.calls or not image.exact or not (image.form == PIL or _laid_out_by(image) == "to_tensor"):
        return False
    if image.source.as_pil is not None:  # Its pixels have to be taken out of Pillow's memory, and perhaps put back.
        window = image.first_view.window()
        work = costs.on_canvas(image) + (window.height * window.width + image.height * image.width) * costs.COPYING
        if work >= getattr(image.calls, "work", 0):
            return False
    return canvas.can_draw(image)


def _laid_out_by(image: RecordedImage) -> str:
    """The name of the call that made a tensor of it, if only its values have changed since. Else ""."""
    first = image
    while first.parent is not None and first.parent.form != PIL:
        first = first.parent
    if not first.calls or first.steps is not image.steps or first.channels != image.channels:
        return ""
    name, later = first.calls[-1].name, image.calls[len(first.calls) :]
    return "" if name != "to_tensor" and any(call.name == "contiguous" for call in later) else name


def _drawn_pixels(image: RecordedImage) -> np.ndarray:
    pixels = np.empty((image.height, image.width, image.channels), np.uint8)
    _draw(image, pixels.transpose(2, 0, 1))
    return pixels


def _draw(image: RecordedImage, out: np.ndarray) -> None:
    window = image.first_view.window()
    canvas.draw(canvas.new_canvas(), image, image.source.read(window), window, out, image.levels.dtype)


def _from_source(image: RecordedImage) -> tuple[Any, bool]:
    """The library's own calls, on an image of the full size of which only the window is filled in."""
    source, calls, window = image.source, image.calls, image.first_view.window()
    ledger.spend(getattr(calls, "work", 0))
    if image.first_form == PIL and source.as_pil is not None:
        return _through(calls, source.as_pil, True)
    ledger.spend(window.height * window.width * costs.COPYING)
    if image.first_form != PIL:
        pixels = np.empty((source.channels, source.height, source.width), np.uint8).transpose(1, 2, 0)
    elif calls and calls[0].name == "pil_to_tensor":
        pixels, calls = np.empty((source.height, source.width, source.channels), np.uint8), calls[1:]
    else:
        return _through(calls, ImageSource.open(source, window), False)
    window.of(pixels)[:] = source.read(window)
    return _through(calls, torch.from_numpy(pixels).permute(2, 0, 1), False)
