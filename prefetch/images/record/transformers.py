"""Hugging Face's image processors make their tensor through NumPy, which would have the whole file decoded."""

from __future__ import annotations

from typing import Any

from torchvision.transforms import functional

from ..._patching import Hook, Original
from .pillow.lazy_images import image_recording, may_be_transparent
from .recorder import Recorder

_MOST_CHANNELS = 4  # Some versions guess which dimension is the channels, and may guess wrong for a side this short.


def process_image(recorder: Recorder, original: Original, processor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The rest of a processor calls torchvision's functionals, and is recorded there."""
    image: Any = args[0] if args else kwargs.get("image")
    is_plain = len(args) <= 1 and kwargs.get("input_data_format") is None and kwargs.get("device") is None
    if not (is_plain and recorder.records and image_recording(image)) or may_be_transparent(image):
        return original(processor, *args, **kwargs)
    if image.mode != "RGB" or min(image.size) <= _MOST_CHANNELS:
        return original(processor, *args, **kwargs)
    return functional.pil_to_tensor(image).contiguous()


RECORDING = [Hook("transformers.image_processing_backends", "TorchvisionBackend.process_image", process_image)]
