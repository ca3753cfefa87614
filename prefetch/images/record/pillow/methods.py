"""Records the methods of Pillow's images, in which torchvision's functionals and most other code end."""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from ...._patching import Handler, Original
from ...._stock_code import is_stock
from ..._private import can_defer_pillow
from ...model.recorded import Call, Lowering, RecordedImage, Unsupported
from ...model.unhooked import unhooked
from ...ops import box_blur, colour, convert, geometry, warp
from ...run.large_images import is_oversized
from ...sources.cache.reader import is_unloaded
from ...sources.memory import InMemory, snapshot
from ...sources.opened import is_jpeg
from ..recorder import FEWEST_PIXELS_ON_CPU, Recorder, frozen, replaced_for
from .lazy_images import (
    ImageRecording,
    PixelAccess,
    as_bytes,
    first_recording,
    image_recording,
    lazy_image_for,
    make_real,
    may_be_transparent,
)

_LARGEST_PATCH = 1 / 4  # Of a real image. A warp to a smaller size is quicker than a copy of all of it.


def live_image_recording(recorder: Recorder, image: Any) -> ImageRecording | None:
    """The recording of an image that is lazy and should stay so. An opened file is loaded, as any operation would."""
    recording = image_recording(image)
    if recording is None:
        if not isinstance(image, ImageFile.ImageFile) or not is_unloaded(image):
            return None
        image.load()
        recording = image_recording(image)
    if type(recording) is not ImageRecording:
        return None
    if recorder.is_kept(recording):
        make_real(image)
        return None
    return recording


def can_start_image(image: Any) -> bool:
    return isinstance(image, Image.Image) and image.mode in ("RGB", "L") and min(image.size) > 0


def start_image(recorder: Recorder, image: Any) -> ImageRecording | None:
    """What to record the next operation on: the lazy image's recording, or a new one for a copy of the real image."""
    if not recorder.records:
        return None
    recording = live_image_recording(recorder, image)
    if recording is not None or not can_start_image(image) or not can_defer_pillow():
        return recording
    if not recorder.is_worth_starting(image.width * image.height):
        return None
    source = unhooked(snapshot, image)
    return first_recording(source, recorder.notes.take_unplaced())


@functools.lru_cache(256)
def _has_same_defaults(function: Original, present: object, lowering: Lowering) -> bool:
    """A lowering has Pillow's own defaults, which a script may have changed. `present` keeps the answer up to date."""
    if not function.__module__.startswith("PIL."):
        return True
    ours, theirs = (inspect.signature(each, follow_wrapped=False).parameters for each in (lowering, function))
    return all(ours[name].default in (theirs[name].default, ours[name].empty) for name in ours.keys() & theirs.keys())


def extended(recorder: Recorder, recording: ImageRecording, lowering: Lowering, call: Call) -> ImageRecording | None:
    """The recording of the call's result, or None if the call has to be made for real."""
    operation = call.function.__name__
    try:
        if not _has_same_defaults(call.function, getattr(call.function, "__defaults__", None), lowering):
            raise Unsupported("has been given other defaults; pass those as arguments instead")
        recorded = recorder.lowered(recording.recorded, lowering, call)
    except Unsupported as error:
        recorder.notes.refuse(recording.names, operation, error)
        return None
    return ImageRecording(recorded, recorder.notes.named(recording.names, operation))


