"""The rules with which a collate function mixes images: reordering a batch, adding two, and copying a rectangle.

    mixed = image.float() * share + other.float() * (1 - share)       mixed[:, top:bottom, left:right] = other[...]

Rounding and casts may follow. These rules are asked before the usual ones, and leave them all other calls.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._patching import Original
from ...model.mixes import Blending
from ...model.recorded import Blend, Call, RecordedImage, RecordedTensor, Row
from ...model.unhooked import Unhooked
from ...run.stock import stock_result
from ..recorder import Recorder, Rule
from .calls import is_plain, laid_out
from .lazy_tensors import live_tensor_recording
from .recordings import TensorRecording
from .rules import Arguments, Named, Result, change_in_place, fresh, rules_for, torch_functions
from .shapes import box_of, slices_of

# Each gives the same bits on a GPU.
_CASTS = {"byte": torch.uint8, "half": torch.float16, "bfloat16": torch.bfloat16}


def _value(row: Row, shape: tuple[int, ...]) -> Tensor:
    value = stock_result(row) if isinstance(row, RecordedImage) else row.clone()
    return value.as_subclass(Tensor).reshape(shape)


def add(image: Tensor, other: Row, in_place: bool) -> Tensor:
    values = _value(other, image.shape)
    return image.add_(values) if in_place else image + values


def assign(image: Tensor, index: Any, other: Row) -> Tensor:
    image[index] = _value(other, image[index].shape)
    return image


def _is_operand(row: Row) -> bool:
    return isinstance(row, RecordedImage) and row.exact and not row.blend


def _partner(recorder: Recorder, recording: TensorRecording, other: Any) -> TensorRecording | None:
    theirs = live_tensor_recording(recorder, other) if recorder.batch.is_collating else None
    if theirs is None or recording.value is not None or not (is_plain(recording) and is_plain(theirs)):
        return None
    ours, others = recording.recorded, theirs.recorded
    is_alike = (ours.dtype, len(ours.rows), ours.shape[:-2]) == (others.dtype, len(others.rows), others.shape[:-2])
    has_work = any(_is_operand(one) and _is_operand(two) for one, two in zip(ours.rows, others.rows))
    return theirs if is_alike and has_work and not ours.channels_last and ours.kind is others.kind is Tensor else None


def _paired(
    recorder: Recorder,
    recording: TensorRecording,
    theirs: TensorRecording,
    call_with: Callable[[Row], Call],
    blend_of: Callable[[RecordedImage, RecordedImage], Blend],
) -> RecordedTensor:
    ours, rows = recording.recorded, list[Row]()
    for row, other in zip(ours.rows, theirs.recorded.rows):
        if _is_operand(row) and _is_operand(other):
            blend = blend_of(row, other)  # type: ignore[arg-type]
            rows.append(
                recorder.lowered(blend.first, lambda image, *_, b=blend: image._replace(blend=b), call_with(other))
            )
        else:
            with Unhooked():
                rows.append(call_with(other)(_value(row, ours.image_shape)))
    recording.names = tuple(dict.fromkeys((*recording.names, *theirs.names)))
    return ours._replace(rows=rows)


def _add(recorder: Recorder, recording: TensorRecording, call: Call) -> Result:
    theirs = _partner(recorder, recording, call.args[0]) if len(call.args) == 1 and not call.kwargs else None
    if theirs is None or (theirs.recorded.shape, theirs.recorded.dtype) != (recording.recorded.shape, torch.float32):
        return None
    in_place = call.name in ("add_", "__iadd__")
    summed = _paired(
        recorder,
        recording,
        theirs,
        lambda other: Call(add, (other, in_place), {}),
        lambda row, other: Blend(row, other, Blending(None)),
    )
    return (change_in_place if in_place else fresh)(recorder, recording, summed, call)


def _patch(box: tuple[int, int, int, int], row: RecordedImage, other: RecordedImage) -> Blend:
    """If the other is a rectangle of an image, that whole image is probably being made anyway."""
    last, top, left = other.calls[-1] if other.calls else None, 0, 0
    if last is not None and last.function is Tensor.__getitem__ and other.parent is not None:
        other, top, left = other.parent, last.args[0][1].start, last.args[0][2].start
    return Blend(row, other, Blending((*box, top, left)))


def _assign(recorder: Recorder, recording: TensorRecording, call: Call) -> Result:
    index, values = call.args
    theirs = _partner(recorder, recording, values)
    if theirs is None or (box := box_of(recording.recorded, index))[2:] != theirs.recorded.shape[-2:]:
        return None
    patched = _paired(
        recorder,
        recording,
        theirs,
        lambda other: Call(assign, (slices_of(*box), other), {}),
        lambda row, other: _patch(box, row, other),
    )
    return change_in_place(recorder, recording, patched, call)


def _fits_a_byte(blend: Blend) -> bool:
    """Beyond that range, a cast differs between devices."""
    images = blend.first, blend.other
    if blend.how.patch or any(image.erasures or image.has_value_padding or image.in_floats for image in images):
        return False
    tables = [image.levels.values for image in images]
    return sum(table.min() for table in tables) >= 0 and sum(table.max() for table in tables) < 255.25


def _after(recorder: Recorder, recording: TensorRecording, call: Call) -> Result:
    recorded, name = recording.recorded, call.name.strip("_")
    dtype = call.args[0] if name == "to" and len(call.args) == 1 else _CASTS.get(name)
    is_known = dtype in _CASTS.values() if isinstance(dtype, torch.dtype) else name == "round" and not call.args
    if not is_known or call.kwargs or recorded.dtype != torch.float32 or not is_plain(recording):
        return None
    blends = [image.blend for image in recording.images()]
    if not recorder.batch.is_collating or not all(
        blend and (dtype != torch.uint8 or _fits_a_byte(blend)) for blend in blends
    ):
        return None

    def lowering(image: RecordedImage, *_: Any) -> RecordedImage:
        assert image.blend is not None
        how = image.blend.how
        return image._replace(blend=image.blend._replace(how=how._replace(after=(*how.after, dtype))))

    with Unhooked():
        real = [None if isinstance(row, RecordedImage) else call(row.clone()) for row in recorded.rows]
    rows: list[Row] = [
        recorder.lowered(row, lowering, call, takes_blends=True) if isinstance(row, RecordedImage) else value  # type: ignore[misc]
        for row, value in zip(recorded.rows, real)
    ]
    result = recorded._replace(rows=rows, dtype=dtype or recorded.dtype)
    return (change_in_place if call.name == "round_" else fresh)(recorder, recording, result, call)


def _round_into_itself(recorder: Recorder, function: Original, args: Arguments, kwargs: Named) -> Any:
    if kwargs.keys() == {"out"} and kwargs["out"] is args[0]:
        function, kwargs = Tensor.round_, {}
    return _AFTER[function](recorder, function, args, kwargs)


def _reordered(recorder: Recorder, recording: TensorRecording, call: Call) -> Result:
    """roll() and flip(), along a batch's first dimension."""
    recorded = recording.recorded
    if len(recorded.shape) != 4 or len(recorded.rows) != recorded.shape[0] or not is_plain(recording):
        return None
    dims = call.kwargs.get("dims", call.args[-1] if len(call.args) == 1 + (call.name == "roll") else None)
    if recorded.channels_last or not recorder.batch.is_collating or dims not in (0, (0,), [0]):
        return None
    with Unhooked():
        order = call(torch.arange(recorded.shape[0], device="cpu")).tolist()
    return fresh(recorder, recording, laid_out(recorded._replace(rows=[recorded.rows[at] for at in order])), call)


_AFTER = rules_for(_after, Tensor.to, *torch_functions("round", "round_", *_CASTS))

RULES: dict[Original, Rule] = {
    **rules_for(_add, *torch_functions("add", "add_", "__add__", "__iadd__")),
    **rules_for(_assign, Tensor.__setitem__),
    **rules_for(_reordered, *torch_functions("roll", "flip")),
    **_AFTER,
    torch.round: _round_into_itself,
}
