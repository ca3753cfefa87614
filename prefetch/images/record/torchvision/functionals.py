"""Records torchvision's functionals, of version 1 and 2, whoever calls them.

For a PIL image most of them only check their arguments and call Pillow, where they are recorded instead.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from ...._patching import Handler, Original
from ...model.recorded import Call, RecordedTensor, Unsupported
from ...model.unhooked import unhooked
from ...ops import convert
from ...sources.memory import InMemory
from ..pillow.lazy_images import ImageRecording, first_recording, lazy_image_for, may_be_transparent
from ..pillow.methods import extended, recording_by, start_image
from ..recorder import Recorder, active, frozen, replaced_for, require_stock
from ..tensor.calls import for_real, has_channels, is_plain, mapped, start_tensor
from ..tensor.lazy_tensors import lazy_tensor, lazy_tensor_for, live_tensor_recording, real, tensor_recording, view_of
from ..tensor.masks import start_mask
from ..tensor.recordings import TensorRecording
from . import masks
from .lowerings import LOWERINGS

# For a PIL image these go through NumPy or a tensor, or take several of Pillow's calls. Most lose its metadata.
_NOT_BY_PILLOW = {
    *("adjust_hue", "gaussian_blur", "pad", "permute_channels", "rgb_to_grayscale", "to_grayscale"),
    *("adjust_brightness", "adjust_contrast", "adjust_saturation", "adjust_sharpness"),
}
_KEEP_METADATA = {"adjust_saturation", "adjust_sharpness"}
_VIEWS = {"crop", "center_crop"}
_IN_PLACE_AT = {"normalize": 2, "erase": 5}  # Where `inplace` is among the arguments after the image.
# Recorded by the operations that they call, or by handlers of their own.
CONVERSIONS = ("to_tensor", "pil_to_tensor", "to_pil_image", "to_image")


def _on_pil(recorder: Recorder, name: str, original: Original, image: Any, args: Any, kwargs: Any) -> Any:
    if name == "adjust_hue" and image.mode != "RGB":
        return original(image, *args, **kwargs)
    if name.endswith("grayscale") and (args[0] if args else kwargs.get("num_output_channels", 1)) == 1:
        return original(image, *args, **kwargs)
    if may_be_transparent(image):
        return original(image, *args, **kwargs)
    lowering = LOWERINGS["rgb_to_grayscale" if name == "to_grayscale" else name]
    return recording_by(lowering, keeps_info=name in _KEEP_METADATA)(recorder, original, image, *args, **kwargs)


def _changes_nothing(before: RecordedTensor, after: RecordedTensor) -> bool:
    old, new = before.images[0], after.images[0]
    return new.levels is old.levels and new.steps == old.steps and len(new.erasures) == len(old.erasures)


def _on_tensor(
    recorder: Recorder, name: str, functional: Original, original: Original, tensor: Any, args: Any, kwargs: Any
) -> Any:
    """`original` is what the caller would have got: `functional` itself, or version 2's kernel for this class."""
    in_place = name in _IN_PLACE_AT and kwargs.get("inplace", any(args[_IN_PLACE_AT[name] :]))
    is_mask = isinstance(tensor, tv_tensors.Mask) and functional is not original
    recording, is_real = live_tensor_recording(recorder, tensor), False
    if recording is None:
        # A view of a real tensor costs nothing, and has to follow later changes to it.
        tensor, is_real = real(tensor), True
        if not (in_place or name in _VIEWS) and recorder.is_worth_starting(of_tensor=True):
            recording = (start_mask if is_mask else start_tensor)(recorder, tensor)
            for image in () if recording is None else recording.images():
                recorder.living.before_source(image.source)
    if recording is None:
        return for_real(original, tensor, args, kwargs)
    before = recording.recorded
    if name == "erase" and args[4:5] and args[4] is tensor:  # Version 1 found no rectangle.
        return tensor if in_place else tensor.clone()
    try:
        if original is not functional:
            require_stock(original)
        call = Call(functional, frozen(args), kwargs and frozen(kwargs))
        if is_mask:
            on_a_plane = call._replace(function=masks.on_a_plane(functional, original))
            after = mapped(recorder, before, masks.lowering(name), on_a_plane)
        elif has_channels(before):
            after = mapped(recorder, before, LOWERINGS[name], call)
        else:
            raise Unsupported("gets a tensor that is not channels x height x width")
        if in_place and not recording.stop_sharing():
            raise Unsupported("changes in place a tensor that shares its memory with another; pass inplace=False")
    except Unsupported as error:
        recorder.notes.refuse(recording.names, name, error)
        return for_real(original, tensor, args, kwargs)
    may_be_view = _changes_nothing(before, after) or (
        name.endswith("crop") and (name in _VIEWS or after.shape[-2:] == _box_size(*args, **kwargs))
    )
    if before.kind is not torch.Tensor and functional is original:
        # Version 1 knows nothing of torchvision's classes, so it loses or keeps them as its last operation does.
        if (
            may_be_view
            or in_place
            or name == "erase"
            or (name == "convert_image_dtype" and before.dtype != torch.uint8)
        ):
            return for_real(original, tensor, args, kwargs)
        after = after._replace(kind=torch.Tensor)
    if may_be_view and is_real:
        recorder.notes.add_unplaced(recording.names)
        return for_real(original, tensor, args, kwargs)
    names = recorder.notes.named(recording.names, name)
    if in_place:
        recording.recorded, recording.names = after, names
        recorder.living.add(recording, after.images)
        return tensor
    if may_be_view:
        return view_of(recording, after, call._replace(function=original), names)
    return lazy_tensor(after, names)


