"""One loader's way from an image file to a source of its pixels, which is decoded only when they are needed.

The file's bytes are read when the stock code would read them, so it may be closed or deleted afterwards. Any file
whose decoding could fail is left to the library, so that errors are raised where they always were.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
import time
from collections.abc import Callable
from typing import Any, BinaryIO, cast

import numpy as np
from PIL import Image, ImageFile, JpegImagePlugin, MpoImagePlugin

from ...monitor.stats import BatchStats
from .._private import can_defer_pillow
from ..model.shortcut import Shortcut
from ..model.source import ImageSource
from ..model.unhooked import Unhooked
from .cache.index import CacheIndex
from .cache.reader import CacheReader
from .decoding import Decoding
from .jpeg import Jpeg, decodes_as_pillow, has_window_decoder, is_surely_upright
from .opened import READ_AT_ONCE, Contents, TooLarge, loads_as_usual

# Takes a file's bytes, and whether even a grey one is to give three channels. It gives None for a file of another
# format, and for one whose decoding could fail.
Opener = Callable[[bytes, bool, Decoding], ImageSource | None]

_MOST_PIXELS = 1 << 30  # OpenCV's own limit.
_FILLING = Shortcut("Pillow decodes for the cache")


def _openers(on_gpu: bool) -> dict[type[ImageFile.ImageFile], Opener]:
    """By Pillow's class for the format, whose load() must do nothing but decode."""
    openers: dict[type[ImageFile.ImageFile], Opener] = {}
    if on_gpu:
        from .gpu_jpeg.source import GpuJpeg  # Only here, since it needs an optional extension.

        openers[JpegImagePlugin.JpegImageFile] = GpuJpeg.of
    elif has_window_decoder():
        openers[JpegImagePlugin.JpegImageFile] = Jpeg.of
    if openers:  # A phone's photo with a second picture inside. The first is an ordinary JPEG.
        openers[MpoImagePlugin.MpoImageFile] = openers[JpegImagePlugin.JpegImageFile]
    return openers


