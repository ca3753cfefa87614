"""How the package's own code gets the libraries' functions while the hooks are in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ..._patching import Switch

Result = TypeVar("Result")

# Its value is the Recorder of the batch that this thread is reading, if any.
SWITCH: Switch[Any] = Switch()


class Unhooked:
    """A context in which this thread records nothing."""

    def __enter__(self) -> None:
        self._before, SWITCH.value = SWITCH.value, None

    def __exit__(self, *_: object) -> None:
        SWITCH.value = self._before


def unhooked(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    with Unhooked():
        return function(*args, **kwargs)
