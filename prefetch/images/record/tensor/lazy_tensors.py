"""Tensors whose values are not computed yet: an image, a mask, a clip, or a stack of those.

A lazy tensor knows its shape and dtype, and records the operations that have a rule. For anything else it is computed,
and turns into the real tensor, so it can make a loader slower but never wrong.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .... import _torch_private as private
from ...._stand_ins import CPU, METADATA, become, call_on_values, classes_for, without_values
from ...explain.notes import Names
from ...model import ledger
from ...model.recorded import Call, RecordedImage, RecordedTensor, WholeBatch
from ...run import costs
from ..pillow.lazy_images import ImageRecording, image_recording
from ..recorder import Recorder, active
from .recordings import TensorRecording

_RECORDING = "_prefetch_recording"
_turning = threading.Lock()
_turned = [0]  # How many lazy tensors have turned real.


def _known(name: str, of_recorded: Callable[[RecordedTensor], Any]) -> property:
    """Quicker than the way through __torch_function__, which torchvision's classes would skip."""

    def get(self: LazyTensor) -> Any:
        recording = self.__dict__.get(_RECORDING)
        if recording is not None and recording.value is None:
            return of_recorded(recording.recorded)
        return getattr(self.real_tensor(), name)

    return property(get)


class LazyTensor(torch.Tensor):
    """The base of the lazy tensors' classes, of which there is one for each real class."""

    shape = _known("shape", lambda recorded: torch.Size(recorded.shape))  # type: ignore[assignment]
    ndim = _known("ndim", lambda recorded: len(recorded.shape))  # type: ignore[assignment]
    dtype = _known("dtype", lambda recorded: recorded.dtype)  # type: ignore[assignment]
    device = _known("device", lambda recorded: CPU)  # type: ignore[assignment]

    def recorded_tensor(self) -> RecordedTensor | None:
        """What it stands for, or None if it has been computed."""
        recording = tensor_recording(self)
        return None if recording is None else recording.recorded._replace(names=recording.names)

    def real_tensor(self) -> torch.Tensor:
        return _computed(self, "")

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in METADATA and args and tensor_recording(args[0]) is not None:
            with private.without_subclass_functions():
                return func(*args, **kwargs)
        recorder = active.value
        if recorder is not None and args and (rule := recorder.settings.tensor_rules.get(func)):
            turned = _turned[0]
            result = rule(recorder, func, args, kwargs)
            if result is not None:
                return None if func is torch.Tensor.__setitem__ else result
            if _turned[0] != turned:  # The rule made a kept lazy tensor real, and its class may have a say in the call.
                return func(*args, **kwargs)
        return _call_on_pixels(func, args, kwargs, _turned_real)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _call_on_pixels(func, args, kwargs or {}, _computed)

    # These three never reach __torch_function__.
    @torch.compiler.disable
    def as_subclass(self, cls: Any) -> Any:
        recording, kind = tensor_recording(self), _REAL_CLASSES.get(cls, cls)
        if recording is None or kind not in _CLASSES or active.value is None:
            return torch.Tensor.as_subclass(_turned_real(self, "as_subclass"), kind)
        return view_of(recording, recording.recorded._replace(kind=kind), Call(torch.Tensor.as_subclass, (kind,), {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _turned_real(self, "pickle").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return _turned_real(self, "deepcopy").__deepcopy__(memo)


_CLASSES = classes_for(LazyTensor, lambda value: real(value, "a constructor"), __name__)
_REAL_CLASSES: dict[type, Any] = {lazy: kind for kind, lazy in _CLASSES.items()}


def _computed(tensor: torch.Tensor, operation: str) -> torch.Tensor:
    recording = tensor.__dict__.get(_RECORDING)
    if recording is None:
        # Another thread has just turned it real, or real pixels were given a lazy tensor's class.
        with private.without_subclass_functions(), private.without_subclass_dispatch():
            return torch.Tensor.as_subclass(tensor, _REAL_CLASSES[type(tensor)])
    if recording.value is None and operation and active.value is not None and active.value.records:
        names = tuple(name for member in recording.sharers() for name in member.names)
        active.value.notes.pixels_read(names, operation, of_tensor=True)
    return recording.real_value()


def _turned_real(tensor: torch.Tensor, operation: str) -> torch.Tensor:
    """The same object, as an ordinary tensor."""
    ledger.spend(costs.COMPUTING_ONE)
    value = _computed(tensor, operation)
    if getattr(tensor.__dict__.get(_RECORDING), "shares_value", False):
        return value  # Two objects cannot both become one, so they go on standing in for it.
    with _turning:
        if isinstance(tensor, LazyTensor):
            become(tensor, value)
            tensor.__dict__.pop(_RECORDING, None)
            _turned[0] += 1
    return tensor


def real(value: Any, operation: str = "") -> Any:
    """Anything but a lazy tensor is returned as it is."""
    return _turned_real(value, operation) if isinstance(value, LazyTensor) else value


def _call_on_pixels(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], make: Callable[[torch.Tensor, str], torch.Tensor]
) -> Any:
    operation = getattr(func, "__name__", "")
    if operation in ("__get__", "__set__"):
        operation = getattr(func.__self__, "__name__", operation)
    return call_on_values(func, args, kwargs, LazyTensor, lambda tensor: make(tensor, operation or "a torch function"))


def tensor_recording(tensor: Any) -> TensorRecording | None:
    """The recording of a lazy tensor that nobody has computed, and so nobody has changed."""
    recording = tensor.__dict__.get(_RECORDING) if isinstance(tensor, LazyTensor) else None
    return recording if recording is not None and recording.value is None else None


def live_tensor_recording(recorder: Recorder, tensor: Any) -> TensorRecording | None:
    """The recording of a lazy tensor that should stay one."""
    recording = tensor_recording(tensor)
    if recording is not None and recorder.is_kept(recording):
        real(tensor)
        return None
    return recording


def lazy_tensor(recorded: RecordedTensor, names: Names | None = None) -> LazyTensor:
    ledger.spend(costs.MAKING_A_LAZY_TENSOR)
    recording = TensorRecording(recorded, recorded.names if names is None else names)
    tensor = without_values(_CLASSES[recorded.kind], recorded.shape, recorded.dtype)
    tensor.__dict__[_RECORDING] = recording
    if active.value is not None and not isinstance(recorded.rows, WholeBatch):
        active.value.living.add(recording, recorded.images)
    return tensor


def view_of(parent: TensorRecording, recorded: RecordedTensor, call: Call, names: Names | None = None) -> LazyTensor:
    """The result of a call that may return its input's own memory."""
    tensor = lazy_tensor(recorded, parent.names if names is None else names)
    tensor.__dict__[_RECORDING].join(parent, call)
    return tensor


def lazy_tensor_for(
    recorded: RecordedImage, names: Names = (), *, shape: tuple[int, ...] | None = None, kind: type = torch.Tensor
) -> LazyTensor:
    """For one image in tensor form. `shape` may drop or add dimensions of length one."""
    shape = shape or recorded.shape
    return lazy_tensor(RecordedTensor(shape, recorded.levels.dtype, [recorded], kind=kind), (*recorded.names, *names))


def recorded_of(image: Any) -> RecordedImage | None:
    """The recorded image behind a lazy PIL image, or a lazy tensor of one image."""
    recording = tensor_recording(image) or image_recording(image)
    if type(recording) is ImageRecording or (type(recording) is TensorRecording and len(image.shape) <= 3):
        images = recording.images()
        return images[0]._replace(names=recording.names) if len(images) == 1 else None
    return None
