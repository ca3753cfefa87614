"""Gives a dataset the pixels of the files that it opens, from the cache where it can.

The cache knows an image by its encoded bytes and never by a sample's index. The dataset's own code and
draws therefore still run, and no change to the dataset or its files can bring back old pixels. A file
that cannot be read is left to the dataset, so that the error comes from where it always did.
"""

from __future__ import annotations

import io
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile

from ...monitor.stats import BatchStats
from .._private import can_defer_pillow
from ..record.active import Suspended
from . import sources
from .index import CacheIndex, Entry
from .kept import Arriving, InCache, Kept
from .shrink import shrunk, shrunk_array, size_within
from .sources import Source, key_of

# Height x width x channels, and the EXIF orientation.
Decoded = tuple[np.ndarray, int]

# How a file is decoded: in its own mode, or converted as torchvision's loader does.
_AS_STORED, _AS_RGB = b"stored", b"rgb"
# Formats in which loading does nothing but decode.
_PLAIN = (JpegImageFile, PngImageFile, BmpImageFile, PpmImageFile)
_LOSSY = ("JPEG", "MPO", "WEBP")


class CacheReader:
    def __init__(self, index: CacheIndex, max_side: int | None) -> None:
        self.index = index
        self.max_side = max_side
        self.has_only_photos = False  # Otherwise max_side has to tell photos from masks.
        self.stats = BatchStats()

    def of_file(self, image: ImageFile.ImageFile) -> Kept | None:
        """For what Image.open gave, in place of loading it."""
        if type(image) not in _PLAIN or image.mode not in ("RGB", "L") or image.fp is None:
            return None
        # After draft(), Pillow decodes at another scale.
        if not can_defer_pillow() or image.decoderconfig or getattr(image, "is_animated", False):
            return None
        kind, size, mode = type(image), image.size, image.mode

        def decode(data: bytes) -> Decoded:
            fresh = kind(io.BytesIO(data))
            before = _metadata(fresh)
            fresh.load()
            if (fresh.size, fresh.mode, _metadata(fresh)) != (size, mode, before):
                raise ValueError("this file has metadata after its pixels")
            return _array(shrunk(fresh, self.max_side, is_photo=fresh.format in _LOSSY)), 1

        width, height = size_within(*size, self.max_side)
        return self._pixels(sources.in_file(image.fp), _AS_STORED, width * height * len(mode), decode)

    def is_too_large(self, image: Image.Image) -> bool:
        return size_within(*image.size, self.max_side) != image.size

    def shrunk(self, image: Image.Image) -> Image.Image:
        """For a file that is too large, and of a kind that the cache does not keep."""
        with Suspended(), image:
            return shrunk(image, self.max_side, is_photo=image.format in _LOSSY)

    def shrunk_tensor(self, image: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
        """For what torchvision has decoded from `data` by itself."""
        if self.max_side is None or max(image.shape[-2:]) <= self.max_side:
            return image
        is_photo = data[:2].tolist() == [0xFF, 0xD8]
        with Suspended():
            frames = image.movedim(-3, -1).reshape(-1, *image.shape[-2:], image.shape[-3]).numpy()
            small = torch.from_numpy(np.stack([shrunk_array(one, self.max_side, is_photo=is_photo) for one in frames]))
        return (small if image.ndim == 4 else small[0]).movedim(-1, -3)

    def of_jpeg(self, data: bytes, channels: int) -> Kept | None:
        def decode(data: bytes) -> Decoded:
            image = JpegImageFile(io.BytesIO(data)).convert("RGB" if channels == 3 else "L")
            return _array(shrunk(image, self.max_side, is_photo=True)), 1

        return self._pixels(Source(lambda: data), b"jpeg %d" % channels, self._usual_size(), decode)

    def as_rgb(self, path: Any) -> Kept | None:
        """What torchvision's default loader gives."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return None
        path = os.fspath(path)
        try:
            source = sources.at_path(path, os.stat(path))
        except FileNotFoundError:  # No newer pixels have taken the place of those that were kept.
            name = self.index.name(key_of(_AS_RGB + b" at", os.fsencode(path)))
            if name is None or not name.entry.ready:
                return None
            return self._kept(name.entry, lambda: self._decode_rgb(sources.read_again(Source(bytes, path)))[0])
        except OSError:
            return None
        return self._pixels(source, _AS_RGB, self._usual_size(), self._decode_rgb)

    def rgb_entry(self, path: str | os.PathLike[str]) -> Entry | None:
        """The entry that as_rgb() would use, if that takes no more than a look at the file's status."""
        name = self.index.name(key_of(_AS_RGB + b" at", os.fsencode(path)))
        if name is None or not name.entry.ready or name.signature == sources.UNSETTLED:
            return None
        try:
            return name.entry if sources.signature_of(os.stat(path)) == name.signature else None
        except OSError:
            return None

    def imread(self, original: Callable[[], Any], path: Any, flags: list[Any]) -> Any:
        """cv2.imread. An array cannot wait for the device, so only a cache on the host keeps it."""
        if not isinstance(path, (str, os.PathLike)) or any(type(flag) is not int for flag in flags):
            return original()
        path, made = os.fspath(path), []

        def read() -> Any:
            array = original()
            if array is not None:
                is_photo = os.fsdecode(path).lower().endswith((".jpg", ".jpeg", ".webp"))
                with Suspended():
                    small = shrunk_array(np.atleast_3d(array), self.max_side, is_photo=is_photo)
                array = small if array.ndim == 3 else small[..., 0]
            made.append(array)
            return array

        def decode(data: bytes) -> Decoded:
            array = read()
            # OpenCV has read the file for itself, and it may have changed since we did.
            if array is None or array.dtype != np.uint8 or array.shape[2:] == (1,) or source.read() != data:
                raise ValueError("not an image that the cache keeps")
            return np.atleast_3d(array), 1

        if not self.index.on_host or not os.path.isfile(path):
            return read()
        source = sources.at_path(path, os.stat(path))
        pixels = self._pixels(source, f"opencv {flags}".encode(), self._usual_size(), decode)
        if made or pixels is None:
            return made[0] if made else read()
        array = pixels.read(pixels.whole)
        return (array if pixels.channels > 1 else array[..., 0]).copy()

    def _usual_size(self) -> int:
        return self.index.used // max(self.index.images, 1)

    def _pixels(self, source: Source, recipe: bytes, size: int, decode: Callable[[bytes], Decoded]) -> Kept | None:
        """None if the file is damaged, or if the cache neither has nor wants nor shrinks it."""
        index, name_key, name = self.index, b"", None
        is_wanted = self.max_side is not None or index.has_room(size)
        if source.path is not None:
            name_key = key_of(recipe + b" at", os.fsencode(source.path))
            name = index.name(name_key)
            if name is not None and name.entry.ready and name.signature == source.signature != sources.UNSETTLED:
                return self._kept(name.entry, lambda: decode(sources.read_again(source))[0])
            if name is None and not is_wanted:
                return None
        started = time.perf_counter()
        try:
            data = source.read()
        except OSError:
            return None
        self.stats.read += time.perf_counter() - started
        key = key_of(recipe, data)
        entry = index.entry(key)
        if entry is not None and entry.ready:
            pixels = self._kept(entry, lambda: decode(data)[0])
        elif is_wanted and (decoded := self._decoded(decode, data)):
            entry = index.add_entry(key, decoded[0].shape, decoded[1])
            pixels = self._filled(entry, *decoded, lambda: decode(data)[0])
        else:
            return None
        if name_key and entry is not None and (name is None or (name[0], name[1].at) != (source.signature, entry.at)):
            index.add_name(name_key, source.signature, entry)
        return pixels

    def _decoded(self, decode: Callable[[bytes], Decoded], data: bytes) -> Decoded | None:
        stats, started, before = self.stats, time.perf_counter(), self.stats.decode
        try:
            with Suspended():
                decoded = decode(data)
        except Exception:
            return None
        if stats.decode == before:
            stats.decode += time.perf_counter() - started
            stats.decoders.add("pillow")
        return decoded

    def _decode_rgb(self, data: bytes) -> Decoded:
        file = Image.open(io.BytesIO(data))
        image, is_photo = file.convert("RGB"), self.has_only_photos or file.format in _LOSSY
        return _array(shrunk(image, self.max_side, is_photo=is_photo)), _orientation(image)

    def _kept(self, entry: Entry, decode: Callable[[], np.ndarray]) -> Kept:
        self.stats.decoders.add("cache")
        return InCache(self.index, entry, decode)

    def _filled(
        self, entry: Entry | None, pixels: np.ndarray, orientation: int, decode: Callable[[], np.ndarray]
    ) -> Kept:
        index = self.index
        if entry is None or not (index.on_host or index.has_room(entry.size)):
            return Kept(pixels, orientation)
        if not index.on_host:
            return Arriving(pixels, entry)
        index.pixels(entry)[:] = pixels
        index.mark_ready([(entry.at, entry.offset)])
        return InCache(index, entry, decode)


def _metadata(image: Image.Image) -> tuple[object, ...]:
    return dict(image.info), list(getattr(image, "private_chunks", ()))


def _array(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image))


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Damaged metadata must not stop a dataset that never reads it.
        return 1
    return value if value in range(1, 9) else 1
