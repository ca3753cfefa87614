"""The torch functions that a stand-in records. A rule gives None for a call that needs the pixels."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._private import arithmetic_keeps_tv_class
from ..ops import convert, erase, geometry
from ..recorded import Call, RecordedImage, RecordedTensor, Unsupported
from .recorder import Lowering, Recorder, frozen
from .stand_ins import RULES, Deferred, TensorHandle, deferred, handle_of, lazy_handle, view_of
from .tensor_calls import has_channels, is_plain, mapped, size_of, stack

Arguments = Sequence[Any]
Named = dict[str, Any]
# (recorder, the first argument's handle, the call without that argument) -> the result, or None.
Method = Callable[[Recorder, TensorHandle, Call], Any]

# IEEE 754 fixes these to the bit, so on a table of 256 levels they give what they would give on the image.
_ARITHMETIC = (
    *("add", "sub", "subtract", "rsub", "mul", "multiply", "div", "divide", "true_divide", "neg", "negative", "abs"),
    *("clamp", "clamp_min", "clamp_max", "clip", "round", "floor", "ceil", "trunc", "square"),
    *("eq", "ne", "gt", "ge", "lt", "le"),
)
_OPERATORS = ("add", "sub", "mul", "truediv", "div", "floordiv", "neg", "abs", "eq", "ne", "gt", "ge", "lt", "le")
_CASTS = {
    **{"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16, "double": torch.float64},
    **{"byte": torch.uint8, "short": torch.int16, "int": torch.int32, "long": torch.int64, "bool": torch.bool},
}
_TYPES: dict[Any, torch.dtype] = {
    **{torch.FloatTensor: torch.float32, torch.HalfTensor: torch.float16},
    **{torch.ByteTensor: torch.uint8, torch.LongTensor: torch.int64},
}
# On torchvision's tensor classes, any other function gives a plain tensor.
_KEEP_THE_CLASS = (Tensor.clone, Tensor.to, Tensor.detach, Tensor.requires_grad_)


def _functions(*names: str) -> list[Any]:
    return [getattr(owner, name) for name in names for owner in (Tensor, torch) if callable(getattr(owner, name, None))]


def _rule(*functions: Any) -> Callable[[Method], Method]:
    """Registers a rule for functions whose first argument is the stand-in."""

    def register(method: Method) -> Method:
        def rule(recorder: Recorder, function: Any, args: Arguments, kwargs: Named) -> Any:
            handle = lazy_handle(recorder, args[0])
            if handle is None or not isinstance(handle.recorded.rows, list) or "out" in kwargs:
                return None
            try:
                if handle.recorded.kind is not Tensor and arithmetic_keeps_tv_class():
                    return None
                result = method(recorder, handle, Call(function, tuple(args[1:]), kwargs))
            except (Unsupported, TypeError, NotImplementedError):
                return None
            return args[0] if result is handle else result

        RULES.update(dict.fromkeys(functions, rule))
        return method

    return register


def _in_class_after(recorded: RecordedTensor, call: Call) -> RecordedTensor:
    return recorded if recorded.kind is Tensor or call.function in _KEEP_THE_CLASS else recorded._replace(kind=Tensor)


def _view(handle: TensorHandle, recorded: RecordedTensor, call: Call) -> Tensor:
    return view_of(handle, _in_class_after(recorded, call), call)


def _same(handle: TensorHandle, call: Call) -> Any:
    """The result of a call that returns its input."""
    if _in_class_after(handle.recorded, call) is handle.recorded:
        return handle
    return view_of(handle, handle.recorded._replace(kind=Tensor), Call(Tensor.as_subclass, (Tensor,), {}))


def _fresh(recorder: Recorder, handle: TensorHandle, recorded: RecordedTensor, call: Call) -> Tensor:
    return deferred(_in_class_after(recorded, call), recorder.named(handle.names, call.function.__name__.strip("_")))


def _change_in_place(recorder: Recorder, handle: TensorHandle, recorded: RecordedTensor, call: Call) -> Any:
    if recorded.dtype != handle.recorded.dtype or recorded.shape != handle.recorded.shape or not handle.leave_family():
        return None
    handle.recorded, handle.names = recorded, recorder.named(handle.names, call.function.__name__.strip("_"))
    return _same(handle, call)


def _lowering(lowering: Lowering, *args: Any) -> Lowering:
    """For a call whose own arguments are not the lowering's."""
    return lambda recorded, *_, **__: lowering(recorded, *args)


