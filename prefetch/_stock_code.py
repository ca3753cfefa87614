"""The rule for every shortcut: it may run only while all the code that it skips is still the libraries' own.

A shortcut names the functions that it stands in for. In the image libraries we follow the names that their code
mentions, so that no list has to keep up with each version's insides. That finds too much rather than too little, which
only costs speed. Every place found is looked at again before each use, since a script may patch at any time.
"""

from __future__ import annotations

import builtins
import functools
import os
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from PIL import Image, ImageEnhance, ImageFile, ImageFilter, ImageOps, JpegImagePlugin
from torchvision import transforms
from torchvision.datasets import folder
from torchvision.transforms import v2

from ._native import core
from ._torch_private import has_hooks

# A library's function, or a module, class or dict followed by names in it.
Skipped = Any

_FOLLOWED = ("PIL", "torchvision", "albumentations", "albucore")
_LIBRARIES = (
    *(*_FOLLOWED, "torch", "numpy", "prefetch"),
    *("cv2", "pydantic", "pydantic_core", "scipy", "simsimd", "stringzilla", "typing_extensions"),  # albumentations'.
)
# Any attribute that the code mentions may be a method of these.
_VALUES = (Image.Image, torch.Tensor)
_PATCHED_MODULES = (
    *(Image, ImageEnhance, ImageFile, ImageFilter, ImageOps, JpegImagePlugin),
    *(folder, transforms, transforms.functional, v2, v2.functional),
)
_MISSING = object()
_MOST_REMEMBERED = 512  # A dataset may make classes as it goes.


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _inner(value: Any) -> Any:
    """The function that a decorator or a descriptor was made of, or None."""
    kind = type(value)
    if kind in (MethodType, staticmethod, classmethod):
        return value.__func__
    if kind is property:
        return value.fget
    return getattr(value, "__wrapped__", None) if kind is FunctionType or kind.__module__ == "functools" else None


def _home(value: Any) -> str:
    """A function's `__module__` would not do, since functools.wraps copies it."""
    if type(value).__name__ in ("function", "cython_function_or_method"):
        return _package(value.__globals__.get("__name__"))
    return _package((value if isinstance(value, (type, BuiltinFunctionType)) else type(value)).__module__ or "builtins")


def is_foreign(value: Any) -> bool:
    """Whether calling it runs code that is neither the libraries' nor Python's own."""
    home = _home(value)
    is_stock = home in _LIBRARIES or (home in sys.stdlib_module_names and home != "unittest")
    if type(value) is functools.partial or getattr(value, "__qualname__", "").startswith("partialmethod."):
        return True
    return not is_stock or ((inner := _inner(value)) is not None and is_foreign(inner))


def _written_at(value: Any) -> str:
    code = value.__code__ if type(value) is FunctionType else None
    return "" if code is None else f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


