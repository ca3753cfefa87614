"""Catches the opening of image files, and leaves a plain JPEG undecoded until its pixels are needed.

The file's bytes are read when the stock code would read them, so it may be closed or deleted afterwards. Any file
whose decoding could fail is decoded then too, so that errors are raised where they always were.
"""

from __future__ import annotations

import functools
import io
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image, ImageFile, JpegImagePlugin
from torchvision.io import ImageReadMode

from .._private import can_defer_pillow
from ..cache.kept import info_of
from ..cache.reader import CacheReader
from ..pixels import Pixels
from ..record.active import Suspended
from ..record.functionals import as_tensor
from ..record.pillow_images import Info, PixelAccess, handle_of, lazy_image, load_lazily, whole
from ..record.recorder import Recorder
from . import jpeg
from .jpeg import has_window_decoder

__all__ = ["has_window_decoder"]

Original = Callable[..., Any]

# A larger file is left to Pillow, which can refuse it by its header without reading it all.
_READ_AT_ONCE = 64 << 20


class Files:
    """One loader's way from a file to its pixels."""

    def __init__(self, recorder: Recorder, *, lazy: bool, on_gpu: bool = False) -> None:
        self._recorder = recorder
        self._jpeg_class = jpeg.Jpeg
        if on_gpu:
            from .gpu.source import GpuJpeg  # Only here, since it needs an optional extension.

            self._jpeg_class = GpuJpeg
        self._lazy = lazy and has_window_decoder() and can_defer_pillow()
        self._failure: tuple[Exception, str] | None = None
        self.cache: CacheReader | None = None
        self.are_read_again = False  # Whether the dataset has computed several views of one file.

    @property
    def is_lazy(self) -> bool:
        return self._lazy and not self._recorder.rests

    def pixels_of(self, data: bytes, channels: int | None = None) -> Pixels | None:
        """For a plain JPEG, with the file's own number of channels unless three are asked for."""
        size = jpeg.size_if_plain(data)
        if size is None:
            return None
        return self._jpeg_class(data, *size, channels or jpeg.channels_of(data), self._recorder)

    def open(self, path: Any, *, lazy: bool) -> Image.Image:
        """What torchvision's pil_loader gives or raises."""
        stats, started = self._recorder.stats, time.perf_counter()
        try:
            with open(path, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size > _READ_AT_ONCE:
                    return self._by_pillow(io.BufferedReader(file))
                data = file.readall()
            stats.read += time.perf_counter() - started
            source = self.pixels_of(data, 3) if lazy else None
            if source is None or source.height * source.width > (Image.MAX_IMAGE_PIXELS or float("inf")):
                return self._by_pillow(_Named(data, path))
            return lazy_image(source, functools.partial(_info_of, data))
        except Exception as error:
            # It goes on as it is, for the dataset's own `except`. The reader renames what gets out.
            self._failure = (error, os.fsdecode(path))
            raise

    def _by_pillow(self, file: Any) -> Image.Image:
        stats, started = self._recorder.stats, time.perf_counter()
        with Suspended():
            image = Image.open(file).convert("RGB")
        stats.decode += time.perf_counter() - started
        stats.decoders.add("pillow")
        return image

    def path_of(self, error: BaseException) -> str | None:
        failure, self._failure = self._failure, None
        return failure[1] if failure is not None and failure[0] is error else None


class _Named(io.BytesIO):
    """Pillow's "cannot identify image file" shows the file's repr."""

    def __init__(self, data: bytes, path: Any) -> None:
        super().__init__(data)
        self._path = path

    def __repr__(self) -> str:
        return repr(os.fsdecode(self._path))


def _info_of(data: bytes) -> Info:
    return Image.open(io.BytesIO(data)).info


def pil_loader(recorder: Recorder, original: Original, /, path: Any) -> Image.Image:
    """Most callers never look at the metadata, so this way does not even parse it."""
    cache = recorder.files.cache
    if cache is not None and (kept := cache.as_rgb(path)) is not None:
        return lazy_image(kept, functools.partial(info_of, kept))
    return recorder.files.open(path, lazy=recorder.files.is_lazy)


def open_image(recorder: Recorder, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    stats, started = recorder.stats, time.perf_counter()
    with Suspended():
        image = original(*args, **kwargs)
    stats.read += time.perf_counter() - started
    cache = recorder.files.cache
    if cache is not None and cache.is_too_large(image):  # Its size has to be the smaller one from the start.
        if (kept := cache.of_file(image)) is None:
            return cache.shrunk(image)
        load_lazily(image, kept)
    return image


def _contents(file: Any) -> bytes | None:
    if type(file) is io.BytesIO:
        return file.getvalue()
    if not isinstance(file, io.IOBase) or not file.seekable():
        return None
    if isinstance(file, io.BufferedReader) and isinstance(file.raw, io.FileIO) and file.seek(0, 2) > _READ_AT_ONCE:
        return None
    file.seek(0)
    return file.read(-1 if isinstance(file, io.BufferedReader) else _READ_AT_ONCE)  # type: ignore[call-arg]


def _source_of(recorder: Recorder, image: ImageFile.ImageFile) -> Pixels | None:
    # After draft(), Pillow decodes at another scale or in another mode.
    if type(image) is not JpegImagePlugin.JpegImageFile or image.decoderconfig or image.mode not in ("RGB", "L"):
        return None
    stats, started = recorder.stats, time.perf_counter()
    data = _contents(image.fp)
    stats.read += time.perf_counter() - started
    source = None if data is None else recorder.files.pixels_of(data, len(image.mode))
    return source if source is not None and (source.width, source.height) == image.size else None


def load(recorder: Recorder, original: Original, image: ImageFile.ImageFile) -> Any:
    if not getattr(image, "tile", None):
        return original(image) if handle_of(image) is None else PixelAccess(image)
    cache = recorder.files.cache
    source: Pixels | None = None if cache is None else cache.of_file(image)
    if source is None and recorder.files.is_lazy:
        source = _source_of(recorder, image)
    if source is not None:
        load_lazily(image, source)
        return PixelAccess(image)
    stats, started = recorder.stats, time.perf_counter()
    with Suspended():
        access = original(image)
    stats.decode += time.perf_counter() - started
    stats.decoders.add("pillow")
    return access


@functools.cache
def _decodes_as_pillow_does(decode: Original) -> bool:
    """torchvision may have been built with another JPEG library."""
    file = io.BytesIO()
    with Suspended():
        Image.frombytes("RGB", (24, 24), bytes(n * n % 251 for n in range(24 * 24 * 3))).save(file, "JPEG")
        theirs = decode(torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8), ImageReadMode.RGB.value, False)
        return theirs.permute(1, 2, 0).numpy().tobytes() == Image.open(file).tobytes()


def decode_image(recorder: Recorder, original: Original, /, data: Any, mode: int, turns: bool = False) -> Any:
    """The operator behind torchvision's decode_image, read_image and decode_jpeg."""
    is_file = type(data) is torch.Tensor and data.dtype == torch.uint8 and data.ndim == 1 and data.is_cpu
    is_whole = mode in (ImageReadMode.UNCHANGED.value, ImageReadMode.RGB.value)
    cache, is_lazy = recorder.files.cache, recorder.files.is_lazy and recorder.records
    if is_file and is_whole and (is_lazy or cache is not None) and _decodes_as_pillow_does(original):
        contents = data.numpy().tobytes()
        source = recorder.files.pixels_of(contents, 3 if mode == ImageReadMode.RGB.value else None)
        if source is not None and (not turns or jpeg.is_surely_upright(contents)):
            kept = None if cache is None else cache.of_jpeg(contents, source.channels)
            if is_lazy:
                return as_tensor(recorder, whole(kept or source))
            if kept is not None:
                return torch.from_numpy(kept.read(kept.whole).copy()).permute(2, 0, 1)
    stats, started = recorder.stats, time.perf_counter()
    image = original(data, mode, turns)
    stats.decode += time.perf_counter() - started
    stats.decoders.add("pillow")
    return image if cache is None else cache.shrunk_tensor(image, data)


def imread(recorder: Recorder, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """OpenCV's."""

    def read() -> Any:
        stats, started = recorder.stats, time.perf_counter()
        array = original(*args, **kwargs)
        stats.decode += time.perf_counter() - started
        stats.decoders.add("opencv")
        return array

    cache = recorder.files.cache
    return read() if cache is None else cache.imread(read, args[0], [*args[1:], *kwargs.values()])
