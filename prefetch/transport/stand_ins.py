"""Tensors that are on the CPU as far as a script can see, and that tell us what it does with them.

A *watched* tensor is an ordinary one in all but its class. A *deferred* one has its values on a GPU, from where `.to()`
and `.cuda()` take them. Any other use turns either into the ordinary tensor, for good.

A move always gives a copy, as it would from the CPU, so a change to its result does not show in the stand-in.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _torch_private as private
from .._patching import Hook, hook_for_good
from .._stand_ins import METADATA, become, call_on_values, classes_for, without_values
from .stream import Event

_STATE = "_prefetch_state"
_turning = threading.RLock()

_KNOWN = {
    *METADATA,
    *(Tensor.stride, Tensor.is_contiguous, Tensor.get_device, Tensor.storage_offset, Tensor.__hash__),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "grad", "is_mps", "is_xpu")),
}
_CASTS = {Tensor.float: torch.float32, Tensor.half: torch.float16, Tensor.long: torch.int64, Tensor.byte: torch.uint8}


class Watcher(Protocol):
    def moved(self, device: torch.device) -> None: ...

    def read(self) -> None:
        """On the CPU."""

    def holds(self, tensor: Tensor) -> None:
        """A deferred tensor has been made."""


class _State:
    def __init__(self, watcher: Watcher, on_gpu: Tensor | None = None, done: Event | None = None) -> None:
        self.watcher, self.on_gpu, self.done = watcher, on_gpu, done
        self.is_pinned = False
        self.value: Tensor | None = None  # Once it has come back from the GPU.

    def for_current_stream(self) -> Tensor:
        assert self.on_gpu is not None
        stream = torch.cuda.current_stream(self.on_gpu.device)
        stream.wait_event(self.done)  # type: ignore[arg-type]
        self.on_gpu.record_stream(stream)
        return self.on_gpu


class Watched(Tensor):
    """torch.compile traces the first branch of each method, and so takes it for the tensor that it is."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            with private.without_subclass_functions():
                return func(*args, **(kwargs or {}))
        return _call(func, args, kwargs or {})

    # As methods, these four come before any torch function mode, which might take a move apart.
    def to(self, *args: Any, **kwargs: Any) -> Any:
        return Watched.__torch_function__(Tensor.to, (), (self, *args), kwargs)

    def cuda(self, *args: Any, **kwargs: Any) -> Any:
        return Watched.__torch_function__(Tensor.cuda, (), (self, *args), kwargs)

    def pin_memory(self, *args: Any, **kwargs: Any) -> Any:
        return Watched.__torch_function__(Tensor.pin_memory, (), (self, *args), kwargs)

    def is_pinned(self, *args: Any, **kwargs: Any) -> Any:
        return Watched.__torch_function__(Tensor.is_pinned, (), (self, *args), kwargs)

    # These three never reach __torch_function__.
    def as_subclass(self, cls: Any) -> Any:
        return Tensor.as_subclass(real(self), cls.__bases__[-1] if issubclass(cls, Watched) else cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return real(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return real(self).__deepcopy__(memo)


class Deferred(Watched):
    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return call_on_values(func, args, kwargs or {}, Deferred, _downloaded)


def real(value: Any) -> Any:
    """Anything but a stand-in is returned as it is."""
    if not isinstance(value, Watched):
        return value
    with _turning:
        if isinstance(value, Deferred):
            become(value, _downloaded(value))
            del vars(value)[_STATE]
        elif isinstance(value, Watched):
            _unwatch(value).read()
    return value


_WATCHED, _DEFERRED = classes_for(Watched, real), classes_for(Deferred, real)


def watch(tensor: Tensor, watcher: Watcher) -> Tensor:
    """For a tensor on the CPU that nobody else has."""
    vars(tensor)[_STATE] = _State(watcher)
    tensor.__class__ = _WATCHED[type(tensor)]
    return tensor


@functools.cache
def _hook_assignments() -> None:
    """`other.data = tensor` takes its memory without asking its class."""
    hook_for_good(Hook("torch", "Tensor.data", lambda assign, other, tensor: assign(other, real(tensor))))


def deferred(on_gpu: Tensor, done: Event | None, watcher: Watcher) -> Tensor:
    """`done` is the event after which its values are there."""
    _hook_assignments()
    tensor = without_values(_DEFERRED[type(on_gpu)], on_gpu.shape, on_gpu.dtype, on_gpu.stride())
    vars(tensor)[_STATE] = _State(watcher, on_gpu.as_subclass(Tensor), done)
    watcher.holds(tensor)
    return tensor


def watcher_of(tensor: Tensor) -> Any:
    return getattr(vars(tensor).get(_STATE), "watcher", None)


def values_on_gpu(tensor: Tensor) -> Tensor | None:
    return getattr(vars(tensor).get(_STATE), "on_gpu", None)


def bound_for(tensor: Tensor, device: torch.device) -> Tensor:
    """For our own code, which is about to move it. It is left a stand-in only if its values are on the GPU."""
    with _turning:
        if isinstance(tensor, Watched) and not isinstance(tensor, Deferred):
            _unwatch(tensor).moved(device)
    return tensor if values_on_gpu(tensor) is not None else real(tensor)


def _unwatch(tensor: Tensor) -> Watcher:
    tensor.__class__ = type(tensor).__bases__[-1]
    return vars(tensor).pop(_STATE).watcher


def _downloaded(tensor: Tensor) -> Tensor:
    with _turning:
        state = vars(tensor).get(_STATE)
        if state is None:  # Another thread has just turned it real.
            return tensor
        if state.value is None:
            with torch.inference_mode(False):
                source = state.for_current_stream()
                value = torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device="cpu").copy_(
                    source
                )
                state.value, state.on_gpu = value.pin_memory() if state.is_pinned else value, None
            state.watcher.read()
        return state.value


@torch.compiler.disable
def _call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func in _KNOWN:
        with private.without_subclass_functions():
            return func(*args, **kwargs)
    rule = _RULES.get(func)
    with _turning:
        result = rule(func, *args, **kwargs) if rule and args else None
    return call_on_values(func, args, kwargs, Watched, real) if result is None else result


def _gpu_named_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device | None:
    named = args[0] if args else kwargs.get("device", kwargs.get("other"))
    if isinstance(named, Tensor):
        named = named.device
    elif type(named) is int or (named is None and func is Tensor.cuda):
        named = torch.device("cuda" if named is None else f"cuda:{named}")
    elif isinstance(named, str) and named.startswith("cuda"):
        named = torch.device(named)
    if not isinstance(named, torch.device) or named.type != "cuda":
        return None
    return torch.device("cuda", torch.cuda.current_device()) if named.index is None else named


def _values_of(tensor: Tensor) -> Tensor:
    """Where they are, as an ordinary tensor."""
    if isinstance(tensor, Deferred):
        return vars(tensor)[_STATE].for_current_stream()
    with private.without_subclass_functions():
        return tensor.detach()


def _move(func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    state, device = vars(tensor).get(_STATE), _gpu_named_by(func, args, kwargs)
    if state is None or device is None or state.value is not None:
        return None
    state.watcher.moved(device)
    source = _values_of(tensor)
    moved = func(source, *args, **kwargs)
    moved = source.clone() if moved is source else moved
    kind = type(tensor).__bases__[-1]
    return moved if kind is Tensor or func is Tensor.cuda else moved.as_subclass(kind)


def _copy(func: Any, target: Tensor, source: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Into memory of the script's own on the GPU, as CUDA graphs need."""
    state = vars(source).get(_STATE) if isinstance(source, Watched) else None
    if state is None or state.value is not None or not target.is_cuda:
        return None
    state.watcher.moved(target.device)
    return func(target, _values_of(source), *args, **kwargs)


def _is_pinned(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> bool:
    if isinstance(tensor, Deferred):
        return vars(tensor)[_STATE].is_pinned
    return func(_values_of(tensor), *args, **kwargs)


def _pin(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    state = vars(tensor).get(_STATE)
    if state is None or state.value is not None or type(tensor).__bases__[-1] is not Tensor:
        return None
    if tensor.is_pinned():
        return tensor
    if state.on_gpu is None:
        return watch(func(_values_of(tensor), *args, **kwargs), state.watcher)
    pinned = deferred(state.on_gpu, state.done, state.watcher)
    vars(pinned)[_STATE].is_pinned = True
    return pinned


def _unchanged(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For calls that return their input if it is already what they ask for."""
    is_so = tensor.is_contiguous() if func is Tensor.contiguous else tensor.dtype == _CASTS[func]
    return tensor if is_so and not (args or kwargs) and type(tensor).__bases__[-1] is Tensor else None


# Each gives None if the call needs the values on the CPU.
_RULES: dict[Any, Callable[..., Any]] = {
    Tensor.to: _move,
    Tensor.cuda: _move,
    Tensor.copy_: _copy,
    Tensor.is_pinned: _is_pinned,
    Tensor.pin_memory: _pin,
    **dict.fromkeys((Tensor.contiguous, *_CASTS), _unchanged),
}
