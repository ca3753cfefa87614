"""Notes for plan() where each step of a Compose ran. The recording itself does not depend on a Compose."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image

from ...monitor.stats import CPU, DEVICE
from . import pillow_calls, pillow_images, stand_ins, tensor_calls, usual_recipe
from .active import Suspended
from .recorder import NO_GAIN, Handle, Recorder, is_torchvisions, name_of


def of_version_1(recorder: Recorder, original: Any, compose: Any, /, img: Any) -> Any:
    return _run(recorder, compose, (img,))


def of_version_2(recorder: Recorder, original: Any, compose: Any, /, *inputs: Any) -> Any:
    return _run(recorder, compose, inputs) if inputs and compose.transforms else original(compose, *inputs)


def alone(recorder: Recorder, original: Any, transform: Any, /, *inputs: Any, **named: Any) -> Any:
    """For the transforms that are often given with no Compose."""
    if recorder.off and not recorder.depth:
        recorder.stats.place(name_of(transform), CPU, recorder.off)
    return original(transform, *inputs, **named)


def _run(recorder: Recorder, compose: Any, inputs: tuple[Any, ...]) -> Any:
    stats, outer, is_many, result = recorder.stats, recorder.step, len(inputs) > 1, inputs[0]
    started, itemised = time.perf_counter(), stats.itemised()
    recorder.composes += 1
    recorder.depth += 1
    try:
        steps = compose.transforms
        if recorder.rests:
            with Suspended():  # Only the time is wanted, so nothing within need come to us.
                for step in steps:
                    result = step(*inputs)
                    inputs = result if is_many else (result,)
            return result
        if recorder.records and not is_many:
            result, done = usual_recipe.start(recorder, steps, result, lambda step, x: _step(recorder, step, (x,)))
            steps, inputs = steps[done:] if done else steps, (result,)
        for step in steps:
            if recorder.records:
                result = _step(recorder, step, inputs)
            else:
                if recorder.off and not _is_compose(step):
                    stats.place(name_of(step), CPU, recorder.off)
                result = step(*inputs)
            inputs = result if is_many else (result,)
        if recorder.unplaced and recorder.depth == 1 and isinstance(result, torch.Tensor):
            for name in recorder.take_unplaced():  # Views of a real tensor, which are no work for anyone.
                stats.place(name, DEVICE)
        return result
    finally:
        recorder.step = outer
        recorder.depth -= 1
        if not recorder.depth:
            stats.transform += time.perf_counter() - started - (stats.itemised() - itemised)


def _is_compose(step: Any) -> bool:
    return type(step).__name__ == "Compose"


def _step(recorder: Recorder, step: Any, inputs: tuple[Any, ...]) -> Any:
    if _is_compose(step):
        return step(*inputs)
    name, transforms = name_of(step), recorder.stats.transforms
    if name not in transforms:
        transforms[name] = set()
    holds_others = "transforms" in getattr(step, "__dict__", ()) or type(step) is torch.nn.Sequential
    recorder.step = None if holds_others else step
    composes, cause = recorder.composes, recorder.cause
    result = step(*inputs)
    handles = [handle] if (handle := _handle_of(result)) else list(filter(None, map(_handle_of, _leaves(result))))
    # A preset class that only passes the image to a Compose of its own does no work itself.
    if composes == recorder.composes or is_torchvisions(step):
        for handle in handles:
            if name not in handle.names:
                handle.names += (name,)
    if not handles:
        _place_on_cpu(recorder, step, inputs, result, has_cause=recorder.cause is not cause)
    return result


def _handle_of(value: Any) -> Handle | None:
    return stand_ins.handle_of(value) if isinstance(value, torch.Tensor) else pillow_images.handle_of(value)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _first_image(values: Any) -> Any:
    return next((leaf for leaf in _leaves(values) if isinstance(leaf, (torch.Tensor, Image.Image))), None)


def _place_on_cpu(recorder: Recorder, step: Any, inputs: tuple[Any, ...], result: Any, *, has_cause: bool) -> None:
    name, image, made = name_of(step), _first_image(inputs), _first_image(result)
    is_known = is_torchvisions(step) or type(step) is torch.nn.Identity
    is_recordable = pillow_calls.can_start(image) or tensor_calls.can_start(image)
    if is_known and is_recordable and not (has_cause or recorder.is_frugal) and _is_view(made, image):
        recorder.unplaced += (name,)
        return
    if has_cause or recorder.cause is NO_GAIN or (recorder.cause and not is_recordable):
        reason = recorder.cause
    elif is_known and not is_recordable and image is not None:
        reason = _why_not_recordable(image)
    elif is_known and _is_view(made, image):
        reason = f"{name} only makes a view of the image"
    elif is_known:
        reason = f"{name} has no GPU version for this input"
    else:
        reason = f"{name} does its work with calls that are not recorded"
    if is_known and image is not None and (has_cause or not is_recordable):
        recorder.hold_back((name,), reason)
    else:
        recorder.stats.place(name, CPU, reason)
    for earlier in recorder.take_unplaced():
        recorder.stats.place(earlier, CPU, f"comes before {name}")


def _is_view(made: Any, image: Any) -> bool:
    if made is image or not (isinstance(made, torch.Tensor) and isinstance(image, torch.Tensor)):
        return made is image
    return made.layout == torch.strided and made.untyped_storage().data_ptr() == image.untyped_storage().data_ptr()


def _why_not_recordable(image: Any) -> str:
    if isinstance(image, Image.Image):
        return f'the image has mode {image.mode}; call .convert("RGB") on it first'
    return f"its input is a {image.dtype} tensor of {image.ndim} dimensions; give it a PIL or uint8 image"