def _box_size(top: int, left: int, height: int, width: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
    return height, width


def _record(
    recorder: Recorder, name: str, functional: Original, original: Original, image: Any, args: Any, kwargs: Any
) -> Any:
    if recorder.records:
        if isinstance(image, torch.Tensor):
            if name in LOWERINGS:
                return _on_tensor(recorder, name, functional, original, image, args, kwargs)
        elif name in _NOT_BY_PILLOW and isinstance(image, Image.Image):
            return _on_pil(recorder, name, original, image, args, kwargs)
    return original(image, *args, **kwargs)


def of_version_1(name: str) -> Handler:
    def handler(recorder: Recorder, original: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _record(recorder, name, original, original, image, args, kwargs)

    return handler


def kernel_of_version_2(recorder: Recorder, original: Original, /, functional: Any, kind: type, **options: Any) -> Any:
    kernel, name = original(functional, kind, **options), functional.__name__
    if issubclass(kind, Image.Image):
        is_ours = name in _NOT_BY_PILLOW
    elif kind == tv_tensors.Mask:
        is_ours = name in masks.FUNCTIONALS
    else:
        is_ours = name in LOWERINGS and kind in (torch.Tensor, tv_tensors.Image, tv_tensors.Video)
    return functools.partial(_kernel, name, functional, kernel) if is_ours else kernel


@torch.compiler.disable
def _kernel(name: str, functional: Original, kernel: Original, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    recorder = active.value
    if recorder is None:
        return kernel(image, *args, **kwargs)
    return _record(recorder, name, functional, kernel, image, args, kwargs)


def _from_array(recorder: Recorder, array: Any) -> ImageRecording | None:
    if type(array) is not np.ndarray or array.dtype != np.uint8 or not recorder.records or not array.size:
        return None
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,)) or min(array.strides) < 0:
        return None
    if not recorder.is_worth_starting(array.shape[0] * array.shape[1]):
        return None
    return first_recording(InMemory(np.atleast_3d(array).copy()), recorder.notes.take_unplaced())


def to_tensor(recorder: Recorder, original: Original, image: Any) -> Any:
    """For pil_to_tensor too."""
    recording = start_image(recorder, image)
    if recording is None and original.__name__ == "to_tensor":
        recording = _from_array(recorder, image)
    if recording is None:
        return original(image)
    result = extended(recorder, recording, LOWERINGS[original.__name__], Call(original, (), {}))
    return unhooked(original, image) if result is None else lazy_tensor_for(result.recorded, result.names)


def to_pil_image(recorder: Recorder, original: Original, tensor: Any, /, mode: str | None = None) -> Any:
    recording = live_tensor_recording(recorder, tensor) if recorder.records else None
    if (
        recording is None
        or not is_plain(recording)
        or len(recording.recorded.shape) > 3
        or len(recording.recorded.rows) > 1
    ):
        return original(tensor, mode)
    (row,) = recording.images()
    # A grey uint8 tensor and its PIL image would share memory.
    if row.channels == 1 and recording.recorded.dtype == torch.uint8:
        return original(tensor, mode)
    image = ImageRecording(row, recording.names)
    result = extended(recorder, image, convert.to_pil_image, Call(original, (mode,), {}))
    return for_real(original, tensor, (mode,), {}) if result is None else lazy_image_for(result, None)


def mix(recorder: Recorder, original: Original, transform: Any, /, inpt: Any, params: dict[str, Any]) -> Any:
    """MixUp and CutMix, which the device does on the finished batch."""
    recording: TensorRecording | None = tensor_recording(inpt) if recorder.records else None
    if recording is None or replaced_for(original) or len(inpt.shape) != 4 or len(inpt) != params["batch_size"]:
        return original(transform, inpt, params)
    recorded = recording.recorded
    if recorded.kind not in (torch.Tensor, tv_tensors.Image) or not ("box" in params or inpt.dtype.is_floating_point):
        return original(transform, inpt, params)
    step = ("CutMix", tuple(params["box"])) if "box" in params else ("MixUp", (params["lam"],))
    return lazy_tensor(recorded._replace(mixes=(*recorded.mixes, step)), (*recording.names, step[0]))
