"""What takes the place of load() for an opened file in any of Pillow's formats.

Loading gives pixels, and also changes the image in ways that differ with the format: a WebP gains a duration, and a
PNG the text that follows its pixels. So a new file is opened twice. One is really loaded and the other as a hit will
be, and the plain values in which they then differ are stored with the pixels. A file that differs in any other way is
not kept.
"""

from __future__ import annotations

import io
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from ...._stock_code import StockCode
from ..._private import LOADING_LEAVES, end_loading, end_loading_with, loading_of
from ..opened import is_jpeg
from .headers import Noting, Spans

# Our own decoder, which gives all of a JPEG in RGB, or None. The flag says whether Pillow has accepted the header.
Quickly = Callable[[bytes, bool], np.ndarray | None]

_ORIENTATION = ExifTags.Base.Orientation
_OPEN = StockCode((Image, "open"))
_PLAIN = (type(None), bool, int, float, str)  # What JSON gives back as it was.


class NotKept(Exception):
    """These bytes can never be kept, if they are decoded in this way."""


class Notes(NamedTuple):
    changes: dict[str, Any]  # By attribute. For a dict, only the entries that change.
    header: Spans

    def dumps(self) -> bytes:
        listed = json.dumps([self.changes, [(start, len(data)) for start, data in self.header]], separators=(",", ":"))
        return b"".join([listed.encode(), b"\n", *(data for _, data in self.header)])

    @staticmethod
    def loads(stored: bytes) -> Notes:
        file = io.BytesIO(stored)
        changes, spans = json.loads(file.readline())
        return Notes(changes, [(start, file.read(size)) for start, size in spans])

    def apply_to(self, image: Image.Image) -> None:
        for name, value in self.changes.items():
            if type(value) is dict:
                vars(image)[name].update(value)
            else:
                vars(image)[name] = value


def may_be_kept(image: Any) -> bool:
    """Later frames must be able to do without its real loading. Asking a GIF for its frames would change it."""
    if image.format == "TIFF" and image.tile[0][0] == "raw" and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8):
        return False  # Pillow turns these in one way if it can map the file, and in another if not.
    return is_jpeg(image) or (image.tell() == 0 if image.format == "GIF" else not getattr(image, "is_animated", False))


def can_be_lazy(image: Image.Image) -> bool:
    return image.mode in ("RGB", "L") and image.palette is None


def pixels_of(image: Image.Image, *, is_lazy: bool = True) -> np.ndarray:
    """In any other mode they are Pillow's bytes, as one channel."""
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, -1, len(image.mode) if is_lazy else 1)


def load_with(image: Image.Image, pixels: np.ndarray, size: tuple[int, int]) -> None:
    """For an image that cannot be lazy."""
    end_loading_with(image, Image.frombytes(image.mode, size, pixels.tobytes()))


def _opened(file: io.BytesIO, kind: type, way: bytes) -> ImageFile.ImageFile:
    """Image.open reads more of the header than the class alone does, but one of the script's is not ours to call."""
    image = kind(file) if _OPEN.replaced() else Image.open(file)
    if not may_be_kept(image) or loading_of(image) != way:
        raise ValueError("the script has changed how this file is decoded")
    return image


def as_jpeg(image: Image.Image, data: bytes, quickly: Quickly) -> np.ndarray | None:
    """The opened image in RGB, if our own decoder takes it."""
    pixels = quickly(data, True) if is_jpeg(image) else None
    return pixels if pixels is not None and pixels.shape[:2] == (image.height, image.width) else None


def decoded(data: bytes, kind: type, way: bytes, quickly: Quickly) -> tuple[Image.Image | np.ndarray, Notes]:
    """`kind` is the class of the script's image, and `way` its loading_of()."""
    ours = _opened(file := Noting(data), kind, way)
    if ours.mode == "RGB" and (pixels := as_jpeg(ours, data, quickly)) is not None:
        return pixels, Notes({}, file.spans())
    real = _opened(io.BytesIO(data), kind, way)
    real.load()
    if (real.mode, real.size) != (ours.mode, ours.size):
        raise NotKept("loading changes its mode or its size")
    if can_be_lazy(ours):
        end_loading(ours, ours.size)
    else:
        end_loading_with(ours, Image.new(ours.mode, ours.size, None))
        if _palettes_of(ours) != _palettes_of(real):
            raise NotKept("loading changes its palette")
    return real, Notes(_changes(vars(ours), vars(real), LOADING_LEAVES), file.spans())


def _palettes_of(image: Image.Image) -> tuple[Any, ...] | None:
    """Not by getpalette(), which would load a WebP for real."""
    palette = image.palette
    return None if palette is None else (vars(palette), image.im.getpalette(palette.mode, palette.mode))


def _changes(before: dict[Any, Any], after: dict[Any, Any], left: tuple[str, ...] | None = None) -> dict[str, Any]:
    """Of an image's attributes if some are `left` out, and else of one of its dicts."""
    changes: dict[str, Any] = {}
    for name in [name for name in {**before, **after} if name not in (left or ())]:
        old, new = before.get(name, NotKept), after.get(name, NotKept)
        if type(old) is type(new) and (not isinstance(new, (*_PLAIN, bytes, tuple, list, dict)) or old == new):
            continue
        if type(name) is str and type(new) in _PLAIN:
            changes[name] = new
        elif left is not None and type(old) is type(new) is dict:
            changes[name] = _changes(old, new)
        else:
            raise NotKept(f"loading changes its {name}")
    return changes