class _Walk:
    def __init__(self, skipped: tuple[Skipped, ...]) -> None:
        self.places: dict[int, tuple[Any, set[Any]]] = {}  # Each dict or class, with names in it.
        self.replaced = ""
        self._followed: set[tuple[Any, type | None]] = set()
        for part in skipped:
            if type(part) is not tuple:
                self.replaced = self.replaced or (getattr(part, "__name__", "a function") if is_foreign(part) else "")
                self._follow(part, None)
                continue
            owner, *names = part
            for name in names:
                self._look(owner, name, owner if isinstance(owner, type) else None, even_if_missing=True)

    def _look(self, owner: Any, name: Any, receiver: type | None, *, even_if_missing: bool = False) -> Any:
        owner = vars(owner) if isinstance(owner, ModuleType) else owner
        value = owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)
        is_code = callable(value) or type(value) is property
        if is_code or isinstance(value, ModuleType) or even_if_missing:
            self.places.setdefault(id(owner), (owner, set()))[1].add(name)
        # Another of Python's own functions, such as gzip.open, is no built-in either.
        is_no_built_in = type(value) is FunctionType and name in vars(builtins) and _home(value) not in _LIBRARIES
        if is_no_built_in or (is_code and is_foreign(value)):
            where = owner.get("__name__", "a table") if isinstance(owner, dict) else owner.__name__
            self.replaced = self.replaced or f"{where}.{getattr(name, '__name__', name)}{_written_at(value)}"
        elif is_code:
            self._follow(value, receiver)
        return value

    def _follow(self, function: Any, receiver: type | None) -> None:
        while (inner := _inner(function)) is not None:
            function = inner
        if type(function) is not FunctionType or _home(function) not in _FOLLOWED:
            return
        if (function, receiver) in self._followed:
            return
        self._followed.add((function, receiver))
        names = dict.fromkeys(_names_in(function.__code__))
        names.pop("__import__", None)  # Consoles and notebooks wrap it.
        holders: list[Any] = [*_VALUES, *filter(None, [receiver])]
        for name in names:
            is_built_in = name in vars(builtins) and name not in function.__globals__
            holders.append(self._look(function.__globals__, name, None, even_if_missing=is_built_in))
            if is_built_in:
                self._look(builtins, name, None)
        for at, holder in enumerate(holders):  # It grows, by the submodules and classes that are found.
            if isinstance(holder, ModuleType) and _package(holder.__name__) in _LIBRARIES:
                # Code that calls open() and mentions PIL.Image does not call Image.open.
                found = [self._look(holder, name, None) for name in names if name not in vars(builtins)]
                holders += [value for value in found if not any(value is known for known in holders)]
            elif isinstance(holder, type) and (holder is receiver or at < len(_VALUES) or _home(holder) in _FOLLOWED):
                for name in names if holder is receiver or at < len(_VALUES) else ("__init__", *names):
                    self._look(holder, name, holder)


class StockCode:
    """The code that one shortcut skips."""

    def __init__(self, *skipped: Skipped) -> None:
        self._skipped = skipped
        self._walk()

    def _walk(self) -> None:
        walk = _Walk(self._skipped)
        self._methods = {name for owner, names in walk.places.values() if not isinstance(owner, dict) for name in names}
        places: list[Any] = []
        for owner, names in walk.places.values():
            places += owner, tuple(part for name in names for part in (name, _stored(owner, name)))
        self._found = tuple(places), bytearray(4 * len(places)), walk.replaced  # At once, for other threads.

    def replaced(self) -> str:
        """The name of a part that is not its library's own, or "". It takes a microsecond or a few."""
        places, versions, replaced = self._found
        if _are_unchanged(places, versions, _MISSING):
            return replaced
        self._walk()
        return self._found[2]

    def is_changed_on(self, instance: Any) -> bool:
        """Whether this one object has a hook, or a method of its own, that would be skipped."""
        own = getattr(instance, "__dict__", {})
        is_hooked = isinstance(instance, torch.nn.Module) and has_hooks(instance)
        return is_hooked or any(
            callable(getattr(type(instance), name, None)) for name in self._methods.intersection(own)
        )


def _stored(owner: Any, name: Any) -> Any:
    """In a dict, or in a class or its bases, without asking any descriptor."""
    if isinstance(owner, dict):
        return owner.get(name, _MISSING)
    return next((vars(base)[name] for base in owner.__mro__ if name in vars(base)), _MISSING)


def _are_unchanged_slowly(places: tuple[Any, ...], versions: bytearray, missing: object) -> bool:
    """csrc/objects.h says what these are."""
    return all(
        _stored(owner, name) is value
        for owner, names in zip(places[::2], places[1::2])
        for name, value in zip(names[::2], names[1::2])
    )


_are_unchanged = core().are_unchanged if core() else _are_unchanged_slowly
stock_code = functools.lru_cache(_MOST_REMEMBERED)(StockCode)


def state_of_image_libraries() -> list[Any]:
    """Their functions and settings. Workers that were started while any of these was another lack that patch."""
    found = [factory for factory, _ in Image.OPEN.values() if is_foreign(factory)]
    for module in _PATCHED_MODULES:
        for name, value in vars(module).items():
            if callable(value) or (name.isupper() and isinstance(value, (int, type(None)))):
                found.append(value)
            if isinstance(value, type) and value.__module__ == module.__name__:
                found += (part for part in vars(value).values() if callable(part) or type(part) is classmethod)
    return [*found, builtins.open]


def is_stock(instance: Any, *methods: str) -> bool:
    """Whether these methods of it do just what its library's do."""
    code = stock_code((type(instance), *methods))
    return not code.replaced() and not code.is_changed_on(instance)
