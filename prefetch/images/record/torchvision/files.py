"""Catches torchvision's and TorchCodec's reading of files, so that a source can take the place of their pixels."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torchvision.transforms import functional as v1

from .... import _opens
from ...._patching import Original
from ...model.recorded import Call, Unsupported
from ...model.shortcut import Shortcut
from ...model.source import ImageSource
from ...ops import convert
from ...sources.cache.images import Decoded
from ...sources.jpeg import decodes_as_pillow, has_window_decoder
from ...sources.opened import opens_as_usual
from ..pillow.lazy_images import first_recording, lazy_image
from ..recorder import Recorder
from ..tensor.lazy_tensors import lazy_tensor_for

_OUR_DECODER = Shortcut("that library decodes whole images")
_UNCHANGED, _RGB = 0, 3  # ImageReadMode's, which torchvision means to remove.


def pil_loader(recorder: Recorder, original: Original, /, path: Any) -> Image.Image:
    """Most callers never look at the metadata, so this way does not even parse it."""
    try:
        found = recorder.files.as_rgb(path) if opens_as_usual(original) else original(path)
    except Exception as error:
        recorder.files.note_failure(error, path)
        raise
    return lazy_image(found) if isinstance(found, ImageSource) else found


def read_file(recorder: Recorder, original: Original, /, path: Any) -> Any:
    """The operator behind torchvision's read_file, read_image and decode_image, which opens files in C++."""
    _opens.note(path)
    return original(path)


def _decoding_fault(decode: Callable[[torch.Tensor, int], torch.Tensor]) -> str:
    """It may have been built with another JPEG library."""
    agrees = decodes_as_pillow(
        lambda data: decode(torch.frombuffer(bytearray(data), dtype=torch.uint8), _RGB).permute(1, 2, 0).numpy()
    )
    return "" if agrees else "the JPEG decoder behind decode_image gives other pixels than Pillow's"


def decode_image(recorder: Recorder, original: Original, /, data: Any, mode: int, turns: bool = False) -> Any:
    """The operator behind torchvision's decode_image, read_image and decode_jpeg."""
    return _decoded(recorder, original, lambda *call: original(*call, turns), data, mode, turns=turns)


def decode_whole(recorder: Recorder, original: Original, /, data: Any, *settings: Any) -> Any:
    """The operators behind decode_png and decode_webp."""
    return _by_library(recorder, "torchvision", original, lambda: original(data, *settings), data, settings)


def decode_by_torchcodec(recorder: Recorder, original: Original, /, data: Any, *args: Any, **kwargs: Any) -> Any:
    """It always applies the EXIF orientation."""
    if len(args) != 1 or kwargs:
        return original(data, *args, **kwargs)
    return _decoded(recorder, original, original, data, args[0], turns=True)


def _is_file(data: Any) -> bool:
    return type(data) is torch.Tensor and data.dtype == torch.uint8 and data.is_cpu and data.stride() == (1,)


def _decoded(recorder: Recorder, operator: Original, decode: Original, data: Any, mode: int, *, turns: bool) -> Any:
    files, is_file = recorder.files, _is_file(data)
    is_lazy = files.is_lazy and recorder.records
    is_wanted = is_file and mode in (_UNCHANGED, _RGB) and (is_lazy or files.cache is not None) and has_window_decoder()
    if is_wanted and _OUR_DECODER.allows(operator, lambda: _decoding_fault(decode)):
        source = files.of_jpeg(data.numpy().tobytes(), as_rgb=mode == _RGB, turns=turns)
        if source is not None and is_lazy:
            call = Call(v1.pil_to_tensor, (), {})
            with contextlib.suppress(Unsupported):
                return lazy_tensor_for(recorder.lowered(first_recording(source).recorded, convert.pil_to_tensor, call))
        if isinstance(source, Decoded):
            return torch.from_numpy(source.read(source.whole).copy()).permute(2, 0, 1)
    library = "torchcodec" if decode is operator else "torchvision"
    return _by_library(recorder, library, operator, lambda: decode(data, mode), data, (mode, turns))


def _by_library(
    recorder: Recorder, library: str, operator: Original, decode: Callable[[], Any], data: Any, settings: Any
) -> Any:
    def timed() -> Any:
        started = time.perf_counter()
        image = decode()
        recorder.stats.add_decoding(library, started)
        return image

    cache = recorder.files.cache
    if cache is None:
        return timed()
    if not _is_file(data):
        return cache.arrays.shrunk_tensor(timed(), data)
    recipe = " ".join(map(str, (library, sys.modules[library].__version__, operator.__name__, *settings)))
    return cache.arrays.of_tensor(timed, data, recipe.encode())