# Arithmetic.


def _constant(value: Any, recorded: RecordedTensor) -> tuple[Any, Hashable]:
    """A number, or one a channel, as an operand for one image and as a key."""
    if value is None or type(value) in (int, float, bool, str):
        return value, repr(value)  # Which tells 1 from 1.0, and 0.0 from -0.0.
    if isinstance(value, float):  # NumPy's.
        return _constant(float(value), recorded)
    if type(value) is not Tensor or not value.is_cpu or value.requires_grad or value.ndim > len(recorded.shape):
        raise TypeError("not a constant")
    count = value.numel()
    if count != 1 and not (has_channels(recorded) and value.shape[-3:] == (count, 1, 1) == (recorded.shape[-3], 1, 1)):
        raise TypeError("not a constant")
    return value.reshape(value.shape[-3:]).clone(), (value.dtype, value.ndim > 0, repr(value.flatten().tolist()))


def _elementwise(recorder: Recorder, recorded: RecordedTensor, call: Call) -> RecordedTensor:
    if "alpha" in call.kwargs or (len(call.args) > 1 and "cl" not in call.function.__name__):
        raise TypeError("a fused multiply and add rounds differently at the end of a row")
    args = [_constant(value, recorded) for value in call.args]
    kwargs = {name: _constant(value, recorded) for name, value in call.kwargs.items()}
    key = (call.function, torch.get_default_dtype(), *(k for _, k in args), *((n, k) for n, (_, k) in kwargs.items()))
    call = Call(call.function, tuple(value for value, _ in args), {name: value for name, (value, _) in kwargs.items()})
    return mapped(recorder, recorded, _lowering(convert.elementwise, key, call), call)


