"""Every quicker way to a library's result is compared with that library when it is first used.

That guards against GPUs, drivers, builds and versions on which it was never tested. A difference always has the same
outcome: one warning, and the ordinary way from then on, beginning with the batch that showed it.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Hashable, Iterable
from types import SimpleNamespace

from torch.utils.data import get_worker_info

from ..._errors import warn
from ...monitor.stats import BatchStats
from .unhooked import unhooked

_MOST_REMEMBERED = 1024  # A dataset may make new transforms for every batch.

_unsaid: list[str] = []


class Shortcut:
    def __init__(self, instead: str, *, is_shared: bool = False) -> None:
        """`instead` describes the ordinary way. It completes "<the fault>, so ...".

        If it `is_shared`, a fault that one worker finds turns it off in all processes.
        """
        self.checked: set[Hashable] = set()  # The cases that have been compared.
        self._instead = instead
        self._has_failed = multiprocessing.RawValue("b") if is_shared else SimpleNamespace(value=False)

    @property
    def is_on(self) -> bool:
        return not self._has_failed.value

    def allows(self, case: Hashable, find_fault: Callable[[], str]) -> bool:
        """Whether to take it. For a new case, `find_fault` compares the two ways, and gives "" if they agree."""
        if self.is_on and case not in self.checked:
            self.judge(unhooked(find_fault), [case])
        return self.is_on

    def judge(self, fault: str, cases: Iterable[Hashable] = (), advice: str = "Please report this.") -> None:
        """Takes the result of a comparison of these cases."""
        if len(self.checked) > _MOST_REMEMBERED:
            self.checked.clear()
        self.checked.update(cases)
        if fault and self.is_on:
            self._has_failed.value = True
            (warn if get_worker_info() is None else _unsaid.append)(f"{fault}, so {self._instead}. {advice}")


def hand_over_warnings(stats: BatchStats) -> None:
    """A worker's go to the main process with a batch, or each worker of each epoch would repeat them."""
    while _unsaid:
        stats.warnings.append(_unsaid.pop(0))
