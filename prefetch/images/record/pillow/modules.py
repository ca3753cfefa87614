"""Records the functions of ImageOps and ImageEnhance that do more than call an image's methods."""

from __future__ import annotations

from typing import Any

from PIL import Image, ImageColor, ImageEnhance

from ...._patching import Handler, Original
from ...model.recorded import Call, Lowering, RecordedImage, Unsupported
from ...model.unhooked import Unhooked, unhooked
from ...ops import colour, geometry, sharpen, tone
from ..recorder import Recorder, frozen, replaced_for
from .lazy_images import ImageRecording, image_recording, lazy_image_for, may_be_transparent
from .methods import can_start_image, extended, recording_by, start_image


def _expand(recorded: RecordedImage, border: Any = 0, fill: Any = 0) -> RecordedImage:
    if not isinstance(border, (int, tuple)) or (isinstance(border, tuple) and len(border) == 1):
        raise TypeError("border")
    if isinstance(fill, str):
        fill = ImageColor.getcolor(fill, "RGB" if recorded.channels == 3 else "L")
    elif isinstance(fill, int) and recorded.channels == 3:  # Pillow reads one number as 0xBBGGRR.
        fill = tuple(fill.to_bytes(4, "little")[:3])
    elif fill is None or (not isinstance(fill, int) and len(fill) != recorded.channels):
        raise TypeError("fill")
    return geometry.pad(recorded, border, fill)


_record_expand = recording_by(_expand, keeps_info=False)


def expand(recorder: Recorder, original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(image, Image.Image) or may_be_transparent(image):
        return original(image, *args, **kwargs)
    return _record_expand(recorder, original, image, *args, **kwargs)


def _autocontrast(
    recorded: RecordedImage, cutoff: Any = 0, ignore: Any = None, mask: Any = None, preserve_tone: bool = False
) -> RecordedImage:
    if cutoff or ignore is not None or mask is not None or preserve_tone:
        raise Unsupported("has a GPU version only with its default arguments; leave them out")
    return tone.autocontrast(recorded)


autocontrast = recording_by(_autocontrast)
equalize = recording_by(lambda recorded: tone.equalize(recorded))
invert = recording_by(colour.invert)
posterize = recording_by(colour.posterize)
solarize = recording_by(lambda recorded, threshold=128: colour.solarize(recorded, threshold))


# An enhancer makes a "degenerate" image at once, and enhance() blends the original with it.

_Enhancer = type[ImageEnhance.Brightness | ImageEnhance.Color | ImageEnhance.Contrast | ImageEnhance.Sharpness]

ENHANCERS: dict[str, Lowering] = {
    "Brightness": colour.brightness,
    "Color": colour.saturation,
    "Contrast": tone.contrast,
    "Sharpness": sharpen.sharpen,
}


class _Degenerate(ImageRecording):
    """Its recorded image is the enhancer's input."""

    enhancer: _Enhancer

    def make(self) -> Image.Image:
        return self.enhancer(super().make()).degenerate


def enhancer(name: str) -> Handler:
    def handler(recorder: Recorder, original: Original, self: Any, /, image: Any) -> None:
        is_plain = can_start_image(image) and not may_be_transparent(image) and (name, image.mode) != ("Color", "L")
        loads_later = name == "Brightness" and getattr(image, "tile", None)  # And so raises later, if it is damaged.
        is_plain = is_plain and not replaced_for((getattr(ImageEnhance, name), "__init__", "enhance"))
        recording = start_image(recorder, image) if is_plain and not loads_later else None
        if recording is None:
            return original(self, image)
        degenerate = _Degenerate(recording.recorded, recording.names)
        degenerate.enhancer = getattr(ImageEnhance, name)
        self.image = image
        self.degenerate = lazy_image_for(degenerate, image if name in ("Color", "Sharpness") else None)
        if name == "Color":
            self.intermediate_mode = "L"
        return None

    return handler


def enhance(image: Image.Image, factor: float, kind: _Enhancer) -> Image.Image:
    return kind(image).enhance(factor)


def _enhance(recorded: RecordedImage, factor: float, kind: _Enhancer) -> RecordedImage:
    return ENHANCERS[kind.__name__](recorded, float(factor))


def _is_input_of(degenerate: _Degenerate, image: Any) -> bool:
    """The image may have been painted on since the enhancer was made."""
    recording, recorded = image_recording(image), degenerate.recorded
    if recording is not None:
        return type(recording) is ImageRecording and recording.recorded is recorded
    if recorded.calls or not can_start_image(image) or image.size != (recorded.width, recorded.height):
        return False
    with Unhooked():
        return image.tobytes() == recorded.source.read(recorded.source.whole).tobytes()


def blend(recorder: Recorder, original: Original, /, im1: Any, im2: Any, alpha: float) -> Any:
    degenerate = image_recording(im1)
    if im1 is im2 and can_start_image(im1) and not replaced_for(original):  # ImageEnhance.Color, for a grey image.
        return im1.copy()
    if type(degenerate) is not _Degenerate or not recorder.records or not _is_input_of(degenerate, im2):
        return original(im1, im2, alpha)
    result = extended(recorder, degenerate, _enhance, Call(enhance, (frozen(alpha), degenerate.enhancer), {}))
    return unhooked(original, im1, im2, alpha) if result is None else lazy_image_for(result, im1)
