"""What takes the place of torch's two iterators, with the private members for which frameworks reach.

torch's own __next__ stays, so its profiler range, its count and its warning about a stream's length are the usual ones.
torch.compile is kept out of the rest, since a script may compile its whole loop.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._errors import diverted, without_our_frames
from .._torch_private import InlineIterator, WorkersIterator, map_fetcher, pin_batch
from ..engine import Engine
from ..run import Run

_SETTINGS = ("dataset", "collate_fn", "drop_last", "num_workers", "persistent_workers", "prefetch_factor", "timeout")
_END = object()


class Served:
    _run: Run | None = None
    _on_end: Callable[[], None] | None = None
    _starts_again = False  # After the wrapper's close(), which promises that.

    def __init__(self, loader: Any) -> None:
        """Python calls it with the arguments that were meant for torch's."""

    def start(self, loader: Any, engine: Engine, notes: dict[str, None] | None, on_end: Callable[[], None]) -> Served:
        """With `notes`, our warnings go there, and our frames are left out of tracebacks."""
        self._engine, self._notes, self._pid, self._on_end = engine, notes, os.getpid(), torch.compiler.disable(on_end)
        settings = engine.loader
        vars(self).update({f"_{name}": getattr(settings, name) for name in _SETTINGS})
        self._dataset_kind, self._auto_collation = settings._dataset_kind, settings._auto_collation
        self._index_sampler = settings._index_sampler
        self._pin_memory = settings.pin_memory and _can_pin()
        self._profile_name = f"enumerate(DataLoader)#{type(self).__bases__[-1].__name__}.__next__"
        if engine.follower is not None:
            engine.follower.pins = self._pin_memory
        self._reset(loader)
        return self

    @torch.compiler.disable
    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """DataLoader.__iter__ calls it for each later epoch of persistent workers."""
        self._num_yielded = 0
        self._IterableDataset_len_called = loader._IterableDataset_len_called
        self._run = self._quietly(self._engine.start)

    def _quietly(self, work: Callable[[], Any]) -> Any:
        if self._notes is None:
            return work()
        outer, diverted.notes = diverted.notes, self._notes
        try:
            return work()
        finally:
            diverted.notes = outer

    @torch.compiler.disable
    def _next_data(self) -> Any:
        if self._run is None and self._starts_again:
            self._run, self._starts_again = self._quietly(self._engine.start), False
        if self._run is None:
            raise StopIteration
        try:
            batch = self._quietly(self._run.__next__)
        except StopIteration:
            self._engine.stream.settle()
            raise
        except Exception as error:
            if self._notes is not None:
                error.__traceback__ = without_our_frames(error.__traceback__)
            raise
        return pin_batch(batch) if self._pin_memory else batch

    @property
    def _is_running(self) -> bool:
        return self._run is not None and self._run.is_running

    @property
    def _base_seed(self) -> int:
        return 0 if self._run is None else self._run.schedule.worker_seed

    @property
    def _sampler_iter(self) -> Iterator[Any]:
        """Scripts draw from it to skip batches without loading them."""
        return iter(self._pull, _END)

    def _pull(self) -> Any:
        task = None if self._run is None else self._run.schedule.pull_aside()
        return _END if task is None else task.index

    @torch.compiler.disable
    def _end(self) -> None:
        run, self._run = self._run, None
        if run is not None and self._pid == os.getpid():
            with self._engine.lock:
                run.leave()
                if self._persistent_workers:  # type: ignore[attr-defined]
                    self._engine.end_workers()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._on_end is not None and not is_finalizing():  # By then every engine has been closed.
            self._end()
            self._on_end()


class ServedInline(Served, InlineIterator):
    @functools.cached_property
    def _dataset_fetcher(self) -> Any:
        """torch's own, for code that loads batches by itself."""
        return map_fetcher(self._engine.loader)


class ServedByWorkers(Served, WorkersIterator):
    @property
    def _workers(self) -> list[Any]:
        return [] if self._run is None else self._run.processes

    @property
    def _shutdown(self) -> bool:
        return self._run is None or not (self._is_running or self._persistent_workers)

    @property
    def _rcvd_idx(self) -> int:
        return self._num_yielded

    def _shutdown_workers(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._end()


def _can_pin() -> bool:
    return torch.cuda.is_available() and (not hasattr(torch, "accelerator") or torch.accelerator.is_available())
