"""Catches torchvision's reading of files, so that a source can take the place of their pixels."""

from __future__ import annotations

import io
import time
from typing import Any

import torch
from PIL import Image
from torchvision.io import ImageReadMode
from torchvision.transforms import functional as v1

from ...._patching import Original
from ...model.recorded import PIL, Call, RecordedImage
from ...model.shortcut import Shortcut
from ...ops import convert
from ...sources.cache.images import Decoded
from ...sources.jpeg import has_window_decoder
from ..pillow.lazy_images import lazy_image
from ..recorder import Recorder
from ..tensor.lazy_tensors import lazy_tensor_for

_OUR_DECODER = Shortcut("torchvision decodes whole images, and the cache keeps none of them")


def pil_loader(recorder: Recorder, original: Original, /, path: Any) -> Image.Image:
    """Most callers never look at the metadata, so this way does not even parse it."""
    found = recorder.files.as_rgb(path)
    return found if isinstance(found, Image.Image) else lazy_image(found)


def _decoding_fault(decode: Original) -> str:
    """torchvision may have been built with another JPEG library."""
    file = io.BytesIO()
    Image.frombytes("RGB", (24, 24), bytes(n * n % 251 for n in range(24 * 24 * 3))).save(file, "JPEG")
    theirs = decode(torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8), ImageReadMode.RGB.value, False)
    agrees = theirs.permute(1, 2, 0).numpy().tobytes() == Image.open(file).tobytes()
    return "" if agrees else "torchvision's JPEG decoder gives other pixels than Pillow's"


def decode_image(recorder: Recorder, original: Original, /, data: Any, mode: int, turns: bool = False) -> Any:
    """The operator behind torchvision's decode_image, read_image and decode_jpeg."""
    is_file = type(data) is torch.Tensor and data.dtype == torch.uint8 and data.ndim == 1 and data.is_cpu
    is_whole = mode in (ImageReadMode.UNCHANGED.value, ImageReadMode.RGB.value)
    files = recorder.files
    is_lazy = files.is_lazy and recorder.records
    is_wanted = is_file and is_whole and (is_lazy or files.cache is not None) and has_window_decoder()
    if is_wanted and _OUR_DECODER.allows(original, lambda: _decoding_fault(original)):
        source = files.of_jpeg(data.numpy().tobytes(), as_rgb=mode == ImageReadMode.RGB.value, turns=turns)
        if source is not None and is_lazy:
            call = Call(v1.pil_to_tensor, (), {})
            return lazy_tensor_for(recorder.lowered(RecordedImage.of(source, PIL), convert.pil_to_tensor, call))
        if isinstance(source, Decoded):
            return torch.from_numpy(source.read(source.whole).copy()).permute(2, 0, 1)
    started = time.perf_counter()
    image = original(data, mode, turns)
    recorder.stats.add_decoding("pillow", started)
    return image if files.cache is None else files.cache.shrunk_tensor(image, data)
