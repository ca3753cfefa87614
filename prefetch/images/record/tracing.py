"""Runs a transform's own code, with torchvision's pixel functions swapped for recording ones.

A transform draws its random numbers and then calls `F.resized_crop`, `F.adjust_hue` and the like.
We run a copy of its method whose global `F` is ours. The draws are then the transform's own, in
any version of torchvision, and no torchvision module is changed. A function that we do not know
is the real one, which makes a stand-in compute its pixels.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from torchvision.transforms import functional as functional_v1
from torchvision.transforms.v2 import functional as functional_v2

from ..ops import LOWERINGS
from ..recorded import Call, Unsupported
from . import active
from .stand_ins import recorded_of, stand_in


def recording(lowering: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, except that for a stand-in it only extends the recorded image."""

    def call(image: Any, *args: Any, **kwargs: Any) -> Any:
        recorded = recorded_of(image)
        if recorded is not None:
            try:
                return stand_in(recorded.lowered(lowering, Call(function, args, kwargs)))
            except Unsupported as error:
                reason = str(error)
            except (TypeError, ValueError, KeyError, RuntimeError, ZeroDivisionError) as error:
                # If the arguments are wrong, the real function is about to say so in its own words.
                reason = f"has arguments that the device does not take ({error})"
            image = active.recorder().give_up(image, reason)
        return function(image, *args, **kwargs)

    return call


@functools.cache
def _recording(module: ModuleType) -> ModuleType:
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module))
    for name in LOWERINGS.keys() & vars(module).keys():
        setattr(copy, name, recording(LOWERINGS[name], getattr(module, name)))
    return copy


@functools.cache
def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `function` that sees the recording functions."""
    function = inspect.unwrap(function)
    scope = dict(function.__globals__)
    for name in scope.keys() & set(function.__code__.co_names):
        if scope[name] is functional_v1 or scope[name] is functional_v2:
            scope[name] = _recording(scope[name])
        elif name == "_apply_op":  # The pixel work of version 1's policies.
            scope[name] = traced(scope[name])
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)


class Amended:
    """An object with some attributes replaced, to pass as `self`. The object is not changed."""

    def __init__(self, target: Any, **changes: Any) -> None:
        self.__dict__ = changes
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)
