"""Puts hooks into other libraries: for as long as a batch is being read, or for good.

A Python function is hooked by swapping its code, not by replacing it in its module. That also catches the
callers who wrote `from module import function` long before.

Where that takes a new attribute on a class, the attribute stays, and passes calls on while its switch is off. From
Python 3.13, a class that has been changed a thousand times loses its attribute cache for good.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from ._after_import import after_import
from ._torch_private import OPERATORS

Original = Callable[..., Any]  # The library's own function.
Handler = Callable[..., Any]  # (the switch's value, the Original, its arguments) -> its result
Value = TypeVar("Value")

_PARTS = "_prefetch_parts"


class Hook(NamedTuple):
    """Sends calls of `module`'s `name`, which may be dotted, to `handler`. For an attribute, it sends assignments."""

    module: str
    name: str
    handler: Handler
    key: object = None  # If `name` is a dict of functions, the one to hook.
    is_optional: bool = False  # Whether nothing is lost in a version that lacks the name.
    first: str = ""  # The name by which a built-in function also takes its first argument.


class Switch(threading.local, Generic[Value]):
    """In a thread where its value is None, hooks pass each call straight on."""

    value: Value | None = None


class _Change(NamedTuple):
    owner: Any
    attribute: str
    ours: Any
    theirs: Any


# A gate's code runs with the hooked function's globals, so all that it needs comes as a default.


def _switched_gate(*args: Any, _prefetch_parts: Any, **kwargs: Any) -> Any:
    is_compiling, switch, original, handler, first = _prefetch_parts
    if is_compiling() or (value := switch.value) is None or not (args or first in kwargs):
        return original(*args, **kwargs)
    return handler(value, original, *(args or [kwargs.pop(first)]), **kwargs)


def _open_gate(*args: Any, _prefetch_parts: Any, **kwargs: Any) -> Any:
    original, handler = _prefetch_parts
    return handler(original, *args, **kwargs)


def _gate(switch: Switch[Any] | None, hook: Hook, original: Original) -> FunctionType:
    """torch.compile never traces the handler. With a switch, it sees through the gate to `original`."""
    gate = FunctionType((_open_gate if switch is None else _switched_gate).__code__.replace(), globals())
    first = original.__code__.co_varnames[0] if type(original) is FunctionType else hook.first
    parts = original, torch.compiler.disable(hook.handler)
    gate.__kwdefaults__ = {
        _PARTS: parts if switch is None else (torch.compiler.is_dynamo_compiling, switch, *parts, first)
    }
    return gate


class _Operator:
    """Takes the place of one of torch.ops. Under a dispatch mode, torch looks the operator's overloads up on this."""

    def __init__(self, original: Original, gate: Original) -> None:
        self._original, self._gate = original, gate

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._gate(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class _Assignments:
    """Takes the place of a class's descriptor. The class still gives the original, which torch compares by identity."""

    def __init__(self, original: Any, gate: Original) -> None:
        self._original, self._gate = original, gate

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self._original.__get__(instance, owner)

    def __set__(self, instance: Any, value: Any) -> None:
        self._gate(instance, value)

    def __delete__(self, instance: Any) -> None:
        self._original.__delete__(instance)

    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)


class _Entry:
    """One entry of a dict, as an attribute."""

    def __init__(self, table: dict[object, Original], key: object) -> None:
        self._table, self._key = table, key

    @property
    def function(self) -> Original:
        return self._table[self._key]

    @function.setter
    def function(self, function: Original) -> None:
        self._table[self._key] = function


def _find(hook: Hook) -> tuple[Any, str, Any]:
    *path, attribute = hook.name.split(".")
    owner: Any = functools.reduce(getattr, path, sys.modules[hook.module])
    if hook.key is not None:
        owner, attribute = _Entry(getattr(owner, attribute), hook.key), "function"
    return owner, attribute, getattr(owner, attribute)


def _changes(hook: Hook, switch: Switch[Any] | None) -> list[_Change]:
    owner, attribute, theirs = _find(hook)
    gated = functools.partial(_gate, switch, hook)
    if type(theirs) is FunctionType and not theirs.__closure__ and hook.key is None:
        return _code_swap(theirs, gated)
    ours: Any
    if hasattr(theirs, "__set__"):
        theirs = inspect.getattr_static(owner, attribute)  # Which may be another hook's.
        ours = _Assignments(theirs, gated(theirs.__set__))
    elif isinstance(theirs, OPERATORS):
        ours = _Operator(theirs, gated(theirs))
    else:
        ours = functools.update_wrapper(gated(theirs), theirs)
    return [_Change(owner, attribute, ours, theirs)]


