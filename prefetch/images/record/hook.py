"""Catches the calls through which a dataset reaches torchvision, while our fetcher runs and only then.

Real code hides its Compose in preset classes and closures, so replacing `dataset.transform` would
find too few. The user's own objects are never changed, and other threads see the stock behaviour.
"""

from __future__ import annotations

import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.datasets import folder
from torchvision.transforms import v2
from torchvision.transforms._presets import ImageClassification

from ..._torch_private import default_collate_fn_map
from ..recorded import Call
from . import active
from .recorder import Recorder
from .stand_ins import Deferred, DeferredBatch, stack


def _transform(recorder: Recorder, original: Any, transform: Any, *inputs: Any, **named: Any) -> Any:
    return recorder.enter(transform, original, (*inputs, *named.values()))


def _mix(recorder: Recorder, original: Any, transform: Any, inpt: Any, params: dict[str, Any]) -> Any:
    if type(inpt) is not DeferredBatch or inpt.value is not None or len(inpt) != params["batch_size"]:
        return original(transform, inpt, params)
    mix = ("CutMix", *params["box"]) if "box" in params else ("MixUp", params["lam"])
    return inpt.mixed(Call(functools.partial(original, transform), (params,), {}), mix)


def _load(recorder: Recorder, original: Any, path: Any) -> Any:
    return original(path) if original.__module__ != folder.__name__ else active.state.load(path)


def _collate(recorder: Recorder, original: Any, batch: Any, **options: Any) -> Any:
    stacked = stack(batch) if any(issubclass(kind, Deferred) for kind in set(map(type, batch))) else None
    if stacked is None:
        stacked = active.state.stack(batch)
    return original(batch, **options) if stacked is None else stacked


_TARGETS: list[tuple[Any, str, Callable[..., Any]]] = [
    (v1.Compose, "__call__", _transform),
    (v2.Compose, "forward", _transform),
    (v1.ToTensor, "__call__", _transform),  # Often given alone, for MNIST and its like.
    (ImageClassification, "forward", _transform),  # weights.transforms()
    (v2.MixUp, "transform", _mix),
    (v2.CutMix, "transform", _mix),
    (folder, "pil_loader", _load),
]


def _hooked(original: Any, handler: Callable[..., Any]) -> Any:
    def hook(*args: Any, **kwargs: Any) -> Any:
        recorder = active.state.recorder
        return original(*args, **kwargs) if recorder is None else handler(recorder, original, *args, **kwargs)

    hook.__wrapped__ = original  # type: ignore[attr-defined]
    return hook


def _install() -> None:
    for owner, name, handler in _TARGETS:
        setattr(owner, name, _hooked(vars(owner)[name], handler))
    default_collate_fn_map[torch.Tensor] = _hooked(default_collate_fn_map[torch.Tensor], _collate)


def _remove() -> None:
    for owner, name, _ in _TARGETS:
        setattr(owner, name, inspect.unwrap(vars(owner)[name], stop=lambda f: f.__module__ != __name__))
    default_collate_fn_map[torch.Tensor] = default_collate_fn_map[torch.Tensor].__wrapped__  # type: ignore[attr-defined]


class Hooked:
    """A context in which this thread's transforms, image files and collated tensors come to us."""

    _lock = threading.Lock()
    _users = 0

    def __init__(self, recorder: Recorder, load: Callable[[Any], Any], stack: Callable[[Any], Any]) -> None:
        self._ours = {"recorder": recorder, "load": load, "stack": stack}

    def __enter__(self) -> None:
        self._outer = dict(vars(active.state))
        vars(active.state).update(self._ours)
        with Hooked._lock:
            Hooked._users += 1
            if Hooked._users == 1:
                _install()

    def __exit__(self, *_: object) -> None:
        vars(active.state).clear()
        vars(active.state).update(self._outer)
        with Hooked._lock:
            Hooked._users -= 1
            if Hooked._users == 0:
                _remove()


def _after_fork() -> None:
    """A dataset may start workers of its own, and they must get stock torchvision."""
    Hooked._lock = threading.Lock()
    vars(active.state).clear()


os.register_at_fork(after_in_child=_after_fork)
