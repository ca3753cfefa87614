"""How a torch function gets a rule, by which a stand-in records it. A rule gives None if it needs the pixels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._private import arithmetic_keeps_tv_class
from ..recorded import Call, RecordedTensor, TooInexact, Unsupported
from .recorder import Lowering, Recorder
from .stand_ins import RULES, TensorHandle, deferred, lazy_handle, view_of

Arguments = Sequence[Any]
Named = dict[str, Any]
# (recorder, the first argument's handle, the call without that argument) -> the result, or None.
Method = Callable[[Recorder, TensorHandle, Call], Any]

# On torchvision's tensor classes, any other function gives a plain tensor.
_KEEP_THE_CLASS = (Tensor.clone, Tensor.to, Tensor.detach, Tensor.requires_grad_)


def torch_functions(*names: str) -> list[Any]:
    return [getattr(owner, name) for name in names for owner in (Tensor, torch) if callable(getattr(owner, name, None))]


def rule_for(*functions: Any) -> Callable[[Method], Method]:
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
            except TooInexact as error:
                recorder.refuse(handle.names, function.__name__.strip("_"), error)
                handle.compute()  # Now, so that the call is not also blamed for reading the pixels.
                return None
            except (Unsupported, TypeError, NotImplementedError):
                return None
            return args[0] if result is handle else result

        RULES.update(dict.fromkeys(functions, rule))
        return method

    return register


def in_class_after(recorded: RecordedTensor, call: Call) -> RecordedTensor:
    return recorded if recorded.kind is Tensor or call.function in _KEEP_THE_CLASS else recorded._replace(kind=Tensor)


def viewed(handle: TensorHandle, recorded: RecordedTensor, call: Call) -> Tensor:
    return view_of(handle, in_class_after(recorded, call), call)


def same(handle: TensorHandle, call: Call) -> Any:
    """The result of a call that returns its input."""
    if in_class_after(handle.recorded, call) is handle.recorded:
        return handle
    return view_of(handle, handle.recorded._replace(kind=Tensor), Call(Tensor.as_subclass, (Tensor,), {}))


def fresh(recorder: Recorder, handle: TensorHandle, recorded: RecordedTensor, call: Call) -> Tensor:
    return deferred(in_class_after(recorded, call), recorder.named(handle.names, call.function.__name__.strip("_")))


def change_in_place(recorder: Recorder, handle: TensorHandle, recorded: RecordedTensor, call: Call) -> Any:
    if recorded.dtype != handle.recorded.dtype or recorded.shape != handle.recorded.shape or not handle.leave_family():
        return None
    handle.recorded, handle.names = recorded, recorder.named(handle.names, call.function.__name__.strip("_"))
    return same(handle, call)


def with_arguments(lowering: Lowering, *args: Any) -> Lowering:
    """For a call whose own arguments are not the lowering's."""
    return lambda recorded, *_, **__: lowering(recorded, *args)
