"""Records the methods of Pillow's images, in which torchvision's functionals and most other code end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from PIL import Image, ImageFile

from .._private import can_defer_pillow
from ..ops import box_blur, colour, convert, geometry, warp
from ..pixels import PixelsInMemory, snapshot
from ..recorded import Call, RecordedImage, Unsupported
from .active import Suspended
from .patching import Handler
from .pillow_images import ImageHandle, PixelAccess, compute, handle_of, may_be_transparent, stand_in_for, whole
from .recorder import Lowering, Recorder, frozen

Original = Callable[..., Any]

_LARGE = 1 << 20  # Pixels. To copy more than these costs about as much as to shrink them.


def lazy_handle(recorder: Recorder, image: Any) -> ImageHandle | None:
    """The handle of an image that is lazy and should stay so. An opened file is loaded, as any operation would."""
    handle = handle_of(image)
    if handle is None:
        if not isinstance(image, ImageFile.ImageFile) or not image.tile:
            return None
        image.load()
        handle = handle_of(image)
    if type(handle) is not ImageHandle:
        return None
    if recorder.is_kept(handle):
        compute(image)
        return None
    return handle


def can_start(image: Any) -> bool:
    return isinstance(image, Image.Image) and image.mode in ("RGB", "L") and min(image.size) > 0


def start(recorder: Recorder, image: Any) -> ImageHandle | None:
    """What to record the next operation on: the lazy image's handle, or a new one for a copy of the real image."""
    if not recorder.records:
        return None
    handle = lazy_handle(recorder, image)
    if handle is not None or not can_start(image) or not can_defer_pillow():
        return handle
    if not recorder.is_worth_starting(image.width * image.height):
        return None
    with Suspended():
        return ImageHandle(whole(snapshot(image)), recorder.take_unplaced())


def extended(recorder: Recorder, handle: ImageHandle, lowering: Lowering, call: Call) -> ImageHandle | None:
    """The handle of the call's result, or None if the call has to be made for real."""
    operation = call.function.__name__
    try:
        recorded = recorder.lowered(handle.recorded, lowering, call)
    except Unsupported as error:
        recorder.refuse(handle.names, operation, error)
        return None
    return ImageHandle(recorded, recorder.named(handle.names, operation))


def for_real(original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    with Suspended():
        return original(image, *args, **kwargs)


def recording(lowering: Lowering, *, keeps_info: bool = True) -> Handler:
    """The handler of a function that makes a new PIL image from its first argument."""

    def handler(recorder: Recorder, original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
        handle = start(recorder, image)
        if handle is None:
            return original(image, *args, **kwargs)
        result = extended(recorder, handle, lowering, Call(original, frozen(args), kwargs and frozen(kwargs)))
        if result is None:
            return for_real(original, image, *args, **kwargs)
        return stand_in_for(result, image if keeps_info else None)

    return handler


def _starting_after(recorder: Recorder, original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For an operation that is quicker than a copy of its real input. Nobody else has its result."""
    result = for_real(original, image, *args, **kwargs)
    if not can_start(result) or not can_defer_pillow() or not recorder.is_worth_starting(result.width * result.height):
        return result
    names = recorder.named(recorder.take_unplaced(), original.__name__)
    return stand_in_for(ImageHandle(whole(PixelsInMemory(result)), names), result)


_record_crop, _record_resize = recording(geometry.pillow_crop), recording(geometry.pillow_resize)


def crop(recorder: Recorder, original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_real = recorder.records and lazy_handle(recorder, image) is None
    return (_starting_after if is_real else _record_crop)(recorder, original, image, *args, **kwargs)


def resize(recorder: Recorder, original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    pixels = image.width * image.height
    if pixels > _LARGE and args and recorder.records and lazy_handle(recorder, image) is None:
        size = args[0]
        if isinstance(size, (tuple, list)) and len(size) == 2 and 4 * size[0] * size[1] < pixels:
            return _starting_after(recorder, original, image, *args, **kwargs)
    return _record_resize(recorder, original, image, *args, **kwargs)


transpose = recording(geometry.transpose)
_record_transform = recording(warp.pillow_transform)
_record_filter, _record_point = recording(box_blur.pillow_filter), recording(convert.point)


def transform(recorder: Recorder, original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Unlike the other methods, Pillow's copies the metadata before it loads a file, which may add to them."""
    if getattr(image, "fp", None) is not None and image.format != "JPEG":
        return original(image, *args, **kwargs)
    return _record_transform(recorder, original, image, *args, **kwargs)


def filter_image(recorder: Recorder, original: Original, image: Any, /, filter: Any) -> Any:
    if type(filter).__module__ != "PIL.ImageFilter":
        return original(image, filter)
    return _record_filter(recorder, original, image, _copy_of(filter))


def _copy_of(settings: Any) -> Any:
    twin = object.__new__(type(settings))
    twin.__dict__ = frozen(vars(settings))
    return twin


def point(recorder: Recorder, original: Original, image: Any, /, lut: Any, mode: str | None = None) -> Any:
    if mode is not None or not can_start(image) or isinstance(lut, Image.ImagePointHandler):
        return original(image, lut, mode)
    table = [lut(level) for level in range(256)] * len(image.mode) if callable(lut) else lut
    return _record_point(recorder, original, image, table)


def _for_a_copy(recorder: Recorder, image: Any) -> ImageHandle | None:
    """Outside a Compose, a real image that is copied or converted is seldom on its way to a tensor."""
    return start(recorder, image) if recorder.step is not None and recorder.records else lazy_handle(recorder, image)


def copy_image(recorder: Recorder, original: Original, image: Any) -> Any:
    handle = _for_a_copy(recorder, image)
    return original(image) if handle is None else stand_in_for(ImageHandle(handle.recorded, handle.names), image)


def _to_mode(recorded: RecordedImage, mode: str) -> RecordedImage:
    return colour.grayscale(recorded, len(mode))


def convert_image(recorder: Recorder, original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    mode = args[0] if args else kwargs.get("mode")
    handle = _for_a_copy(recorder, image) if len(args) + len(kwargs) == 1 and mode in ("RGB", "L") else None
    if handle is None or (mode != image.mode and (not recorder.records or may_be_transparent(image))):
        return original(image, *args, **kwargs)
    recorded, names = handle.recorded, handle.names
    if mode != image.mode:
        result = extended(recorder, handle, _to_mode, Call(original, (mode,), {}))
        if result is None:
            return for_real(original, image, mode)
        # Making RGB of a grey file is part of opening it, and has no name in plan().
        recorded, names = result.recorded, result.names if mode == "L" or recorded.calls else names
    return stand_in_for(ImageHandle(recorded, names), image)


def load(recorder: Recorder, original: Original, image: Any) -> Any:
    return original(image) if handle_of(image) is None else PixelAccess(image)
