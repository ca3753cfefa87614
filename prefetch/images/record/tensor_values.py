"""The rules for elementwise arithmetic, casts, copies and calls that do nothing."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..ops import convert
from ..recorded import Call, RecordedTensor
from .recorder import Recorder
from .stand_ins import TensorHandle, deferred
from .tensor_calls import has_channels, laid_out, mapped
from .tensor_rules import (
    change_in_place,
    fresh,
    in_class_after,
    rule_for,
    same,
    torch_functions,
    viewed,
    with_arguments,
)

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
    return mapped(recorder, recorded, with_arguments(convert.elementwise, key, call), call)


@rule_for(*torch_functions(*_ARITHMETIC, *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r"))))
def _arithmetic(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    return fresh(recorder, handle, _elementwise(recorder, handle.recorded, call), call)


@rule_for(*torch_functions(*(f"{name}_" for name in _ARITHMETIC), *(f"__i{name}__" for name in _OPERATORS)))
def _arithmetic_in_place(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    return change_in_place(recorder, handle, _elementwise(recorder, handle.recorded, call), call)


@rule_for(Tensor.to, Tensor.type, Tensor.cpu, Tensor.contiguous, *torch_functions("clone", *_CASTS))
def _cast(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    name, recorded = call.function.__name__, handle.recorded
    dtype, layout = _CASTS.get(name), torch.contiguous_format if name == "contiguous" else torch.preserve_format
    for keyword, value in (*((None, value) for value in call.args), *call.kwargs.items()):
        if isinstance(value, torch.dtype) or (isinstance(value, type) and value in _TYPES):
            dtype = value if isinstance(value, torch.dtype) else _TYPES[value]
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
        recorded = mapped(recorder, recorded, with_arguments(convert.elementwise, (Tensor.to, dtype), cast), cast)
    if layout != torch.preserve_format and recorded.channels_last != (layout == torch.channels_last):
        if name == "to" and not is_cast and recorded.shape[1] == 1:
            return None  # With one channel, torch cannot tell the layouts apart.
        recorded = recorded._replace(channels_last=layout == torch.channels_last)
    if layout == torch.contiguous_format or name == "clone":
        recorded = laid_out(recorded, Tensor.contiguous if layout == torch.contiguous_format else Tensor.clone)
    if is_cast:
        return fresh(recorder, handle, recorded, call)
    if name == "clone":
        return deferred(in_class_after(recorded, call), handle.names)
    # Whether a change of layout copies depends on strides that we do not know.
    return same(handle, call) if layout == torch.preserve_format else viewed(handle, recorded, call)


@rule_for(*torch_functions("detach"))
def _detach(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    return viewed(handle, handle.recorded, call)


@rule_for(Tensor.requires_grad_)
def _without_grad(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    return handle if call.args == (False,) or call.kwargs == {"requires_grad": False} else None


@rule_for(*torch_functions("new_zeros", "new_ones", "new_full", "new_empty"))
def _like(recorder: Recorder, handle: TensorHandle, call: Call) -> Any:
    return call(torch.empty(0, dtype=handle.recorded.dtype, device="cpu"))
