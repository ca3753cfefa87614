"""PIL images whose pixels are not computed yet.

A lazy image is an ordinary instance of Pillow's own class, with its own size, mode and metadata. It only lacks the
attribute that holds the pixels. The class has a fallback for that attribute, which computes them and which a
real image never reaches. So any code, in any thread and at any later time, gets the stock pixels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..._private import PILLOW_PIXELS, end_loading, image_without_pixels
from ...explain.notes import Names
from ...model.recorded import PIL, RecordedImage
from ...model.source import ImageSource
from ...model.unhooked import Unhooked, unhooked
from ...run.stock import stock_pixels, stock_result
from ...sources.memory import InMemory
from ..living import Lighter, Recording
from ..recorder import active

_RECORDING = "_prefetch_image"
_READ_INFO = "_prefetch_read_info"


class ImageRecording(Recording):
    pixels: Any = None  # Pillow's own, once they are computed. The image may since have been given others.

    def __init__(self, recorded: RecordedImage, names: Names = ()) -> None:
        self.recorded, self.names = recorded, names

    def images(self) -> list[RecordedImage]:
        return [self.recorded] if self.pixels is None else []

    def hold(self, lighter: Lighter) -> None:
        self.recorded = lighter(self.recorded) or RecordedImage.of(InMemory(stock_pixels(self.recorded)), PIL)

    def make(self) -> Image.Image:
        return stock_result(self.recorded)

    def computed(self) -> Any:
        if self.pixels is None:
            with Unhooked():
                real = self.make()
                # If two threads race, both go on with the first one's pixels.
                vars(self).setdefault("pixels", real.im.copy() if real.readonly else real.im)
        return self.pixels


class _Fallback:
    """Stands behind an attribute of Pillow's images, for those that lack it."""

    def __init__(self, name: str, find: Callable[[Image.Image], Any]) -> None:
        self._name, self._find = name, find

    @torch.compiler.disable
    def __get__(self, image: Image.Image | None, owner: type | None = None) -> Any:
        if image is not None:
            self._find(image)
            if self._name in image.__dict__:
                return image.__dict__[self._name]
        raise AttributeError(self._name)


def _note_pixels_read(recording: ImageRecording | None) -> None:
    recorder = active.value
    if recording is not None and recorder is not None and recorder.records and recording.recorded.calls:
        recorder.notes.pixels_read(recording.names, "a Pillow function", of_tensor=False)


def _on_pixels_read(image: Image.Image) -> None:
    _note_pixels_read(image.__dict__.get(_RECORDING))
    make_real(image)


def make_real(image: Image.Image) -> None:
    """Make it a real image, if it is not one."""
    fields = image.__dict__
    recording = fields.get(_RECORDING)
    if recording is not None and PILLOW_PIXELS not in fields:
        fields.setdefault(PILLOW_PIXELS, recording.computed())
        _read_info(image)
    fields.pop(_RECORDING, None)


def as_bytes(recording: ImageRecording) -> bytes:
    """What tobytes() gives, without a detour through Pillow's memory. The image goes on from those very bytes."""
    _note_pixels_read(recording)
    with Unhooked():
        pixels = stock_pixels(recording.recorded)
    data = pixels.tobytes()
    recording.recorded = RecordedImage.of(InMemory(np.frombuffer(data, np.uint8).reshape(pixels.shape)), PIL)
    recording.names = ()
    return data


def _read_info(image: Image.Image) -> None:
    read = image.__dict__.get(_READ_INFO)
    if read is not None:
        with Unhooked():
            image.__dict__.setdefault("info", read())
        image.__dict__.pop(_READ_INFO, None)


def _attach(image: Image.Image, recording: ImageRecording) -> Image.Image:
    if PILLOW_PIXELS not in vars(Image.Image):
        # They stay for good, since a dataset may keep a lazy image.
        setattr(Image.Image, "info", _Fallback("info", _read_info))  # noqa: B010
        setattr(Image.Image, PILLOW_PIXELS, _Fallback(PILLOW_PIXELS, _on_pixels_read))
    image.__dict__[_RECORDING] = recording
    if active.value is not None:
        active.value.living.add(recording, [recording.recorded])
    return image


def first_recording(source: ImageSource, names: Names = ()) -> ImageRecording:
    """Of all of a new source."""
    if active.value is not None:
        active.value.living.before_source(source)
    return ImageRecording(RecordedImage.of(source, PIL), names)


def lazy_image_for(recording: ImageRecording, like: Image.Image | None) -> Image.Image:
    """A new lazy image, with a copy of `like`'s metadata."""
    recorded = recording.recorded
    last = recorded.steps[-1]
    image = image_without_pixels("RGB" if recorded.channels == 3 else "L", (last.width, last.height))
    if like is None:
        image.info = {}
    elif "info" in like.__dict__ or (read := like.__dict__.get(_READ_INFO)) is None:
        image.info = {key: value.copy() if type(value) is list else value for key, value in like.info.items()}
    else:
        image.__dict__[_READ_INFO] = read
    return _attach(image, recording)


def lazy_image(source: ImageSource) -> Image.Image:
    """An image of these pixels. Its metadata is read only if anyone asks."""
    image = image_without_pixels("RGB" if source.channels == 3 else "L", (source.width, source.height))
    image.__dict__[_READ_INFO] = source.info_reader()
    return _attach(image, first_recording(source))


def load_lazily(file: Image.Image, source: ImageSource) -> None:
    """In place of load(), for an opened file that holds these pixels."""
    unhooked(end_loading, file, (source.width, source.height))
    _attach(file, first_recording(source))


def image_recording(image: Any) -> ImageRecording | None:
    """The recording of a lazy image that nobody has computed, and so nobody has changed."""
    fields = getattr(image, "__dict__", None)
    # putpalette() and seek() change an image without reading its pixels.
    if not fields or PILLOW_PIXELS in fields or fields.get("palette") is not None or fields.get("tile"):
        return None
    return fields.get(_RECORDING)


def may_be_transparent(image: Image.Image) -> bool:
    """Metadata that is still unread is an undecoded file's, which has no transparent colour."""
    return "transparency" in image.__dict__.get("info", ())


class PixelAccess:
    """What load() returns for a lazy image. Like Pillow's, it stays with the pixels that the image has now."""

    def __init__(self, image: Image.Image) -> None:
        self._image, self._recording = image, vars(image)[_RECORDING]
        self._real: Any = None

    def _access(self) -> Any:
        if self._real is None:
            _on_pixels_read(self._image)
            self._real = self._recording.computed().pixel_access(0)
        return self._real

    def __getitem__(self, xy: Any) -> Any:
        return self._access()[xy]

    def __setitem__(self, xy: Any, colour: Any) -> None:
        self._access()[xy] = colour
