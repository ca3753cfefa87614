"""Gives a dataset the pixels of the files that it opens, from the cache where it can.

The cache knows an image by its encoded bytes and never by a sample's index. So no
change to the dataset or its files can bring back old pixels. A file
that cannot be read is left to the dataset, so that the error comes from where it always did.
"""

from __future__ import annotations

import io
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile

from ...._stock_code import StockCode
from ....monitor.stats import BatchStats
from ..._private import can_defer_pillow
from ...model.unhooked import Unhooked
from .. import opened
from . import encoded
from .encoded import Encoded
from .images import Arriving, CachedBatch, Decoded, InCache
from .index import CacheIndex, Entry
from .max_side import shrunk, shrunk_array, size_within

# Height x width x channels, and the EXIF orientation.
Contents = tuple[np.ndarray, int]

# How a file is decoded: in its own mode, or converted as torchvision's loader does.
_AS_STORED, _AS_RGB = b"stored", b"rgb"
# Formats in which loading does nothing but decode.
_PLAIN = (JpegImageFile, PngImageFile, BmpImageFile, PpmImageFile)
_TAKING_PIXELS = StockCode((Image.Image, "tobytes"), (np, "asarray"))  # Which the dataset itself may never call.
_LOSSY = ("JPEG", "MPO", "WEBP")


def _with_settings(recipe: bytes) -> bytes:
    """Pillow's decide whether a file can be decoded at all, and a script may tighten them."""
    return recipe + repr((ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS)).encode()


def _key(recipe: bytes, data: bytes) -> bytes:
    return encoded.key_of(_with_settings(recipe), data)


