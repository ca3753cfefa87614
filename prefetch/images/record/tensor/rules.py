"""How a torch function gets a rule, by which a lazy tensor records it. A rule gives None if it needs the pixels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...._patching import Original
from ..._private import arithmetic_keeps_tv_class
from ...model.recorded import Call, Lowering, RecordedTensor, TooInexact, Unsupported
from ..recorder import Recorder, Rule
from .lazy_tensors import lazy_tensor, live_tensor_recording, view_of
from .recordings import TensorRecording

Arguments = Sequence[Any]
Named = dict[str, Any]
# A recording stands for its own tensor, as a call in place returns it.
Result = Tensor | tuple[Tensor, ...] | TensorRecording | None
# (recorder, the first argument's recording, the call without that argument) -> the result, or None.
Method = Callable[[Recorder, TensorRecording, Call], Result]

# On torchvision's tensor classes, any other function gives a plain tensor.
_KEEP_THE_CLASS = (Tensor.clone, Tensor.to, Tensor.detach, Tensor.requires_grad_)


def torch_functions(*names: str) -> list[Original]:
    return [getattr(owner, name) for name in names for owner in (Tensor, torch) if callable(getattr(owner, name, None))]


def rules_for(method: Method, *functions: Original) -> dict[Original, Rule]:
    """For functions whose first argument is the lazy tensor."""

    def rule(recorder: Recorder, function: Original, args: Arguments, kwargs: Named) -> Any:
        recording = live_tensor_recording(recorder, args[0])
        if recording is None or "out" in kwargs:
            return None
        try:
            if recording.recorded.kind is not Tensor and arithmetic_keeps_tv_class():
                return None
            result = method(recorder, recording, Call(function, tuple(args[1:]), kwargs))
        except TooInexact as error:
            recorder.notes.refuse(recording.names, function.__name__.strip("_"), error)
            recording.real_value()  # Now, so that the call is not also blamed for reading the pixels.
            return None
        except (Unsupported, TypeError, NotImplementedError):
            return None
        return args[0] if result is recording else result

    return dict.fromkeys(functions, rule)


def in_class_after(recorded: RecordedTensor, call: Call) -> RecordedTensor:
    return recorded if recorded.kind is Tensor or call.function in _KEEP_THE_CLASS else recorded._replace(kind=Tensor)


def viewed(recording: TensorRecording, recorded: RecordedTensor, call: Call) -> Tensor:
    return view_of(recording, in_class_after(recorded, call), call)


def same(recording: TensorRecording, call: Call) -> Result:
    """The result of a call that returns its input."""
    if in_class_after(recording.recorded, call) is recording.recorded:
        return recording
    return view_of(recording, recording.recorded._replace(kind=Tensor), Call(Tensor.as_subclass, (Tensor,), {}))


def fresh(recorder: Recorder, recording: TensorRecording, recorded: RecordedTensor, call: Call) -> Tensor:
    return lazy_tensor(
        in_class_after(recorded, call), recorder.notes.named(recording.names, call.function.__name__.strip("_"))
    )


def change_in_place(recorder: Recorder, recording: TensorRecording, recorded: RecordedTensor, call: Call) -> Result:
    if (
        recorded.dtype != recording.recorded.dtype
        or recorded.shape != recording.recorded.shape
        or not recording.stop_sharing()
    ):
        return None
    recording.recorded, recording.names = (
        recorded,
        recorder.notes.named(recording.names, call.function.__name__.strip("_")),
    )
    recorder.living.add(recording, recorded.images)
    return same(recording, call)


def with_arguments(lowering: Lowering, *args: Any) -> Lowering:
    """For a call whose own arguments are not the lowering's."""
    return lambda recorded, *_, **__: lowering(recorded, *args)
