"""Puts hooks into other libraries for as long as a batch is being read, and takes them out again.

A Python function is hooked by swapping its code, not by replacing it in its module. That also catches the
callers who wrote `from module import function` long before. A hook passes the call straight on in any thread
that is not reading a batch.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch

from .._private import warn_of_missing
from .active import state

Handler = Callable[..., Any]  # (recorder, the library's own function, its arguments) -> its result


def _gate(*args: Any, _prefetch_parts: Any, **kwargs: Any) -> Any:
    # This code runs with the hooked function's globals, so all that it needs comes as a default.
    is_compiling, active, original, handler, first = _prefetch_parts
    if is_compiling() or (recorder := active.recorder) is None or not (args or first in kwargs):
        return original(*args, **kwargs)
    return handler(recorder, original, *(args or [kwargs.pop(first)]), **kwargs)


def gated(original: Callable[..., Any], handler: Handler) -> FunctionType:
    """torch.compile sees through it to `original`, and never traces `handler`."""
    gate = FunctionType(_gate.__code__.replace(), globals())
    first = original.__code__.co_varnames[0] if type(original) is FunctionType else ""  # It may be given by name.
    parts = (torch.compiler.is_dynamo_compiling, state, original, torch.compiler.disable(handler), first)
    gate.__kwdefaults__ = {"_prefetch_parts": parts}
    return gate


class _Operator:
    """Takes the place of one of torch.ops. Under a dispatch mode, torch looks the operator's overloads up on this."""

    def __init__(self, original: Any, handler: Handler) -> None:
        self._original, self._gate = original, gated(original, handler)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._gate(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class Hook:
    """Sends calls of `module`'s `name`, which may be dotted, to `handler`. It waits until the module is imported."""

    def __init__(self, module: str, name: str, handler: Handler) -> None:
        self.module, self.name, self.handler = module, name, handler
        self._changes: list[tuple[Any, str, Any, Any]] = []  # (owner, attribute, ours, theirs)

    def _prepare(self) -> list[tuple[Any, str, Any, Any]]:
        *path, attribute = self.name.split(".")
        try:
            owner = functools.reduce(getattr, path, sys.modules[self.module])
            function = getattr(owner, attribute)
        except AttributeError:
            if path[:1] != ["ops"]:  # An operator that does not exist has no callers either.
                warn_of_missing(f"{self.module}.{self.name}")
            return []
        if path[:1] == ["ops"]:
            return [(owner, attribute, _Operator(function, self.handler), function)]
        is_python = type(function) is FunctionType
        home = function.__globals__.get("__name__") if is_python else getattr(function, "__module__", None)
        if (is_python or isinstance(owner, type)) and str(home).partition(".")[0] != self.module.partition(".")[0]:
            return []  # Someone has put a function of their own in its place, which may do anything.
        if not is_python or function.__closure__:
            return [(owner, attribute, gated(function, self.handler), function)]
        original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        functools.update_wrapper(original, function)
        original.__kwdefaults__ = function.__kwdefaults__
        original.__dict__ = dict(function.__dict__)
        # inspect.signature and torch.jit.script look for these.
        notes = {**function.__dict__, "__wrapped__": original, "__prepare_scriptable__": lambda: original}
        gate, defaults = gated(original, self.handler), function.__kwdefaults__
        return [  # In this order, since another thread may call it at any moment.
            (function, "__kwdefaults__", {**(defaults or {}), **(gate.__kwdefaults__ or {})}, defaults),
            (function, "__code__", gate.__code__, function.__code__),
            (function, "__dict__", notes, function.__dict__),
        ]

    def install(self) -> None:
        if not self._changes and self.module in sys.modules:
            self._changes = self._prepare()
        for owner, attribute, ours, theirs in self._changes:
            if getattr(owner, attribute) is theirs:
                setattr(owner, attribute, ours)

    def remove(self) -> None:
        for owner, attribute, ours, theirs in reversed(self._changes):
            if getattr(owner, attribute) is ours:
                setattr(owner, attribute, theirs)


class SetterHook(Hook):
    """For assignments to an attribute that a class inherits from C."""

    _ours: property | None = None

    def install(self) -> None:
        owner, attribute = self._target()
        if self._ours is None:
            inherited = getattr(owner, attribute)
            self._ours = property(inherited.__get__, gated(inherited.__set__, self.handler))
        setattr(owner, attribute, self._ours)

    def remove(self) -> None:
        delattr(*self._target())

    def _target(self) -> tuple[type, str]:
        owner, attribute = self.name.split(".")
        return getattr(sys.modules[self.module], owner), attribute


class EntryHook(Hook):
    """For a function that a library keeps in a dict."""

    def __init__(self, table: dict[Any, Any], key: Any, name: str, handler: Handler) -> None:
        super().__init__("", name, handler)
        self._table, self._key = table, key
        self._theirs: Any = None

    def install(self) -> None:
        if self._table[self._key] is not self._theirs:
            self._theirs = self._table[self._key]
            self._ours = gated(self._theirs, self.handler)
        self._table[self._key] = self._ours

    def remove(self) -> None:
        self._table[self._key] = self._theirs


class Hooks:
    """A context in which these hooks are in place. Several threads may be inside it."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self.hooks = hooks
        self._users = 0
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """A dataset may start workers of its own, and they must get the libraries' own behaviour."""
        self._lock = threading.Lock()
        state.recorder = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                for hook in self.hooks:
                    hook.install()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for hook in self.hooks:
                    hook.remove()
