"""Notes for plan() where each step of a Compose ran. The recording itself does not depend on a Compose."""

from __future__ import annotations

import itertools
import time
from typing import Any

import torch
from PIL import Image

from ...._patching import Original
from ....monitor.stats import BESIDE, CPU, DEVICE
from ...explain.notes import NO_GAIN, PAUSED, is_torchvisions, name_of
from ..living import Recording
from ..pillow.lazy_images import image_recording
from ..pillow.methods import can_start_image
from ..recorder import Recorder, active
from ..tensor.calls import can_start_tensor
from ..tensor.lazy_tensors import tensor_recording
from . import usual_recipe

_MOST_SEARCHED = 32  # Parts of one sample.


def of_version_1(recorder: Recorder, original: Original, compose: Any, /, img: Any) -> Any:
    return _run(recorder, compose, (img,))


def of_version_2(recorder: Recorder, original: Original, compose: Any, /, *inputs: Any) -> Any:
    return _run(recorder, compose, inputs) if inputs and compose.transforms else original(compose, *inputs)


def alone(recorder: Recorder, original: Original, transform: Any, /, *inputs: Any, **named: Any) -> Any:
    """For the transforms that are often given with no Compose."""
    if recorder.settings.why_off and not recorder.notes.depth:
        recorder.stats.place(name_of(transform), CPU, recorder.settings.why_off)
    return original(transform, *inputs, **named)


def _timed(recorder: Recorder, steps: Any, inputs: tuple[Any, ...]) -> Any:
    """Only the time is wanted, so nothing within need come to us."""
    stats, is_many, result, started = recorder.stats, len(inputs) > 1, inputs[0], time.perf_counter()
    for step in () if stats.transforms else steps:
        stats.place(name_of(step), CPU, recorder.settings.why_off or PAUSED)
    active.value = None
    try:
        for step in steps:
            result = step(*inputs)
            inputs = result if is_many else (result,)
        return result
    finally:
        active.value = recorder
        stats.transform += time.perf_counter() - started


def _run(recorder: Recorder, compose: Any, inputs: tuple[Any, ...]) -> Any:
    if recorder.batch.is_paused:
        return _timed(recorder, compose.transforms, inputs)
    stats, notes, is_many, result = recorder.stats, recorder.notes, len(inputs) > 1, inputs[0]
    started, itemised = time.perf_counter(), stats.itemised()
    outer = notes.enter_compose()
    try:
        steps = compose.transforms
        if recorder.records and not is_many:
            result, done = usual_recipe.start(recorder, steps, result, lambda step, x: _step(recorder, step, (x,)))
            steps, inputs = steps[done:] if done else steps, (result,)
        for step in steps:
            if recorder.records:
                result = _step(recorder, step, inputs)
            else:
                if recorder.settings.why_off and not _is_compose(step):
                    stats.place(name_of(step), CPU, recorder.settings.why_off)
                result = step(*inputs)
            inputs = result if is_many else (result,)
        if notes.unplaced and notes.depth == 1 and isinstance(result, torch.Tensor):
            for name in notes.take_unplaced():  # Views of a real tensor, which are no work for anyone.
                stats.place(name, DEVICE)
        return result
    finally:
        notes.leave_compose(outer)
        if not notes.depth:
            stats.transform += time.perf_counter() - started - (stats.itemised() - itemised)


def _is_compose(step: Any) -> bool:
    return type(step).__name__ == "Compose"


def _step(recorder: Recorder, step: Any, inputs: tuple[Any, ...]) -> Any:
    if _is_compose(step):
        return step(*inputs)
    notes = recorder.notes
    name, composes, cause = notes.enter_step(step), notes.composes, notes.cause
    result = step(*inputs)
    parts = _images(result)
    recordings = list(filter(None, map(_recording_of, parts)))
    is_unnamed = len(parts) > len(recordings) > 0 and not any(name in recording.names for recording in recordings)
    if is_unnamed and _changes_only_the_rest(_images(inputs), parts):
        recorder.stats.place(name, BESIDE)
        return result
    # A preset class that only passes the image to a Compose of its own does no work itself.
    if composes == notes.composes or is_torchvisions(step):
        for recording in recordings:
            if name not in recording.names:
                recording.names += (name,)
    if not recordings:
        _place_on_cpu(recorder, step, inputs, result, has_cause=notes.cause is not cause)
    return result


def _changes_only_the_rest(before: list[Any], after: list[Any]) -> bool:
    """Whether a step has made new tensors, of which none is recorded or could be an image."""
    known = set(map(id, before))
    new = [part for part in after if id(part) not in known]
    return bool(new) and all(
        isinstance(part, torch.Tensor) and part.ndim < 3 and not _recording_of(part) for part in new
    )


def _recording_of(value: Any) -> Recording | None:
    return tensor_recording(value) if isinstance(value, torch.Tensor) else image_recording(value)


def _images(value: Any) -> list[Any]:
    """The tensors and PIL images near the top of a sample, whose annotations may be thousands of numbers."""
    if isinstance(value, (torch.Tensor, Image.Image)):
        return [value]
    values, images = [value], []
    for part in values:  # It grows.
        if isinstance(part, (torch.Tensor, Image.Image)):
            images.append(part)
        elif isinstance(part, (tuple, list, dict)):
            values += itertools.islice(part.values() if isinstance(part, dict) else part, _MOST_SEARCHED - len(values))
    return images


def _first_image(values: Any) -> Any:
    return next(iter(_images(values)), None)


def _place_on_cpu(recorder: Recorder, step: Any, inputs: tuple[Any, ...], result: Any, *, has_cause: bool) -> None:
    name, image, made = name_of(step), _first_image(inputs), _first_image(result)
    is_known = is_torchvisions(step) or type(step) is torch.nn.Identity
    is_recordable = can_start_image(image) or can_start_tensor(image)
    if is_known and is_recordable and not (has_cause or recorder.settings.must_save_cpu) and _is_view(made, image):
        recorder.notes.add_unplaced((name,))
        return
    if has_cause or recorder.notes.cause is NO_GAIN or (recorder.notes.cause and not is_recordable):
        reason = recorder.notes.cause
    elif is_known and not is_recordable and image is not None:
        reason = _why_not_recordable(image)
    elif is_known and _is_view(made, image):
        reason = f"{name} returned its input, or a view of it"
    elif is_known:
        reason = f"{name} has no GPU version for this input"
    else:
        reason = f"{name} does its work with calls that are not recorded"
    if is_known and image is not None and (has_cause or not is_recordable):
        recorder.notes.hold_back((name,), reason)
    else:
        recorder.stats.place(name, CPU, reason)
    for earlier in recorder.notes.take_unplaced():
        recorder.stats.place(earlier, CPU, f"comes before {name}")


def _is_view(made: Any, image: Any) -> bool:
    if made is image or not (isinstance(made, torch.Tensor) and isinstance(image, torch.Tensor)):
        return made is image
    return made.layout == torch.strided and made.untyped_storage().data_ptr() == image.untyped_storage().data_ptr()


def _why_not_recordable(image: Any) -> str:
    if isinstance(image, Image.Image):
        return f'the image has mode {image.mode}; call .convert("RGB") on it first'
    return f"its input is a {image.dtype} tensor of {image.ndim} dimensions; give it a PIL or uint8 image"