@_rule(*_functions(*_ARITHMETIC, *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r"))))
def _arithmetic(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    return _fresh(recorder, handle, _elementwise(recorder, handle.recorded, call), call)


@_rule(*_functions(*(f"{name}_" for name in _ARITHMETIC), *(f"__i{name}__" for name in _OPERATORS)))
def _arithmetic_in_place(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    return _change_in_place(recorder, handle, _elementwise(recorder, handle.recorded, call), call)


# Casts, copies and calls that do nothing.


@_rule(Tensor.to, Tensor.type, Tensor.cpu, Tensor.contiguous, *_functions("clone", *_CASTS))
def _cast(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    name, recorded = call.function.__name__, handle.recorded
    dtype, layout = _CASTS.get(name), torch.contiguous_format if name == "contiguous" else torch.preserve_format
    for keyword, value in (*((None, value) for value in call.args), *call.kwargs.items()):
        if isinstance(value, torch.dtype) or (isinstance(value, type) and value in _TYPES):
            dtype = _TYPES.get(value, value)
        elif isinstance(value, torch.memory_format):
            layout = value
        elif not (
            keyword == "non_blocking" or value is None or (type(value) in (str, torch.device) and str(value) == "cpu")
        ):
            return None
    if (name == "type" and dtype is None) or (layout == torch.channels_last and len(recorded.shape) != 4):
        return None
    if layout == torch.channels_last_3d or (layout == torch.channels_last and not has_channels(recorded)):
        return None
    is_cast = dtype is not None and dtype != recorded.dtype
    if is_cast:
        cast = Call(Tensor.to, (dtype,), {})
        recorded = mapped(recorder, recorded, _lowering(convert.elementwise, (Tensor.to, dtype), cast), cast)
    if layout != torch.preserve_format and recorded.channels_last != (layout == torch.channels_last):
        if name == "to" and not is_cast and recorded.shape[1] == 1:
            return None  # With one channel, torch cannot tell the layouts apart.
        recorded = recorded._replace(channels_last=layout == torch.channels_last)
    if is_cast:
        return _fresh(recorder, handle, recorded, call)
    if name == "clone":
        return deferred(_in_class_after(recorded, call), handle.names)
    # Whether a change of layout copies depends on strides that we do not know.
    return _same(handle, call) if layout == torch.preserve_format else _view(handle, recorded, call)


@_rule(*_functions("detach"))
def _detach(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    return _view(handle, handle.recorded, call)


@_rule(Tensor.requires_grad_)
def _without_grad(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    return handle if call.args == (False,) or call.kwargs == {"requires_grad": False} else None


@_rule(*_functions("new_zeros", "new_ones", "new_full", "new_empty"))
def _like(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    return call(torch.empty(0, dtype=handle.recorded.dtype, device="cpu"))


# Views that keep each image whole.


def _shapes_only(recorded: RecordedTensor, call: Call) -> Any:
    try:
        return call(torch.empty(recorded.shape, dtype=recorded.dtype, device="meta"))
    except (RuntimeError, IndexError, ValueError) as error:
        raise TypeError("the real call will say what is wrong") from error


@_rule(*_functions("unsqueeze", "squeeze", "reshape", "flatten"), Tensor.view)
def _reshape(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    recorded, size = handle.recorded, size_of(handle.recorded.rows[0])
    if call.args == (0,) and call.function.__name__ == "unsqueeze":
        shape = (1, *recorded.shape)
    else:
        result = _shapes_only(recorded, call)
        shape = tuple(result.shape) if result.dtype == recorded.dtype else ()
    kept = 2 if size[0] == 1 else 3
    if shape[-kept:] != size[-kept:] or recorded.channels_last or recorded.mixes:
        return None
    return _view(handle, recorded._replace(shape=shape), call._replace(args=frozen(call.args)))


def _rows(recorded: RecordedTensor, index: int | slice) -> RecordedTensor:
    """Along the first dimension, which must count whole images."""
    shape, count = recorded.shape, len(recorded.rows)
    chosen = range(shape[0])[index] if isinstance(index, slice) or -shape[0] <= index < shape[0] else range(0)
    if len(shape) < 3 or count % shape[0] or recorded.channels_last or recorded.mixes:
        raise TypeError("not whole images")
    each = count // shape[0]
    places, shape = ([chosen], shape[1:]) if isinstance(chosen, int) else (chosen, (len(chosen), *shape[1:]))
    rows = [row for place in places for row in recorded.rows[place * each : (place + 1) * each]]
    if not any(isinstance(row, RecordedImage) for row in rows):
        raise TypeError("nothing to record")
    return recorded._replace(shape=shape, rows=rows)


@_rule(*_functions("unbind"))
def _unbind(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    if call.args not in ((), (0,)) or call.kwargs not in ({}, {"dim": 0}):
        return None
    parts = [_rows(handle.recorded, index) for index in range(handle.recorded.shape[0])]
    return tuple(_view(handle, part, Call(Tensor.__getitem__, (index,), {})) for index, part in enumerate(parts))


def _box(recorded: RecordedTensor, index: Any) -> tuple[int, int, int, int]:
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


def _slices(top: int, left: int, height: int, width: int) -> tuple[Any, ...]:
    return ..., slice(top, top + height), slice(left, left + width)


@_rule(Tensor.__getitem__)
def _index(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    (index,), recorded = call.args, handle.recorded
    if index is None or (type(index) is tuple and len(index) == 2 and index[0] is None and index[1] is Ellipsis):
        return _reshape(recorder, handle, Call(Tensor.unsqueeze, (0,), {}))
    if type(index) is int:
        return _view(handle, _rows(recorded, index), call)
    if type(index) is slice and index.step in (None, 1) and len(recorded.shape) > 3:
        chosen = range(recorded.shape[0])[index]
        return _view(handle, _rows(recorded, index), call._replace(args=(slice(chosen.start, chosen.stop),)))
    box = _box(recorded, index)
    call = call._replace(args=(_slices(*box),))
    return _view(handle, mapped(recorder, recorded, _lowering(geometry.crop, *box), call), call)


# Work on pixels that people write in torch.


def _assigned(image: Tensor, index: Any, values: Tensor) -> Tensor:
    image[index] = values
    return image


@_rule(Tensor.__setitem__)
def _assign(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    (index, values), recorded = call.args, handle.recorded
    box = _box(recorded, index)
    if type(values) in (int, float) and (recorded.dtype.is_floating_point or 0 <= values <= 255):
        values = torch.full((1, 1, 1), values, dtype=recorded.dtype, device="cpu")
    if type(values) is not Tensor or values.ndim > min(len(recorded.shape), 3) or values.requires_grad:
        return None
    if not values.is_cpu or (values.ndim == 3 and len(values) > 1 and not has_channels(recorded)):
        return None
    values = values.reshape((1,) * (3 - values.ndim) + values.shape).to(recorded.dtype, copy=True)
    erased = mapped(
        recorder, recorded, _lowering(erase.erase, *box, values), Call(_assigned, (_slices(*box), values), {})
    )
    return _change_in_place(recorder, handle, erased, call)


@_rule(*_functions("flip"))
def _flip(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    dims, recorded = call.args or tuple(call.kwargs.values()), handle.recorded
    dims = dims[0] if len(dims) == 1 and isinstance(dims[0], (list, tuple)) else dims
    sides = [dim - len(recorded.shape) if dim >= 0 else dim for dim in dims]
    if sorted(sides) not in ([-1], [-2], [-2, -1]):
        return None
    for side in sides:
        lowering = geometry.hflip if side == -1 else geometry.vflip
        recorded = mapped(recorder, recorded, _lowering(lowering), Call(Tensor.flip, (side,), {}))
    return _fresh(recorder, handle, recorded, call)


@_rule(Tensor.repeat)
def _grey_to_rgb(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    recorded = handle.recorded
    times = tuple(call.args[0]) if len(call.args) == 1 and isinstance(call.args[0], (list, tuple)) else call.args
    if times != (1,) * (len(recorded.shape) - 3) + (3, 1, 1) or not has_channels(recorded) or recorded.shape[-3] != 1:
        return None
    repeated = mapped(recorder, recorded, _lowering(convert.grayscale_to_rgb), Call(Tensor.repeat, (3, 1, 1), {}))
    return _fresh(recorder, handle, repeated, call)


@_rule(Tensor.expand)
def _grey_as_rgb(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    recorded = handle.recorded
    if (
        len(recorded.shape) != 3
        or recorded.shape[0] != 1
        or _shapes_only(recorded, call).shape != (3, *recorded.shape[1:])
    ):
        return None
    call = Call(Tensor.expand, (3, -1, -1), {})
    return _view(handle, mapped(recorder, recorded, _lowering(convert.grayscale_to_rgb), call), call)


def _pad_sides(pad: Sequence[int], mode: str = "constant", value: float | None = None) -> tuple[Any, ...]:
    if mode != "constant" or len(pad) not in (2, 4, 6) or any(pad[4:]) or min(pad) < 0:
        raise TypeError("not a constant border")
    return *(int(side) for side in (*pad, 0, 0)[:4]), value or 0


@_rule(torch.nn.functional.pad)
def _pad(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    left, right, top, bottom, value = _pad_sides(*call.args, **call.kwargs)
    call = Call(call.function, ((left, right, top, bottom),), {"value": value})
    lowering = _lowering(geometry.pad_with_value, left, top, right, bottom, value)
    return _fresh(recorder, handle, mapped(recorder, handle.recorded, lowering, call), call)


def _stack(recorder: Recorder, function: Any, args: Arguments, kwargs: Named) -> Any:
    tensors = args[0]
    if tuple(args[1:]) not in ((), (0,)) or kwargs not in ({}, {"dim": 0}) or isinstance(tensors, Deferred):
        return None
    handles = list(filter(None, map(handle_of, tensors)))
    if not all(map(is_plain, handles)):
        return None
    return stack(recorder, tensors, join=function is not torch.stack)


RULES.update(dict.fromkeys((torch.stack, torch.cat, torch.concat), _stack))
