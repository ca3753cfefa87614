"""Gives a dataset the pixels of the files that it opens, from the cache where it can.

The cache knows an image by its encoded bytes and never by a sample's index. So no
change to the dataset or its files can bring back old pixels. A file
that cannot be read is left to the dataset, so that the error comes from where it always did.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from ...._stock_code import StockCode
from ..._private import can_defer_pillow, has_read_it_all, loading_of, own_its_file
from ...model.unhooked import Unhooked
from .. import opened
from ..decoding import Decoding
from . import encoded, formats
from .arrays import Arrays
from .encoded import Encoded
from .headers import Remembered, remembered
from .images import CachedBatch, Decoded
from .index import CacheIndex
from .keeper import Keeper, Picture
from .max_side import is_lossy, shrunk, shrunk_array, size_within

# How a file is decoded: in its own mode, or converted as torchvision's loader does. The third only names a header.
_AS_STORED, _AS_RGB, _HEADER = b"stored", b"rgb", b"header"
_OPENING = StockCode((builtins, "open"))
_AS_OPENED = "_prefetch_encoded"  # On an image whose decoder has its bytes already, whatever becomes of the file.


def is_unloaded(image: Any) -> bool:
    """Whether it is an opened file that the cache or a decoder of ours may yet load."""
    return bool(getattr(image, "tile", None)) or _AS_OPENED in getattr(image, "__dict__", ())


class CacheReader:
    def __init__(self, index: CacheIndex, max_side: int | None, decoding: Decoding, quickly: formats.Quickly) -> None:
        self.index = index
        self.max_side = max_side
        self.has_only_photos = False  # Otherwise max_side has to tell photos from masks.
        self._quickly = quickly
        self.keeper = Keeper(index, max_side, decoding)
        self.arrays = Arrays(self.keeper, max_side, on_host=index.on_host)

    def open_image(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        """Image.open. A file that the cache has is not opened."""
        image = self._from_header(original, path, args, kwargs) if self.index.on_host else None
        image = original(path, *args, **kwargs) if image is None else image
        if has_read_it_all(image) and (
            type(image.fp) is io.BytesIO or opened.local_file(image.fp) or remembered(image.fp)
        ):
            with contextlib.suppress(OSError):
                contents = opened.Contents(image)
                file, data = _file_of(image, contents), contents()
                vars(image)[_AS_OPENED] = file._replace(read=lambda: data)
        return image

    def _from_header(self, original: Callable[..., Any], path: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(path, (str, bytes, os.PathLike)) or _OPENING.replaced():
            return None
        with contextlib.suppress(Exception):  # Pillow raises it again, in its own words.
            if found := self.keeper.unchanged(_HEADER, path):
                file, size, notes = found
                raw = Remembered(os.fspath(path), file, size, formats.Notes.loads(notes).header)
                image = original(io.BufferedReader(raw), *args, **kwargs)
                if _is_pillows(image):
                    own_its_file(image, raw.name)
                    return image
        return None

    def of_file(self, image: ImageFile.ImageFile, contents: opened.Contents) -> Decoded | None:
        """For what Image.open gave, in place of loading it. It has the notes that formats.py needs."""
        as_opened, is_lazy = vars(image).pop(_AS_OPENED, None), formats.can_be_lazy(image)
        if not (_is_pillows(image) and (is_lazy or self.index.on_host) and (as_opened or not has_read_it_all(image))):
            return None
        if not can_defer_pillow() or not opened.loads_as_usual(image):
            return None
        try:
            with Unhooked():
                is_film = image.format == "GIF" and self.is_too_large(image) and getattr(image, "is_animated", False)
                if is_film or not formats.may_be_kept(image):  # Its later frames would be drawn on a shrunk one.
                    return None
                file, way = as_opened or _file_of(image, contents), loading_of(image)
        except Exception:
            return None
        kind = type(image)

        def decode(data: bytes) -> Picture:
            found, notes = formats.decoded(data, kind, way, self._quickly)
            if isinstance(found, np.ndarray):
                pixels = shrunk_array(found, self.max_side, is_photo=True)
            else:
                pixels = formats.pixels_of(shrunk(found, self.max_side, is_photo=is_lossy(data)), is_lazy=is_lazy)
            return Picture(pixels, notes=(notes if self.index.on_host else notes._replace(header=[])).dumps())

        width, height = size_within(*image.size, self.max_side)
        # Only a JPEG's bytes can be given back to Pillow. Any other file is decoded here, once it has been read.
        return self.keeper.pixels(
            file,
            _AS_STORED + way,
            decode,
            width * height * len(image.getbands()),
            even_if_full=not opened.is_jpeg(image),
            also_as=_HEADER if self.index.on_host and image.filename and not remembered(image.fp) else b"",
        )

    def is_too_large(self, image: Image.Image) -> bool:
        return size_within(*image.size, self.max_side) != image.size

    def shrunk(self, image: Image.Image) -> Image.Image:
        """For a file that is too large, and of a kind that the cache does not keep."""
        with Unhooked(), image:
            is_photo = image.format in ("JPEG", "MPO") or (image.format == "WEBP" and is_lossy(_all_of(image)))
            return shrunk(image, self.max_side, is_photo=is_photo)

    def of_jpeg(self, data: bytes, channels: int) -> Decoded | None:
        def decode(data: bytes) -> Picture:
            pixels = self._quickly(data, False) if channels == 3 else None
            if pixels is None:
                pixels = formats.pixels_of(JpegImageFile(io.BytesIO(data)).convert("RGB" if channels == 3 else "L"))
            return Picture(shrunk_array(pixels, self.max_side, is_photo=True))

        return self.keeper.pixels(Encoded(lambda: data), b"jpeg %d" % channels, decode)

    @property
    def _as_rgb(self) -> bytes:
        return _AS_RGB + b" photos" * (self.has_only_photos and self.max_side is not None)

    def as_rgb(self, path: Any) -> Decoded | bytes:
        """What torchvision's default loader gives. Failing that, the file's bytes if they have been read."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return b""
        try:
            file = self.keeper.by_status(self._as_rgb, path)
        except FileNotFoundError:
            return self.keeper.deleted(self._as_rgb, path, self._decode_rgb, _has_same_opener) or b""
        except (OSError, ValueError):
            return b""
        if file is None:
            return b""
        read, data = file.read, [b""]

        def noting() -> bytes:
            data[0] = read()
            return data[0]

        file = file._replace(read=noting)
        return self.keeper.pixels(file, self._as_rgb, self._decode_rgb, is_valid=_has_same_opener) or data[0]

    def all_as_rgb(self, paths: Iterable[str]) -> CachedBatch | None:
        """None unless each of them is in the cache."""
        return self.keeper.batch(self._as_rgb, paths, self._decode_rgb, _has_same_opener)

    def _decode_rgb(self, data: bytes) -> Picture:
        if (pixels := self._quickly(data, False)) is not None:
            return Picture(shrunk_array(pixels, self.max_side, is_photo=True))
        file = Image.open(io.BytesIO(data))
        if (pixels := formats.as_jpeg(file, data, self._quickly)) is not None:
            return Picture(shrunk_array(pixels, self.max_side, is_photo=True), _orientation(file))
        image, is_photo = file.convert("RGB"), self.has_only_photos or is_lossy(data)
        pixels = formats.pixels_of(shrunk(image, self.max_side, is_photo=is_photo))
        opener = "" if opened.is_jpeg(file) else f"{file.format} {opened.opener_of(file.format or '')}"
        return Picture(pixels, _orientation(image), opener.encode())


def _all_of(webp: Any) -> bytes:
    webp.fp.seek(0)
    return webp.fp.read()


def _has_same_opener(notes: bytes) -> bool:
    """For an entry of as_rgb(), whose file is not opened. A JPEG has no notes, as the caller has checked its code."""
    name, _, opener = notes.decode().rpartition(" ")
    return not notes or opened.opener_of(name) == opener != "patched"


def _is_pillows(image: Image.Image) -> bool:
    return type(image).__module__.startswith("PIL.")


def _file_of(image: ImageFile.ImageFile, contents: opened.Contents) -> Encoded:
    raw = remembered(image.fp)
    return raw.encoded._replace(read=contents) if raw else encoded.in_file(image.fp, contents)


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Damaged metadata must not stop a dataset that never reads it.
        return 1
    return int(value) if value in range(1, 9) else 1
