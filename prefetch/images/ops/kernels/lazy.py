"""Triton kernels that can stand in a module that workers import.

`@jit` only keeps the function. At its first launch, Triton gets a copy whose globals are what it expects: `tl`,
the other `@jit` functions as its own, and the module's numbers as constants.

An op must compile from Triton 3.0 on, which rules three things out. A tuple cannot be kept or indexed. `and` and `or`
compile both sides even if the first is a constant, so write `x if CONSTANT else False`. And a name that an inner
loop sets must not be set again later in the outer one, or the compiler crashes.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from .... import _triton


class Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        raise TypeError(f"{self.function.__name__} is Triton code, which only a kernel can call")

    @functools.cached_property
    def compiled(self) -> Any:
        import triton
        import triton.language as tl

        function = self.function
        scope = {**function.__globals__, "tl": tl, "Value": tl.tensor, "Values": tl.tensor}
        for name in scope.keys() & set(function.__code__.co_names):
            if isinstance(scope[name], Kernel):
                scope[name] = scope[name].compiled
            elif isinstance(scope[name], (int, float)):
                scope[name] = tl.constexpr(scope[name])
        copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__)
        constants = [name for name, kind in function.__annotations__.items() if kind == "tl.constexpr"]
        copy.__annotations__ = dict.fromkeys(constants, tl.constexpr)
        # With nothing specialised, a kernel compiles once, and not again when a batch of another size comes.
        others = [name for name in inspect.signature(function).parameters if name not in constants]
        return triton.jit(copy, do_not_specialize=others)

    def launch(self, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        # With fused multiply-add, results would not be Pillow's.
        _triton.launch(self.compiled, grid, *args, enable_fp_fusion=False, **options)


def jit(function: Callable[..., Any]) -> Kernel:
    return Kernel(function)
