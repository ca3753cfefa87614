"""Catches Pillow's opening and loading of files, so that a source can take the place of their pixels."""

from __future__ import annotations

import time
from typing import Any

from PIL import ImageFile

from ...._patching import Original
from ...model.unhooked import unhooked
from ...sources.opened import Contents
from ..recorder import Recorder
from .lazy_images import PixelAccess, image_recording, load_lazily


def open_image(recorder: Recorder, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    started, cache = time.perf_counter(), recorder.files.cache
    image = unhooked(original, *args, **kwargs)
    recorder.stats.read += time.perf_counter() - started
    if cache is not None and cache.is_too_large(image):  # Its size has to be the smaller one from the start.
        if (cached := cache.of_file(image, Contents(image))) is None:
            return cache.shrunk(image)
        load_lazily(image, cached)
    return image


def load(recorder: Recorder, original: Original, image: ImageFile.ImageFile) -> Any:
    if not getattr(image, "tile", None):
        return original(image) if image_recording(image) is None else PixelAccess(image)
    if (source := recorder.files.of_opened(image)) is not None:
        load_lazily(image, source)
        return PixelAccess(image)
    started = time.perf_counter()
    access = unhooked(original, image)
    recorder.stats.add_decoding("pillow", started)
    return access
