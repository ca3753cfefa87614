"""Opens the files of torchvision's default image loader, and decodes as little of them as it can."""

from __future__ import annotations

import importlib
import importlib.util
import io
import os
import time
from typing import Any

import numpy as np
from PIL import Image

from ..pixels import PACKED, Pixels, Placed, Sink, Window, from_pil, interleaved
from ..record.recorder import Recorder
from ..record.stand_ins import LazyImage
from ..recorded import PIL, RecordedImage

_jpeg: Any = importlib.import_module("prefetch._jpeg") if importlib.util.find_spec("prefetch._jpeg") else None

# A larger file is left to Pillow, which can refuse it by its header without reading it all.
_READ_AT_ONCE = 64 << 20


def has_window_decoder() -> bool:
    return _jpeg is not None


def _pillow(file: Any, recorder: Recorder) -> Image.Image:
    started = time.perf_counter()
    image = Image.open(file).convert("RGB")
    recorder.stats.decode += time.perf_counter() - started
    recorder.stats.decoders.add("pillow")
    return image


class Jpeg(Pixels):
    """A plain JPEG, whose decoding cannot fail any more."""

    channels = 3

    def __init__(self, data: bytes, height: int, width: int, recorder: Recorder) -> None:
        self.data, self.height, self.width = data, height, width
        self.recorder = recorder

    def _decode(self, window: Window, out: np.ndarray) -> None:
        stats, started = self.recorder.stats, time.perf_counter()
        if _jpeg.decode(self.data, window.top, window.left, out):
            stats.decode += time.perf_counter() - started
            stats.decoders.add("libjpeg-turbo")
        else:  # Damaged within the scan. What that looks like is Pillow's to say.
            out[:] = from_pil(_pillow(io.BytesIO(self.data), self.recorder), window)

    def read(self, window: Window) -> np.ndarray:
        out = np.empty((window.height, window.width, 3), np.uint8)
        self._decode(window, out)
        return out

    def place(self, window: Window, sink: Sink) -> Placed:
        offset, memory = sink.allocate(window.height * window.width * 3)
        self._decode(window, memory.reshape(window.height, window.width, 3))
        return interleaved(PACKED, offset, window, 3)

    def open(self, window: Window) -> Image.Image:
        return _pillow(io.BytesIO(self.data), self.recorder)


def lazy_image(source: Pixels) -> LazyImage:
    return LazyImage(RecordedImage.of(source, PIL, source.channels, source.height, source.width))


class Files:
    def __init__(self, recorder: Recorder, *, lazy: bool) -> None:
        self._recorder = recorder
        self._lazy = lazy
        self._failure: tuple[Exception, str] | None = None

    def open(self, path: Any) -> Image.Image:
        """What torchvision's pil_loader gives or raises."""
        return self.open_now(path) if not self._lazy or _jpeg is None else self._open(path, lazy=True)

    def open_now(self, path: Any) -> Image.Image:
        return self._open(path, lazy=False)

    def _open(self, path: Any, *, lazy: bool) -> Image.Image:
        started = time.perf_counter()
        try:
            with open(path, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size > _READ_AT_ONCE:
                    return _pillow(io.BufferedReader(file), self._recorder)
                data = file.readall()
            self._recorder.stats.read += time.perf_counter() - started
            size = _jpeg.probe(data) if lazy else None
            if size is None or size[0] * size[1] > (Image.MAX_IMAGE_PIXELS or float("inf")):
                return _pillow(_Named(data, path), self._recorder)
            return lazy_image(Jpeg(data, size[0], size[1], self._recorder))
        except Exception as error:
            # It goes on as it is, for the dataset's own `except`. The fetcher renames what gets out.
            self._failure = (error, os.fsdecode(path))
            raise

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
