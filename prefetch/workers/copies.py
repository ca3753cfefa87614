"""Whether workers that outlive an epoch still have what new ones would be given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._snapshot import Snapshot
from .._stock_code import state_of_image_libraries
from ..datasets.sharded import Sharded
from ..epochs.schedule import Schedule
from ..readers.base import Source


class WorkerCopies:
    def __init__(self, source: Source) -> None:
        loader = source.loader
        self._dataset = loader.dataset
        self._settings = source.worker_settings()
        self._snapshot = Snapshot(loader.dataset, loader.collate_fn, loader.worker_init_fn, source.options.augment)
        self._libraries = state_of_image_libraries()
        self._was_edited = False
        # Persistent workers keep their first copy under torch, so whoever asks for them counts on no more.
        self._keeps_unseen = loader.persistent_workers
        self._may_read_on = not self._snapshot.has_remote_state and not _shares_its_epoch(loader.dataset)

    @property
    def unseen(self) -> str:
        """What the dataset holds that we cannot check, and for whose sake each epoch gets new workers, or ""."""
        return "" if self._keeps_unseen else self._snapshot.unseen

    def are_current(self, source: Source) -> bool:
        is_in_doubt = self._was_edited or self.unseen or self._settings != source.worker_settings()
        return not is_in_doubt and self._libraries == state_of_image_libraries() and not self._snapshot.is_edited()

    def before_set_epoch(self) -> None:
        if hasattr(self._dataset, "set_epoch"):
            self._was_edited = self._was_edited or self._snapshot.is_edited()

    def after_set_epoch(self) -> None:
        """The workers make the same call themselves, so what it changed is no edit."""
        if hasattr(self._dataset, "set_epoch"):
            self._snapshot.accept_edits()

    def guard(self, schedule: Schedule) -> None:
        """Lets this epoch's workers read on into the next only where we can tell if that was right."""
        guess: Callable[[], Schedule | None] = schedule.guess_next
        self._snapshot.watch_shared_memory()

        def guarded() -> Schedule | None:
            self._snapshot.ignore_what_workers_write()
            return guess() if self._may_read_on and not self.unseen else None

        schedule.guess_next = guarded


def _shares_its_epoch(dataset: Any) -> bool:
    """Whether a worker's set_epoch may be seen by other processes, the main one included."""
    method = getattr(dataset, "set_epoch", None)
    if method is None or getattr(method, "__func__", None) is Sharded.set_epoch:
        return False
    names = getattr(getattr(method, "__code__", None), "co_names", ())
    scopes = getattr(dataset, "__dict__", {}), getattr(method, "__globals__", {}), vars(type(dataset))
    return Snapshot(*(scope[name] for scope in scopes for name in names if name in scope)).has_shared_memory