def _code_swap(function: FunctionType, gated: Callable[[Original], FunctionType]) -> list[_Change]:
    original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    functools.update_wrapper(original, function)
    original.__kwdefaults__ = function.__kwdefaults__
    original.__dict__ = dict(function.__dict__)
    # inspect.signature and torch.jit.script look for these.
    notes = {**function.__dict__, "__wrapped__": original, "__prepare_scriptable__": lambda: original}
    gate, defaults = gated(original), function.__kwdefaults__
    return [  # In this order, since another thread may call it at any moment.
        _Change(function, "__kwdefaults__", {**(defaults or {}), **(gate.__kwdefaults__ or {})}, defaults),
        _Change(function, "__code__", gate.__code__, function.__code__),
        _Change(function, "__dict__", notes, function.__dict__),
    ]


def _is_replaced(hook: Hook) -> bool:
    """Whether someone has put something of their own in its place, which may do anything."""
    function = _find(hook)[2]
    if type(function) is not FunctionType:
        return not (isinstance(function, (BuiltinFunctionType, *OPERATORS, _Operator)) or hasattr(function, "__set__"))
    home = function.__globals__.get("__name__")
    return str(home).partition(".")[0] not in (hook.module.partition(".")[0], __package__)


def hook_for_good(hook: Hook) -> None:
    """In every thread, so the handler is given no switch's value. Nothing happens if the function is not there."""
    try:
        function = _find(hook)[2]
    except (KeyError, AttributeError):
        return
    if _PARTS not in (getattr(function, "__kwdefaults__", None) or ()):
        for change in _changes(hook, None):
            setattr(change.owner, change.attribute, change.ours)


class Hooks:
    """A context in which these hooks are in place, for several threads at once. Each waits for its module's import."""

    def __init__(self, switch: Switch[Any], hooks: Sequence[Hook], on_missing: Callable[[str], None]) -> None:
        self.hooks = hooks
        self._switch, self._on_missing = switch, on_missing
        self._prepared: dict[Hook, list[_Change]] = {}
        self._made: list[_Change] = []
        self._awaited: set[str] = set()  # Modules.
        self._users = 0
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """A dataset may start workers of its own, and they must get the libraries' own behaviour."""
        self._lock = threading.Lock()
        self._switch.value = None

    def _prepare(self, hook: Hook) -> list[_Change]:
        """The changes that are made and undone for each use."""
        if hook.module not in sys.modules:
            return []
        try:
            if _is_replaced(hook):
                return []
            changes = _changes(hook, self._switch)
        except AttributeError:
            if not hook.is_optional:
                self._on_missing(f"{hook.module}.{hook.name}")
            return []
        if isinstance(changes[0].owner, type):
            owner, attribute, ours, _ = changes.pop()
            setattr(owner, attribute, ours)
        self._prepared[hook] = changes
        return changes

    def _put_in(self, hooks: Sequence[Hook]) -> list[_Change]:
        made = []
        for hook in hooks:
            changes = self._prepared.get(hook)
            made += self._prepare(hook) if changes is None else changes
        for owner, attribute, ours, theirs in made:
            if getattr(owner, attribute) is theirs:
                setattr(owner, attribute, ours)
            if attribute == "__dict__":  # A script may have given the function other defaults.
                ours["__wrapped__"].__defaults__ = owner.__defaults__
        return made

    def follow_imports(self) -> None:
        """From now on, a module that is imported inside the context is hooked at once, and not at the next entry."""
        for module in {hook.module for hook in self.hooks}.difference(sys.modules, self._awaited):
            self._awaited.add(module)
            after_import(module, functools.partial(self._catch_up, module))

    def _catch_up(self, module: str) -> None:
        with self._lock:
            if self._users:
                self._made += self._put_in([hook for hook in self.hooks if hook.module == module])

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._made = self._put_in(self.hooks)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for owner, attribute, ours, theirs in reversed(self._made):
                    if getattr(owner, attribute) is ours:
                        setattr(owner, attribute, theirs)