def recording_by(lowering: Lowering, *, keeps_info: bool = True) -> Handler:
    """The handler of a function that makes a new PIL image from its first argument."""

    def handler(recorder: Recorder, original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
        recording = start_image(recorder, image)
        if recording is None:
            return original(image, *args, **kwargs)
        result = extended(recorder, recording, lowering, Call(original, frozen(args), kwargs and frozen(kwargs)))
        if result is None:
            return unhooked(original, image, *args, **kwargs)
        return lazy_image_for(result, image if keeps_info else None)

    return handler


def _starting_after(recorder: Recorder, original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For an operation that is quicker than a copy of its real input. Nobody else has its result."""
    result = unhooked(original, image, *args, **kwargs)
    if (
        not can_start_image(result)
        or replaced_for(original)
        or not can_defer_pillow()
        or not recorder.is_worth_starting(result.width * result.height)
    ):
        return result
    names = recorder.notes.named(recorder.notes.take_unplaced(), original.__name__)
    return lazy_image_for(first_recording(InMemory(result), names), result)


_record_crop, _record_resize = recording_by(geometry.pillow_crop), recording_by(geometry.pillow_resize)


def crop(recorder: Recorder, original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_real = recorder.records and live_image_recording(recorder, image) is None
    return (_starting_after if is_real else _record_crop)(recorder, original, image, *args, **kwargs)


def resize(recorder: Recorder, original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_shrunk = (
        args and isinstance(args[0], (tuple, list)) and is_oversized(image.width * image.height, math.prod(args[0]))
    )
    if is_shrunk and recorder.records and live_image_recording(recorder, image) is None:
        return _starting_after(recorder, original, image, *args, **kwargs)
    return _record_resize(recorder, original, image, *args, **kwargs)


transpose = recording_by(geometry.transpose)
_record_transform = recording_by(warp.pillow_transform)
_record_filter, _record_point = recording_by(box_blur.pillow_filter), recording_by(convert.point)


def transform(recorder: Recorder, original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Unlike the other methods, Pillow's copies the metadata before it loads a file, which may add to them."""
    if getattr(image, "fp", None) is not None and not is_jpeg(image):
        return original(image, *args, **kwargs)
    size = args[0] if args else kwargs.get("size")
    is_patch = isinstance(size, (tuple, list)) and _LARGEST_PATCH * image.width * image.height > math.prod(size)
    if is_patch and recorder.records and live_image_recording(recorder, image) is None:
        return _starting_after(recorder, original, image, *args, **kwargs)
    return _record_transform(recorder, original, image, *args, **kwargs)


def filter_image(recorder: Recorder, original: Original, image: Any, /, filter: Any) -> Any:
    if type(filter).__module__ != "PIL.ImageFilter" or not is_stock(filter, "filter"):
        return original(image, filter)
    return _record_filter(recorder, original, image, _copy_of(filter))


def _copy_of(settings: Any) -> Any:
    copy = object.__new__(type(settings))
    copy.__dict__ = frozen(vars(settings))
    return copy


def point(recorder: Recorder, original: Original, image: Any, /, lut: Any, mode: str | None = None) -> Any:
    if mode is not None or not can_start_image(image) or isinstance(lut, Image.ImagePointHandler):
        return original(image, lut, mode)
    table = [lut(level) for level in range(256)] * len(image.mode) if callable(lut) else lut
    return _record_point(recorder, original, image, table)


def _may_be_lazy(image: Any) -> bool:
    return image_recording(image) is not None or is_unloaded(image)


def _for_a_copy(recorder: Recorder, original: Original, image: Any) -> ImageRecording | None:
    """Outside a Compose, a real image that is copied or converted is seldom on its way to a tensor."""
    is_started = recorder.notes.step is not None and recorder.records
    if not (is_started or _may_be_lazy(image)) or replaced_for(original):
        return None
    return start_image(recorder, image) if is_started else live_image_recording(recorder, image)


def copy_image(recorder: Recorder, original: Original, image: Any) -> Any:
    recording = _for_a_copy(recorder, original, image)
    return (
        original(image)
        if recording is None
        else lazy_image_for(ImageRecording(recording.recorded, recording.names), image)
    )


def _to_mode(recorded: RecordedImage, mode: str) -> RecordedImage:
    return colour.grayscale(recorded, len(mode))


def convert_image(recorder: Recorder, original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    mode = args[0] if args else kwargs.get("mode")
    recording = (
        _for_a_copy(recorder, original, image) if len(args) + len(kwargs) == 1 and mode in ("RGB", "L") else None
    )
    if recording is None or (mode != image.mode and (not recorder.records or may_be_transparent(image))):
        return original(image, *args, **kwargs)
    recorded, names = recording.recorded, recording.names
    if mode != image.mode:
        result = extended(recorder, recording, _to_mode, Call(original, (mode,), {}))
        if result is None:
            return unhooked(original, image, mode)
        # Making RGB of a grey file is part of opening it, and has no name in plan().
        recorded, names = result.recorded, result.names if mode == "L" or recorded.calls else names
    return lazy_image_for(ImageRecording(recorded, names), image)


def from_array(recorder: Recorder, original: Original, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A copy of a photo's array is quicker to make than Pillow's four bytes a pixel, and to read a window of."""
    is_rgb = type(array) is np.ndarray and array.dtype == np.uint8 and array.shape[2:] == (3,) and not (args or kwargs)
    is_photo = is_rgb and array.flags.c_contiguous and array.size >= 3 * FEWEST_PIXELS_ON_CPU
    if not (is_photo and recorder.records and can_defer_pillow()) or replaced_for(original):
        return original(array, *args, **kwargs)
    return lazy_image_for(first_recording(InMemory(array.copy())), None)


def to_bytes(recorder: Recorder, original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    """np.array(image) comes here."""
    is_usual = not (args or kwargs) and _may_be_lazy(image) and not replaced_for(original)
    recording = live_image_recording(recorder, image) if is_usual else None
    return original(image, *args, **kwargs) if recording is None else as_bytes(recording)


def load(recorder: Recorder, original: Original, image: Any) -> Any:
    return original(image) if image_recording(image) is None else PixelAccess(image)
