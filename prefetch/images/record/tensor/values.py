"""The rules for elementwise arithmetic, casts, copies and calls that do nothing."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._patching import Original
from ...model.recorded import Call, RecordedTensor
from ...ops import convert
from ..recorder import Recorder, Rule
from .calls import has_channels, laid_out, mapped
from .lazy_tensors import lazy_tensor
from .recordings import TensorRecording
from .rules import (
    Result,
    change_in_place,
    fresh,
    in_class_after,
    rules_for,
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
    if isinstance(value, (float, np.float32)):  # torch takes NumPy's as it takes Python's.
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


def _arithmetic(recorder: Recorder, recording: TensorRecording, call: Call) -> Result:
    return fresh(recorder, recording, _elementwise(recorder, recording.recorded, call), call)


def _arithmetic_in_place(recorder: Recorder, recording: TensorRecording, call: Call) -> Result:
    return change_in_place(recorder, recording, _elementwise(recorder, recording.recorded, call), call)


def _cast(recorder: Recorder, recording: TensorRecording, call: Call) -> Result:
    name, recorded = call.function.__name__, recording.recorded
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
        return fresh(recorder, recording, recorded, call)
    if name == "clone":
        return lazy_tensor(in_class_after(recorded, call), recording.names)
    # Whether a change of layout copies depends on strides that we do not know.
    return same(recording, call) if layout == torch.preserve_format else viewed(recording, recorded, call)


def _detach(recorder: Recorder, recording: TensorRecording, call: Call) -> Result:
    return viewed(recording, recording.recorded, call)


def _without_grad(recorder: Recorder, recording: TensorRecording, call: Call) -> Result:
    return recording if call.args == (False,) or call.kwargs == {"requires_grad": False} else None


def _like(recorder: Recorder, recording: TensorRecording, call: Call) -> Result:
    return call(torch.empty(0, dtype=recording.recorded.dtype, device="cpu"))


RULES: dict[Original, Rule] = {
    **rules_for(
        _arithmetic, *torch_functions(*_ARITHMETIC, *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")))
    ),
    **rules_for(
        _arithmetic_in_place,
        *torch_functions(*(f"{name}_" for name in _ARITHMETIC), *(f"__i{name}__" for name in _OPERATORS)),
    ),
    **rules_for(_cast, Tensor.to, Tensor.type, Tensor.cpu, Tensor.contiguous, *torch_functions("clone", *_CASTS)),
    **rules_for(_detach, *torch_functions("detach")),
    **rules_for(_without_grad, Tensor.requires_grad_),
    **rules_for(_like, *torch_functions("new_zeros", "new_ones", "new_full", "new_empty")),
}
