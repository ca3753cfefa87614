"""The rules for views, rectangles, flips, padding and stacking."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from ...._patching import Original
from ...model import ledger
from ...model.recorded import Call, Erasure, RecordedImage, RecordedTensor, Row
from ...ops import convert, erase, geometry
from ...run import costs
from ..recorder import Recorder, Rule, frozen
from .calls import has_channels, is_plain, laid_out, mapped, stack
from .lazy_tensors import LazyTensor, tensor_recording
from .recordings import TensorRecording
from .rules import Arguments, Named, Result, change_in_place, fresh, rules_for, torch_functions, viewed, with_arguments


def _shapes_only(recorded: RecordedTensor, call: Call) -> Tensor:
    try:
        return call(torch.empty(recorded.shape, dtype=recorded.dtype, device="meta"))
    except (RuntimeError, IndexError, ValueError) as error:
        raise TypeError("the real call will say what is wrong") from error


def _reshape(recorder: Recorder, recording: TensorRecording, call: Call) -> Tensor | None:
    recorded, size = recording.recorded, recording.recorded.image_shape
    if call.args == (0,) and call.function.__name__ == "unsqueeze":
        shape = (1, *recorded.shape)
    else:
        result = _shapes_only(recorded, call)
        shape = tuple(result.shape) if result.dtype == recorded.dtype else ()
    kept = 2 if size[0] == 1 else 3
    if shape[-kept:] != size[-kept:] or recorded.channels_last or recorded.mixes:
        return None
    return viewed(recording, recorded._replace(shape=shape), call._replace(args=frozen(call.args)))


def _rows(recorded: RecordedTensor, index: int | slice) -> RecordedTensor:
    """Along the first dimension, which must count whole images."""
    shape, count = recorded.shape, len(recorded.rows)
    chosen = range(shape[0])[index] if isinstance(index, slice) or -shape[0] <= index < shape[0] else range(0)
    if len(shape) < 3 or count % shape[0] or recorded.channels_last or recorded.mixes:
        raise TypeError("not whole images")
    each = count // shape[0]
    places, shape = ([chosen], shape[1:]) if isinstance(chosen, int) else (chosen, (len(chosen), *shape[1:]))
    rows: list[Row] = [row for place in places for row in recorded.rows[place * each : (place + 1) * each]]
    if not any(isinstance(row, RecordedImage) for row in rows):
        raise TypeError("nothing to record")
    taken = recorded._replace(shape=shape, rows=rows)
    return laid_out(taken) if count > 1 else taken


def _unbind(recorder: Recorder, recording: TensorRecording, call: Call) -> tuple[Tensor, ...] | None:
    if call.args not in ((), (0,)) or call.kwargs not in ({}, {"dim": 0}):
        return None
    parts = [_rows(recording.recorded, index) for index in range(recording.recorded.shape[0])]
    return tuple(viewed(recording, part, Call(Tensor.__getitem__, (index,), {})) for index, part in enumerate(parts))


def box_of(recorded: RecordedTensor, index: Any) -> tuple[int, int, int, int]:
    """Top, left, height and width, for an index that takes a rectangle of every image and channel."""
    parts, shape = list(index) if type(index) is tuple else [index], recorded.shape
    if parts[:1] and parts[0] is Ellipsis:
        parts[:1] = [slice(None)] * (len(shape) - len(parts) + 1)
    parts += [slice(None)] * (len(shape) - len(parts))
    if len(parts) != len(shape) or any(type(part) is not slice or part.step not in (None, 1) for part in parts):
        raise TypeError("not a rectangle")
    *others, rows, columns = (range(length)[part] for length, part in zip(shape, parts))
    if tuple(map(len, others)) != shape[:-2] or not rows or not columns:
        raise TypeError("not a rectangle")
    return rows.start, columns.start, len(rows), len(columns)


def slices_of(top: int, left: int, height: int, width: int) -> tuple[EllipsisType, slice, slice]:
    return ..., slice(top, top + height), slice(left, left + width)


def _crop(image: RecordedImage, top: int, left: int, height: int, width: int) -> RecordedImage:
    """A rectangle that lies within the image keeps its part of each erasure."""
    if not image.erasures:
        return geometry.crop(image, top, left, height, width)
    erasures = []
    for part in image.erasures:
        rows = range(max(part.top, top), min(part.top + part.height, top + height))
        columns = range(max(part.left, left), min(part.left + part.width, left + width))
        if rows and columns:
            values = part.values
            if values.shape[1:] != (1, 1):
                values = values[slices_of(rows[0] - part.top, columns[0] - part.left, len(rows), len(columns))].clone()
            erasures.append(Erasure(rows[0] - top, columns[0] - left, len(rows), len(columns), values))
    return geometry.crop(image._replace(erasures=()), top, left, height, width)._replace(erasures=tuple(erasures))


def _index(recorder: Recorder, recording: TensorRecording, call: Call) -> Tensor | None:
    (index,), recorded = call.args, recording.recorded
    if index is None or (type(index) is tuple and len(index) == 2 and index[0] is None and index[1] is Ellipsis):
        return _reshape(recorder, recording, Call(Tensor.unsqueeze, (0,), {}))
    if type(index) is int:
        return viewed(recording, _rows(recorded, index), call)
    if type(index) is slice and index.step in (None, 1) and len(recorded.shape) > 3:
        chosen = range(recorded.shape[0])[index]
        return viewed(recording, _rows(recorded, index), call._replace(args=(slice(chosen.start, chosen.stop),)))
    box = box_of(recorded, index)
    call = call._replace(args=(slices_of(*box),))
    return viewed(recording, mapped(recorder, recorded, with_arguments(_crop, *box), call), call)


def _assigned(image: Tensor, index: Any, values: Tensor) -> Tensor:
    image[index] = values
    return image


def _assign(recorder: Recorder, recording: TensorRecording, call: Call) -> Result:
    (index, values), recorded = call.args, recording.recorded
    box = box_of(recorded, index)
    if type(values) in (int, float) and (recorded.dtype.is_floating_point or 0 <= values <= 255):
        values = torch.full((1, 1, 1), values, dtype=recorded.dtype, device="cpu")
    if type(values) is not Tensor or values.ndim > min(len(recorded.shape), 3) or values.requires_grad:
        return None
    if not values.is_cpu or (values.ndim == 3 and len(values) > 1 and not has_channels(recorded)):
        return None
    values = values.reshape((1,) * (3 - values.ndim) + values.shape).to(recorded.dtype, copy=True)
    ledger.spend(costs.ERASING)
    erased = mapped(
        recorder, recorded, with_arguments(erase.erase, *box, values), Call(_assigned, (slices_of(*box), values), {})
    )
    return change_in_place(recorder, recording, erased, call)


def _flip(recorder: Recorder, recording: TensorRecording, call: Call) -> Tensor | None:
    dims, recorded = call.args or tuple(call.kwargs.values()), recording.recorded
    dims = tuple(dims[0]) if len(dims) == 1 and isinstance(dims[0], (list, tuple)) else dims
    sides = [dim - len(recorded.shape) if dim >= 0 else dim for dim in dims]
    if sorted(sides) not in ([-1], [-2], [-2, -1]):
        return None
    for side in sides:
        lowering = geometry.hflip if side == -1 else geometry.vflip
        recorded = mapped(recorder, recorded, with_arguments(lowering), Call(Tensor.flip, (side,), {}))
    return fresh(recorder, recording, recorded, call)


def _grey_to_rgb(recorder: Recorder, recording: TensorRecording, call: Call) -> Tensor | None:
    recorded = recording.recorded
    times = tuple(call.args[0]) if len(call.args) == 1 and isinstance(call.args[0], (list, tuple)) else call.args
    if times != (1,) * (len(recorded.shape) - 3) + (3, 1, 1) or not has_channels(recorded) or recorded.shape[-3] != 1:
        return None
    repeated = mapped(recorder, recorded, with_arguments(convert.grayscale_to_rgb), Call(Tensor.repeat, (3, 1, 1), {}))
    return fresh(recorder, recording, repeated, call)


def _grey_as_rgb(recorder: Recorder, recording: TensorRecording, call: Call) -> Tensor | None:
    recorded = recording.recorded
    if (
        len(recorded.shape) != 3
        or recorded.shape[0] != 1
        or _shapes_only(recorded, call).shape != (3, *recorded.shape[1:])
    ):
        return None
    call = Call(Tensor.expand, (3, -1, -1), {})
    return viewed(recording, mapped(recorder, recorded, with_arguments(convert.grayscale_to_rgb), call), call)


def _pad_sides(pad: Sequence[int], mode: str = "constant", value: float | None = None) -> tuple[float, ...]:
    if mode != "constant" or len(pad) not in (2, 4, 6) or any(pad[4:]) or min(pad) < 0:
        raise TypeError("not a constant border")
    return *(int(side) for side in (*pad, 0, 0)[:4]), value or 0


def _pad(recorder: Recorder, recording: TensorRecording, call: Call) -> Tensor | None:
    left, right, top, bottom, value = _pad_sides(*call.args, **call.kwargs)
    call = Call(call.function, ((left, right, top, bottom),), {"value": value})
    lowering = with_arguments(geometry.pad_with_value, left, top, right, bottom, value)
    return fresh(recorder, recording, mapped(recorder, recording.recorded, lowering, call), call)


def _stack(recorder: Recorder, function: Original, args: Arguments, kwargs: Named) -> Tensor | None:
    tensors = args[0]
    if tuple(args[1:]) not in ((), (0,)) or kwargs not in ({}, {"dim": 0}) or isinstance(tensors, LazyTensor):
        return None
    recordings = list(filter(None, map(tensor_recording, tensors)))
    if not all(map(is_plain, recordings)):
        return None
    return stack(recorder, tensors, join=function is not torch.stack)


RULES: dict[Original, Rule] = {
    **rules_for(_reshape, *torch_functions("unsqueeze", "squeeze", "reshape", "flatten"), Tensor.view),
    **rules_for(_unbind, *torch_functions("unbind")),
    **rules_for(_index, Tensor.__getitem__),
    **rules_for(_assign, Tensor.__setitem__),
    **rules_for(_flip, *torch_functions("flip")),
    **rules_for(_grey_to_rgb, Tensor.repeat),
    **rules_for(_grey_as_rgb, Tensor.expand),
    **rules_for(_pad, torch.nn.functional.pad),
    **dict.fromkeys((torch.stack, torch.cat, torch.concat), _stack),
}