class CacheReader:
    def __init__(self, index: CacheIndex, max_side: int | None) -> None:
        self.index = index
        self.max_side = max_side
        self.has_only_photos = False  # Otherwise max_side has to tell photos from masks.
        self._stats = BatchStats()

    def start_batch(self, stats: BatchStats) -> None:
        self._stats = stats

    def of_file(self, image: ImageFile.ImageFile, contents: opened.Contents) -> Decoded | None:
        """For what Image.open gave, in place of loading it."""
        if type(image) not in _PLAIN or image.mode not in ("RGB", "L"):
            return None
        if not can_defer_pillow() or not opened.loads_as_usual(image) or getattr(image, "is_animated", False):
            return None
        kind, size, mode, tile = type(image), image.size, image.mode, list(image.tile)

        def decode(data: bytes) -> Contents:
            fresh = kind(io.BytesIO(data))
            if fresh.tile != tile:
                raise ValueError("the script has changed how this file is decoded")
            before = _metadata(fresh)
            fresh.load()
            if (fresh.size, fresh.mode, _metadata(fresh)) != (size, mode, before):
                raise ValueError("this file has metadata after its pixels")
            return _array(shrunk(fresh, self.max_side, is_photo=fresh.format in _LOSSY)), 1

        width, height = size_within(*size, self.max_side)
        file, recipe = encoded.in_file(image.fp, contents), _AS_STORED + repr(tile).encode()
        # Only a JPEG's bytes can be given back to Pillow. Any other file is decoded here, once it has been read.
        return self._pixels(file, recipe, width * height * len(mode), decode, even_if_full=kind is not JpegImageFile)

    def is_too_large(self, image: Image.Image) -> bool:
        return size_within(*image.size, self.max_side) != image.size

    def shrunk(self, image: Image.Image) -> Image.Image:
        """For a file that is too large, and of a kind that the cache does not keep."""
        with Unhooked(), image:
            return shrunk(image, self.max_side, is_photo=image.format in _LOSSY)

    def shrunk_tensor(self, image: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
        """For what torchvision has decoded from `data` by itself."""
        if self.max_side is None or max(image.shape[-2:]) <= self.max_side:
            return image
        is_photo = data[:2].tolist() == [0xFF, 0xD8]
        with Unhooked():
            frames = image.movedim(-3, -1).reshape(-1, *image.shape[-2:], image.shape[-3]).numpy()
            small = torch.from_numpy(np.stack([shrunk_array(one, self.max_side, is_photo=is_photo) for one in frames]))
        return (small if image.ndim == 4 else small[0]).movedim(-1, -3)

    def of_jpeg(self, data: bytes, channels: int) -> Decoded | None:
        def decode(data: bytes) -> Contents:
            image = JpegImageFile(io.BytesIO(data)).convert("RGB" if channels == 3 else "L")
            return _array(shrunk(image, self.max_side, is_photo=True)), 1

        return self._pixels(Encoded(lambda: data), b"jpeg %d" % channels, self._usual_size(), decode)

    def as_rgb(self, path: Any) -> Decoded | None:
        """What torchvision's default loader gives."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return None
        path = os.fspath(path)
        try:
            file = encoded.at_path(path, os.stat(path))
        except FileNotFoundError:  # No newer pixels have taken the place of those that were kept.
            name = self.index.name(_key(_AS_RGB + b" at", os.fsencode(path)))
            if name is None or not name.entry.ready:
                return None
            return self._kept(name.entry, lambda: self._decode_rgb(encoded.read_again(Encoded(bytes, path)))[0])
        except OSError:
            return None
        return self._pixels(file, _AS_RGB, self._usual_size(), self._decode_rgb)

    def all_as_rgb(self, paths: Iterable[str]) -> CachedBatch | None:
        """None unless each of them is in the cache."""
        start, entries = _with_settings(_AS_RGB + b" at"), []
        try:
            files = [os.fsencode(path) for path in paths]
            for file, name in zip(files, self.index.names([encoded.key_of(start, file) for file in files])):
                # The entry that as_rgb() would use, if that takes no more than a look at the file's status.
                if name is None or not name.entry.ready or name.signature == encoded.UNSETTLED:
                    return None
                if encoded.signature_of(os.stat(file)) != name.signature:
                    return None
                entries.append(name.entry)
        except (OSError, TypeError):
            return None
        return CachedBatch(self.index, entries)

    def imread(self, original: Callable[[], Any], path: Any, flags: list[Any]) -> Any:
        """cv2.imread. An array cannot wait for the device, so only a cache on the host keeps it."""
        if not isinstance(path, (str, os.PathLike)) or any(type(flag) is not int for flag in flags):
            return original()
        path, made = os.fspath(path), []

        def read() -> Any:
            array = original()
            if array is not None:
                is_photo = os.fsdecode(path).lower().endswith((".jpg", ".jpeg", ".webp"))
                with Unhooked():
                    small = shrunk_array(np.atleast_3d(array), self.max_side, is_photo=is_photo)
                array = small if array.ndim == 3 else small[..., 0]
            made.append(array)
            return array

        def decode(data: bytes) -> Contents:
            array = read()
            # OpenCV has read the file for itself, and it may have changed since we did.
            if array is None or array.dtype != np.uint8 or array.shape[2:] == (1,) or file.read() != data:
                raise ValueError("not an image that the cache keeps")
            return np.atleast_3d(array), 1

        if not self.index.on_host or not os.path.isfile(path):
            return read()
        file = encoded.at_path(path, os.stat(path))
        pixels = self._pixels(file, f"opencv {flags}".encode(), self._usual_size(), decode)
        if made or pixels is None:
            return made[0] if made else read()
        array = pixels.read(pixels.whole)
        return (array if pixels.channels > 1 else array[..., 0]).copy()

    def _usual_size(self) -> int:
        return self.index.used // max(self.index.images, 1)

    def _pixels(
        self,
        file: Encoded,
        recipe: bytes,
        size: int,
        decode: Callable[[bytes], Contents],
        *,
        even_if_full: bool = False,
    ) -> Decoded | None:
        """None if the file is damaged, or if the cache neither has nor wants nor shrinks it."""
        index, name_key, name = self.index, b"", None
        is_wanted = self.max_side is not None or index.has_room(size)
        if file.path is not None:
            name_key = _key(recipe + b" at", os.fsencode(file.path))
            name = index.name(name_key)
            if name is not None and name.entry.ready and name.signature == file.signature != encoded.UNSETTLED:
                return self._kept(name.entry, lambda: decode(encoded.read_again(file))[0])
            if name is None and not is_wanted:
                return None
        started = time.perf_counter()
        try:
            data = file.read()
        except OSError:
            return None
        self._stats.read += time.perf_counter() - started
        key = _key(recipe, data)
        entry = index.entry(key)
        if entry is not None and entry.ready:
            pixels = self._kept(entry, lambda: decode(data)[0])
        elif (is_wanted or even_if_full) and (decoded := self._decoded(decode, data)):
            entry = index.add_entry(key, decoded[0].shape, decoded[1])
            pixels = self._filled(entry, *decoded, lambda: decode(data)[0])
        else:
            return None
        if (
            name_key
            and entry is not None
            and (name is None or (name.signature, name.entry.at) != (file.signature, entry.at))
        ):
            index.add_name(name_key, file.signature, entry)
        return pixels

    def _decoded(self, decode: Callable[[bytes], Contents], data: bytes) -> Contents | None:
        if _TAKING_PIXELS.replaced():
            return None
        stats, started, before = self._stats, time.perf_counter(), self._stats.decode
        try:
            with Unhooked():
                decoded = decode(data)
        except Exception:
            return None
        if stats.decode == before:
            stats.add_decoding("pillow", started)
        return decoded

    def _decode_rgb(self, data: bytes) -> Contents:
        file = Image.open(io.BytesIO(data))
        image, is_photo = file.convert("RGB"), self.has_only_photos or file.format in _LOSSY
        return _array(shrunk(image, self.max_side, is_photo=is_photo)), _orientation(image)

    def _kept(self, entry: Entry, decode: Callable[[], np.ndarray]) -> Decoded:
        self._stats.decoders.add("cache")
        return InCache(self.index, entry, decode, self._stats)

    def _filled(
        self, entry: Entry | None, pixels: np.ndarray, orientation: int, decode: Callable[[], np.ndarray]
    ) -> Decoded:
        index = self.index
        if entry is None or not (index.on_host or index.has_room(entry.size)):
            return Decoded(pixels, orientation)
        if not index.on_host:
            return Arriving(pixels, entry, self._stats)
        index.pixels(entry)[:] = pixels
        index.mark_ready([(entry.at, entry.offset)])
        return InCache(index, entry, decode, self._stats)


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
