"""What an object holds, as far as that can be seen from Python. _snapshot.py walks by it."""

from __future__ import annotations

import builtins
import datetime
import decimal
import dis
import enum
import functools
import gc
import itertools
import logging
import pathlib
import re
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

VALUES = (str, bytes, int, float, complex, type(None), np.generic, range)
# Nothing in these changes what a dataset gives. A loader's settings are read afresh anyway.
_CONSTANTS = (
    *(*VALUES, pathlib.PurePath, enum.Enum, re.Pattern, decimal.Decimal, datetime.date, datetime.timedelta),
    *(np.dtype, np.ufunc, torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format),
    *(types.FrameType, types.CodeType, logging.Logger, DataLoader),
)
# Their compiled classes cannot be changed, or show all that they hold.
_WITHOUT_HIDDEN_STATE = ("pyarrow", "pandas", "numpy", "torch")
_PYTHONS_OWN = {kind for kind in (*vars(builtins).values(), *vars(types).values()) if isinstance(kind, type)}
# Python makes these, or changes them, as a class is used.
_PYTHONS_NOTES = ("_abc_impl", "__slotnames__", "__annotations__", "__annotations_cache__", "__annotate_func__")
_IMPORTED = "import"  # In place of a global's name, before that of a module that a function imports.
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


def are_constants(values: list[Any]) -> bool:
    """It runs at C's speed over the million (path, label) pairs of an ImageFolder."""
    kinds = set(map(type, values))
    if kinds == {tuple}:
        return are_constants(list(itertools.chain.from_iterable(values)))
    return all(issubclass(kind, _CONSTANTS) for kind in kinds)


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) is tuple else isinstance(value, _CONSTANTS)


def is_the_scripts(module: str | None) -> bool:
    """Whether it is the user's own code. A library's globals would lead everywhere."""
    package = str(module).partition(".")[0]
    if package == __package__ or package in sys.stdlib_module_names:
        return False
    files = (getattr(sys.modules.get(name), "__file__", None) for name in (package, str(module)))
    file = next(filter(None, files), "")
    return module == "__main__" or not (file.startswith(_INSTALLED) or "site-packages" in file)


@functools.lru_cache(1024)
def hides_state(kind: type) -> bool:
    """Whether compiled code keeps something in its instances, as a tokenizer or a PIL image's pixels do."""
    for base in kind.__mro__[:-1]:
        adds_nothing = base.__basicsize__ <= base.__mro__[1].__basicsize__
        is_python = "__slots__" in vars(base) or "__weakref__" in vars(base)
        package = str(base.__module__).partition(".")[0]
        # A compiled class that names no module is said to be built in.
        is_known = base in _PYTHONS_OWN if package == "builtins" else package in sys.stdlib_module_names
        if not (adds_nothing or is_python or is_known or package in _WITHOUT_HIDDEN_STATE):
            return True
    return False


@functools.lru_cache(1024)
def _globals_read(code: types.CodeType) -> list[list[str]]:
    """Each name with the attributes that are taken of it."""
    chains: list[list[str]] = []
    is_in_chain = False
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            chains.append([step.argval])
        elif step.opname == "IMPORT_NAME":
            chains.append([_IMPORTED, step.argval])
            is_in_chain = False
            continue
        elif is_in_chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1].append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            is_in_chain = False
            continue
        is_in_chain = bool(chains)
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return chains + [chain for constant in inner for chain in _globals_read(constant)]


def _globals_of(function: types.FunctionType) -> Iterator[Any]:
    for name, *attributes in _globals_read(function.__code__):
        value = sys.modules.get(attributes.pop(0)) if name == _IMPORTED else function.__globals__.get(name)
        for attribute in attributes:
            if isinstance(value, types.ModuleType) and is_the_scripts(value.__name__):  # As in `config.SIZE`.
                value = vars(value).get(attribute)
        yield value


def parts_of(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        read = _globals_of(value) if is_the_scripts(value.__globals__.get("__name__")) else ()
        return [
            *(value.__closure__ or ()),
            *(value.__defaults__ or ()),
            value.__kwdefaults__,
            *vars(value).values(),
            *read,
        ]
    if isinstance(value, types.ModuleType):
        names = vars(value) if is_the_scripts(value.__name__) else {}
        return [part for name, part in names.items() if not name.startswith("__")]
    if isinstance(value, type):
        return [*value.__bases__, *(part for name, part in vars(value).items() if name not in _PYTHONS_NOTES)]
    if type(value) is dict:
        return [*value, *value.values()]
    getattr(value, "__dict__", None)  # Python makes it on first use, which would look like an edit.
    keys = dict.keys(value) if isinstance(value, dict) else ()
    return [*keys, *gc.get_referents(value)]
