"""Catches Pillow's opening and loading of files, so that a source can take the place of their pixels."""

from __future__ import annotations

import time
from typing import Any

from PIL import ImageFile

from ...._patching import Original
from ...model.source import ImageSource
from ...model.unhooked import Unhooked, unhooked
from ...sources.cache import formats
from ...sources.cache.images import Decoded
from ...sources.cache.max_side import size_within
from ...sources.cache.reader import is_unloaded
from ...sources.opened import Contents
from ..recorder import Recorder
from .lazy_images import PixelAccess, image_recording, load_lazily


def open_image(recorder: Recorder, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    started, before, cache = time.perf_counter(), recorder.stats.read, recorder.files.cache
    with Unhooked():
        image = original(*args, **kwargs) if cache is None else cache.open_image(original, *args, **kwargs)
    recorder.stats.read = before + time.perf_counter() - started  # The cache has counted a part of it.
    if cache is not None and cache.is_too_large(image):  # Its size has to be the smaller one from the start.
        if (cached := cache.of_file(image, Contents(image))) is None:
            return cache.shrunk(image)
        _load_from(cached, image, cache.max_side)
    return image


def _load_from(source: ImageSource, image: ImageFile.ImageFile, max_side: int | None) -> None:
    if formats.can_be_lazy(image):
        load_lazily(image, source)
    else:
        unhooked(formats.load_with, image, source.read(source.whole), size_within(*image.size, max_side))
    if isinstance(source, Decoded):
        formats.Notes.loads(source.notes).apply_to(image)


def load(recorder: Recorder, original: Original, image: ImageFile.ImageFile) -> Any:
    if is_unloaded(image):
        if (source := recorder.files.of_opened(image)) is None:
            started = time.perf_counter()
            access = unhooked(original, image)
            recorder.stats.add_decoding("pillow", started)
            return access
        _load_from(source, image, None)
    return original(image) if image_recording(image) is None else PixelAccess(image)
