"""Runs epochs: what iter(), next(), set_epoch() and the saved state do."""

from __future__ import annotations

import os
import time
import weakref
from typing import Any

import torch

from . import assembly
from ._options import Options
from .assembly import Assembly
from .epochs import order
from .epochs.epochs import Epochs
from .epochs.position import Position
from .monitor.meter import Meter
from .monitor.watch import Watch
from .readers.kinds import Kind, kind_of
from .readers.table import split
from .transport.pipeline import Pipeline
from .transport.staging import Staged
from .transport.stream import NoStream, stream_for


class Engine:
    def __init__(self, loader: Any, options: Options, *, read_ahead: bool = True, is_trial: bool = False) -> None:
        self.loader = loader
        self.options = options
        self.kind = kind_of(loader)
        assembly.check(loader, self.kind, options)
        self.meter = Meter()
        self.device: torch.device | None = None
        self.stream = NoStream()
        self.parts: Assembly | None = None
        self._read_ahead = read_ahead
        self._seeded = options.seed is not None
        self._watch = None if is_trial else Watch(loader, self.kind, options)
        self._epochs = Epochs(loader, self.kind, options.seed)
        self._position = Position()
        self._owner = os.getpid()
        self._announce = False  # Without seed=: set_epoch was called for the next iter().
        self._keeps_seed = False  # Without seed=: the unwrapped loader would now have persistent workers.
        self._aim: tuple[int, int] | None = None  # The epoch and batch that the pipeline gives next.
        self._run: object | None = None  # The token of the iterator that is current.
        self._broken: object | None = None  # That of one which cannot go on.
        self._is_first = True
        self._group_on_device: tuple[Any, list[torch.Tensor]] = (None, [])
        self._group: list[Any] = []  # The rest of the last parcel's batches, last first.

    def begin(self) -> object:
        started = time.perf_counter()
        self.end(self._run)
        parts = self._parts()
        if parts.pipeline is None:
            parts.choose()
            if self._watch:
                self._watch.before_start(parts.workers)
        self._position.begin()
        self._follow_sampler()
        try:
            if self._seeded:
                self._seek(*self._position.upcoming())
            else:
                self._start_unseeded(parts)
        except BaseException:
            self._stop()
            raise
        self._run, self._is_first = object(), True
        self.meter.begin(time.perf_counter() - started, parts.workers)
        return self._run

    def _parts(self) -> Assembly:
        if self.device is None:
            self.device = self.options.resolve_device()
            self.stream = stream_for(self.device, self.options.depth)
        if self.parts is None:
            self.parts = Assembly(self.loader, self.kind, self.options, self.device, self.stream)
            self._close_parts = weakref.finalize(self, self.parts.close)
        return self.parts

    def _pipeline(self, parts: Assembly) -> Pipeline:
        return parts.pipeline or parts.build(self._epochs.base_seed, read_ahead=self._read_ahead)

    def _start_unseeded(self, parts: Assembly) -> None:
        schedule = self._epochs.unseeded(
            self._position.epoch, self._announce, parts.grouping, fresh=not self._keeps_seed
        )
        self._announce = False
        self._keeps_seed = self.kind in (Kind.MAP, Kind.STREAM) and self.loader.persistent_workers
        self._pipeline(parts).start(schedule)

    def _follow_sampler(self) -> None:
        epoch = self._epochs.set_on_sampler() if self._seeded else None
        if epoch is not None:
            self._position.set_epoch(epoch, running=False)

    def _seek(self, epoch: int, batch: int) -> None:
        """Keep the read-ahead if it is for this place, else drop it."""
        parts = self._parts()
        pipeline, aim = parts.pipeline, self._aim
        # Lightning stops at len(), and leaves the epoch's end untaken.
        if pipeline and aim and (aim[0] + 1, 0) == (epoch, batch) and self.kind is not Kind.OPAQUE:  # noqa: SIM102
            if pipeline.is_at_end(block=False):
                pipeline.pop()
                self._aim = (epoch, batch)
        if pipeline is None or self._aim != (epoch, batch):
            self._aim = None
            schedule = self._epochs.seeded(epoch, batch, parts.grouping)
            self._pipeline(parts).start(schedule)
            self._aim = (epoch, batch)

    def next(self, run: object) -> Any:
        if run is not self._run:
            if run is self._broken:
                raise RuntimeError("this epoch has failed, and its workers are gone; call iter() to start another")
            raise StopIteration
        if self._group:
            if not self.stream.is_same_caller():
                self.stream.hand_over(*self._group_on_device, counted=False)
            self._position.batch += 1
            return self._group.pop()
        arrived, is_first = time.perf_counter(), self._is_first
        self._is_first = False
        try:
            self.stream.arrive()
            staged = self._take(is_first)
        except BaseException:  # A dead worker, a timeout or Ctrl-C.
            self._broken = run
            self._stop()
            raise
        parcel, position = staged.parcel, self._position
        if not parcel.task.batches:
            position.finish()
            self.meter.end(arrived)
            self.end(run)
            raise StopIteration
        position.spent = True
        if parcel.error is not None:
            try:
                raise parcel.error
            finally:  # The traceback holds this frame. A cycle would keep the workers alive.
                parcel.error = None
        self.stream.hand_over(staged.done, staged.tensors, counted=not is_first)
        self.meter.add(parcel, arrived, is_first)
        if self._watch:
            self._watch.after_batch(staged, self.meter, self.stream.is_async)
        position.batch = parcel.task.number + 1
        if parcel.task.batches == 1:
            return staged.batch
        self._group = split(staged.batch, order.index_sampler(self.loader).batch_size)[::-1]
        self._group_on_device = (staged.done, staged.tensors)
        return self._group.pop()

    def _take(self, is_first: bool) -> Staged:
        position = self._position
        if is_first and self._seeded:
            self._follow_sampler()
            self._seek(*position.upcoming())
            self._epochs.tell_samplers(position.epoch)
        assert self.parts is not None and self.parts.pipeline is not None
        staged = self.parts.pipeline.pop()
        task = staged.parcel.task
        if task.batches:
            self._aim = (task.epoch.number, task.number + task.batches)
            return staged
        self._aim = None if self.kind is Kind.OPAQUE else (task.epoch.number + 1, 0)
        if is_first and position.batch and not position.chosen:  # A stream's state, saved on its last batch.
            position.finish()
            return self._take(True)
        return staged

    def is_at_end(self) -> bool:
        """Whether the batch just delivered was the epoch's last."""
        if self._group or self.parts is None or self.parts.pipeline is None:
            return not self._group
        if self.kind is Kind.MAP and (length := order.length_of(self.loader)) is not None and self.loader.in_order:
            return self._position.batch >= length
        return self.parts.pipeline.is_at_end(block=True)

    def end(self, run: object | None, *, dropped: bool = False) -> None:
        """The iterator is finished, replaced, or `dropped` by a `break`."""
        if run is None or run is not self._run or os.getpid() != self._owner:
            return
        self._run, self._group, self._group_on_device = None, [], (None, [])
        parts = self.parts
        if parts is None or parts.pipeline is None:
            return
        if not self._seeded:
            if not (parts.workers and self._keeps_seed):
                parts.stop()
        elif dropped and parts.workers and self._position.spent and not self._is_whole():
            self._aim = None
            self._seek(*self._position.upcoming())

    def _is_whole(self) -> bool:
        length = order.length_of(self.loader)
        return length is not None and self._position.batch >= length

    def _stop(self) -> None:
        self._run, self._group, self._aim, self._keeps_seed = None, [], None, False
        if self.parts is not None:
            self.parts.stop()

    def set_epoch(self, epoch: int) -> None:
        self._position.set_epoch(epoch, running=self._run is not None)
        self._announce = True
        self._epochs.tell_samplers(epoch)
        for holder in (self.loader, getattr(self.loader, "dataset", None)):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(epoch)  # type: ignore[union-attr]

    def state_dict(self) -> dict[str, Any]:
        if not self._seeded:
            return self._position.state({"seed": None}, None)
        if self.parts is None:
            self._follow_sampler()
        is_exact = self.kind in (Kind.MAP, Kind.GENERATED)
        return self._position.state(self._epochs.identity(), order.length_of(self.loader) if is_exact else None)

    def load_state_dict(self, state: Any) -> None:
        if self._position.load(state, self._epochs.identity()):
            self._epochs.tell_samplers(self._position.epoch)
            if self._run is not None and not self._is_first:
                self.end(self._run)

    def close(self) -> None:
        self._stop()
        if self.parts is not None:
            self.parts = None
            self._close_parts()


class Run:
    """One epoch's iterator. Dropping it, as `break` does, ends the epoch."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._token: object | None = None
        self._token = engine.begin()

    def __iter__(self) -> Run:
        return self

    def __next__(self) -> Any:
        return self._engine.next(self._token)

    def __len__(self) -> int:
        return len(self._engine.loader)

    def __del__(self) -> None:
        self._engine.end(self._token, dropped=True)
