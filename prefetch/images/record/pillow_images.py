"""PIL images whose pixels are not computed yet.

A lazy image is an ordinary instance of Pillow's own class, with its own size, mode and metadata. It only lacks the
attribute that holds the pixels. The class has a fallback for that attribute, which computes them and which a
real image never reaches. So any code, in any thread and at any later time, gets the stock pixels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from PIL import Image

from .._private import PILLOW_PIXELS, end_loading, image_without_pixels
from ..pixels import Pixels
from ..recorded import PIL, RecordedImage
from .active import Suspended, state
from .compute import pixels_of
from .recorder import Handle, Names

Info = dict[Any, Any]

_HANDLE = "_prefetch_image"
_READ_INFO = "_prefetch_read_info"


class ImageHandle(Handle):
    def __init__(self, recorded: RecordedImage, names: Names = ()) -> None:
        self.recorded, self.names = recorded, names

    def images(self) -> list[RecordedImage]:
        return [self.recorded]

    def hold(self, images: Iterator[RecordedImage]) -> None:
        self.recorded = next(images)

    def make(self) -> Image.Image:
        return pixels_of(self.recorded)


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


def _on_pixels_read(image: Image.Image) -> None:
    handle, recorder = image.__dict__.get(_HANDLE), state.recorder
    if handle is not None and recorder is not None and handle.recorded.calls:
        recorder.pixels_read(handle.names, "a Pillow function", of_tensor=False)
    compute(image)


def compute(image: Image.Image) -> None:
    """Make it a real image, if it is not one."""
    fields = image.__dict__
    handle = fields.get(_HANDLE)
    if handle is not None and PILLOW_PIXELS not in fields:
        with Suspended():
            real = handle.make()
            # If two threads race, both go on with the first one's pixels.
            fields.setdefault(PILLOW_PIXELS, (real.copy() if real.readonly else real).im)
        _read_info(image)
    fields.pop(_HANDLE, None)


def _read_info(image: Image.Image) -> None:
    read = image.__dict__.get(_READ_INFO)
    if read is not None:
        with Suspended():
            image.__dict__.setdefault("info", read())
        image.__dict__.pop(_READ_INFO, None)


def _attach(image: Image.Image, handle: ImageHandle) -> Image.Image:
    if PILLOW_PIXELS not in vars(Image.Image):
        # They stay for good, since a dataset may keep a lazy image.
        setattr(Image.Image, "info", _Fallback("info", _read_info))  # noqa: B010
        setattr(Image.Image, PILLOW_PIXELS, _Fallback(PILLOW_PIXELS, _on_pixels_read))
    image.__dict__[_HANDLE] = handle
    if state.recorder is not None:
        state.recorder.watch(handle, handle.recorded)
    return image


def stand_in_for(handle: ImageHandle, like: Image.Image | None) -> Image.Image:
    """A new lazy image, with a copy of `like`'s metadata."""
    recorded = handle.recorded
    last = recorded.steps[-1]
    image = image_without_pixels("RGB" if recorded.channels == 3 else "L", (last.width, last.height))
    if like is None:
        image.info = {}
    elif "info" in like.__dict__ or (read := like.__dict__.get(_READ_INFO)) is None:
        image.info = {key: value.copy() if type(value) is list else value for key, value in like.info.items()}
    else:
        image.__dict__[_READ_INFO] = read
    return _attach(image, handle)


def whole(source: Pixels) -> RecordedImage:
    return RecordedImage.of(source, PIL, source.channels, source.height, source.width)


def lazy_image(source: Pixels, read_info: Callable[[], Info] = dict) -> Image.Image:
    """An image of these pixels. `read_info` gives its metadata, if anyone asks."""
    image = image_without_pixels("RGB" if source.channels == 3 else "L", (source.width, source.height))
    image.__dict__[_READ_INFO] = read_info
    return _attach(image, ImageHandle(whole(source)))


def load_lazily(file: Image.Image, source: Pixels) -> None:
    """In place of load(), for an opened file that holds these pixels."""
    end_loading(file, (source.width, source.height))
    _attach(file, ImageHandle(whole(source)))


def handle_of(image: Any) -> ImageHandle | None:
    """The handle of a lazy image that nobody has computed, and so nobody has changed."""
    fields = getattr(image, "__dict__", None)
    return fields.get(_HANDLE) if fields and PILLOW_PIXELS not in fields else None


def may_be_transparent(image: Image.Image) -> bool:
    """Metadata that is still unread is a JPEG's, which has no transparent colour."""
    return "transparency" in image.__dict__.get("info", ())


class PixelAccess:
    """What load() returns for a lazy image. Most callers drop it unused."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image
        self._real: Any = None

    def _access(self) -> Any:
        if self._real is None:
            self._real = self._image.im.pixel_access(0)
        return self._real

    def __getitem__(self, xy: Any) -> Any:
        return self._access()[xy]

    def __setitem__(self, xy: Any, colour: Any) -> None:
        self._access()[xy] = colour
