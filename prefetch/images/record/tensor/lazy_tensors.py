"""Tensors whose values are not computed yet: an image, a mask, a clip, or a stack of those.

A lazy tensor knows its shape and dtype, and records the operations that have a rule. For anything else it is computed,
and turns into the real tensor, so it can make a loader slower but never wrong.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torchvision import tv_tensors

from .... import _torch_private as private
from ...explain.notes import Names
from ...model import ledger
from ...model.recorded import Call, RecordedImage, RecordedTensor, WholeBatch
from ...run import costs
from ..pillow.lazy_images import ImageRecording, image_recording
from ..recorder import Recorder, active
from .recordings import TensorRecording

_RECORDING = "_prefetch_recording"
_CPU = torch.device("cpu")
_turning = threading.Lock()
_turned = [0]  # How many lazy tensors have turned real.

_METADATA = {
    *(getattr(torch.Tensor, name) for name in ("dim", "size", "numel", "nelement", "element_size", "__len__")),
    *(torch.Tensor.is_floating_point, torch.is_floating_point, torch.Tensor.is_complex, torch.numel),
    *(
        getattr(torch.Tensor, name).__get__
        for name in (
            *("layout", "requires_grad", "grad_fn", "is_leaf", "itemsize", "nbytes", "is_cpu", "is_cuda"),
            *("is_meta", "is_mkldnn", "is_nested", "is_quantized", "is_sparse"),
        )
    ),
}


class _LikeTheRealClass(type(torch.Tensor)):  # type: ignore[misc]
    """torchvision looks `fill=` and `dtype=` up by an input's exact class, and so may the user's code."""

    def __hash__(cls) -> int:
        return hash(cls.__bases__[-1])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[-1]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[-1](*(real(value, "a constructor") for value in args), **kwargs)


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
    device = _known("device", lambda recorded: _CPU)  # type: ignore[assignment]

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
        if func in _METADATA and args and tensor_recording(args[0]) is not None:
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


def _class_for(kind: type) -> type[LazyTensor]:
    # tv_tensors.wrap(pixels, like=lazy) calls `wrap`, or as_subclass in older versions.
    def wrap(tensor: torch.Tensor, like: Any, **kwargs: Any) -> Any:
        return tensor.as_subclass(kind)

    return _LikeTheRealClass(kind.__name__, (LazyTensor, kind), {"wrap": staticmethod(wrap), "__module__": __name__})


_CLASSES = {kind: _class_for(kind) for kind in (torch.Tensor, tv_tensors.Image, tv_tensors.Video, tv_tensors.Mask)}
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
    with _turning, private.without_subclass_functions():
        if isinstance(tensor, LazyTensor):
            private.swap_tensor_impl(tensor, value.detach())
            tensor.__class__ = _REAL_CLASSES[type(tensor)]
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
    found = []

    def pixels(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return make(tensor, operation or "a torch function")

    args, kwargs = private.tree_map_only(LazyTensor, pixels, (args, kwargs))
    if found:
        return func(*args, **kwargs)
    # A lazy tensor inside a container that the walk above does not know is caught again at dispatch.
    with private.without_subclass_functions():
        return func(*args, **kwargs)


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
    tensor = private.tensor_without_data(_CLASSES[recorded.kind], recorded.shape, dtype=recorded.dtype, device=_CPU)
    private.refuse_data_pointer(tensor)  # C++ code that we cannot catch then raises, and does not crash.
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