class Files:
    def __init__(self, *, lazy: bool, on_gpu: bool, cache: CacheIndex | None, max_side: int | None) -> None:
        self.is_lazy = self._may_be_lazy = lazy and can_defer_pillow()
        self._openers = _openers(on_gpu)
        self._decoding = Decoding()
        self._failure: tuple[Exception, str] | None = None
        self.cache = None if cache is None else CacheReader(cache, max_side, self._decoding, self._for_the_cache)

    def start_batch(self, stats: BatchStats, *, is_paused: bool) -> None:
        self.is_lazy = self._may_be_lazy and not is_paused
        self._decoding.stats, self._decoding.is_reading = stats, True

    def end_batch(self) -> None:
        self._decoding.is_reading = False

    def note_failure(self, error: Exception, path: Any) -> None:
        """The error goes on as it is, for the dataset's own `except`. The reader renames what gets out."""
        self._failure = (error, os.fsdecode(path) if isinstance(path, (bytes, os.PathLike)) else str(path))

    def as_rgb(self, path: Any) -> ImageSource | Image.Image:
        """For torchvision's pil_loader. It raises and warns as that would."""
        data = b"" if self.cache is None else self.cache.as_rgb(path)
        if not isinstance(data, bytes):
            return data
        if not data:
            started = time.perf_counter()
            with open(path, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size > READ_AT_ONCE:
                    return self._by_pillow(io.BufferedReader(file), None)
                data = file.readall()
            self._decoding.stats.read += time.perf_counter() - started
        source = None
        for opener in dict.fromkeys(self._openers.values()) if self.is_lazy else ():
            source = source or opener(data, True, self._decoding)
        if source and _is_surely_accepted(source):
            return source
        return self._by_pillow(_Named(data, path), source)

    def _by_pillow(self, file: BinaryIO, source: ImageSource | None) -> ImageSource | Image.Image:
        """If there is a source, Pillow need only accept the header."""
        started = time.perf_counter()
        with Unhooked():
            image = Image.open(file)
            if source is not None and type(image) in self._openers and image.size == (source.width, source.height):
                return source
            converted = image.convert("RGB")
        self._decoding.stats.add_decoding("pillow", started)
        return converted

    def path_of(self, error: BaseException) -> str | None:
        failure, self._failure = self._failure, None
        return failure[1] if failure is not None and failure[0] is error else None

    def of_opened(self, image: ImageFile.ImageFile) -> ImageSource | None:
        """For what Image.open gave, in place of loading it."""
        contents = Contents(image)
        source = (self.cache and self.cache.of_file(image, contents)) or self._late(image, contents)
        if source is None:
            contents.give_back()
        return source

    def _late(self, image: ImageFile.ImageFile, contents: Contents) -> ImageSource | None:
        opener = self._openers.get(type(image))
        if opener is None or not self.is_lazy or image.mode not in ("RGB", "L") or not loads_as_usual(image):
            return None
        # A script may have told the decoder otherwise, or gone to a later picture.
        if isinstance(image, JpegImagePlugin.JpegImageFile) and image.tile != [
            ("jpeg", (0, 0, *image.size), 0, (image.mode, ""))
        ]:
            return None
        started = time.perf_counter()
        try:
            data = contents()
        except TooLarge:
            return None
        self._decoding.stats.read += time.perf_counter() - started
        source = opener(data, image.mode == "RGB", self._decoding)
        return source if source is not None and (source.width, source.height) == image.size else None

    def of_jpeg(self, data: bytes, *, as_rgb: bool, turns: bool) -> ImageSource | None:
        """For torchvision's decoders. With `turns`, they would apply the EXIF orientation."""
        source = self._openers[JpegImagePlugin.JpegImageFile](data, as_rgb, self._decoding)
        if source is None or (turns and not is_surely_upright(data)):
            return None
        return (self.cache and self.cache.of_jpeg(data, source.channels)) or source

    @property
    def may_decode(self) -> bool:
        """In the place of another library's decoder."""
        return self._may_be_lazy and has_window_decoder()

    def read_whole(self, path: str) -> bytes:
        """For OpenCV's decoder, which does not call open(). Empty unless it is a file that we may decode."""
        started = time.perf_counter()
        with contextlib.suppress(OSError, ValueError):
            if self.may_decode and os.path.isfile(path):
                with io.FileIO(path) as file:
                    data = file.readall() if os.fstat(file.fileno()).st_size <= READ_AT_ONCE else b""
                self._decoding.stats.read += time.perf_counter() - started
                return data
        return b""

    def as_array(self, data: bytes, *, blue_first: bool) -> np.ndarray | None:
        """All of a plain, upright JPEG in three channels, or None."""
        source = Jpeg.of(data, True, self._decoding) if data else None
        if source is None or source.height * source.width > _MOST_PIXELS or not is_surely_upright(data):
            return None
        return source.as_array(blue_first=blue_first)

    def _for_the_cache(self, data: bytes, is_accepted: bool) -> np.ndarray | None:
        source = Jpeg.of(data, True, self._decoding) if self.may_decode else None
        if source is None or not (is_accepted or _is_surely_accepted(source)):
            return None
        return source.as_array() if _FILLING.allows("", _decoding_fault) else None


def _is_surely_accepted(source: ImageSource) -> bool:
    """Whether Pillow would open its file with no error, no warning and no EXIF."""
    return source.has_plain_header and source.height * source.width <= (Image.MAX_IMAGE_PIXELS or math.inf)


def _decoding_fault() -> str:
    is_same = decodes_as_pillow(lambda data: cast(Jpeg, Jpeg.of(data, True, Decoding())).as_array())
    return "" if is_same else "our JPEG decoder gives other pixels than Pillow's"


class _Named(io.BytesIO):
    """Pillow's "cannot identify image file" shows the file's repr."""

    def __init__(self, data: bytes, path: Any) -> None:
        super().__init__(data)
        self._path = path

    def __repr__(self) -> str:
        return repr(os.fsdecode(self._path))
