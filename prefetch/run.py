"""The iterator that iter() returns. engine.py says what always holds."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from .assembly import Assembly
from .epochs.policy import EpochPolicy
from .epochs.schedule import Schedule
from .monitor.meter import Meter
from .readers.base import Source
from .readers.checks import Checks
from .transport.feed import Closed
from .transport.packing import Batch
from .transport.pipeline import Pipeline
from .transport.stream import Stream

Result = TypeVar("Result")

_LINGER_SECONDS = 5.0  # As long as torch's iterator would take to notice that its workers are gone.

exiting = threading.Event()  # The engines are being closed because the program has ended.


class Owner(Protocol):
    """What an iterator needs of the engine that made it."""

    loader: Any
    policy: EpochPolicy
    meter: Meter
    checks: Checks | None
    parts: Assembly | None
    lock: threading.RLock
    waiting_in: int | None

    @property
    def is_closing(self) -> bool: ...

    def launch(self, schedule: Schedule) -> Pipeline: ...

    def release(self, pipeline: Pipeline, *, goes_on: bool) -> None: ...

    def fail(self, pipeline: Pipeline | None) -> None: ...

    def close(self) -> None: ...


class Run:
    """One epoch. Dropping it, as `break` does, ends the epoch."""

    def __init__(self, engine: Owner) -> None:
        self._engine, self._pid = engine, os.getpid()
        self._position = engine.policy.position
        self._pipeline: Pipeline | None = None
        self._refusal = ""  # Why next() raises, once there is no pipeline. Without one it stops.
        self._values: list[Any] = []  # What is left of the last Batch, last first. Rows come several to a Batch.
        self._taken = 0

    def follow(self, pipeline: Pipeline, source: Source, stream: Stream) -> None:
        self._pipeline, self._source, self._stream, self._taken = pipeline, source, stream, 0
        self.schedule, self._last_pipeline = pipeline.schedule, weakref.ref(pipeline)

    @property
    def is_running(self) -> bool:
        return self._pipeline is not None

    @property
    def processes(self) -> list[Any]:
        """Persistent workers outlast the epoch."""
        pipeline = self._last_pipeline()
        return [] if pipeline is None else pipeline.feed.processes()

    @property
    def has_delivered(self) -> bool:
        return self._taken > 0

    def __iter__(self) -> Run:
        return self

    def __len__(self) -> int:
        return len(self._engine.loader)

    def __next__(self) -> Any:
        values = self._values
        if not values:
            values = self._guarded(self._take)
        elif not self._stream.is_same_caller():
            self._stream.hand_over(*self._on_device, counted=False)
        self._position.batch += 1
        return values.pop()

    def is_at_end(self) -> bool:
        """Whether the batch just delivered was the epoch's last."""
        if self._values or self._pipeline is None:
            return not self._values
        return self._guarded(self._pipeline.is_at_end)

    def _guarded(self, work: Callable[[], Result]) -> Result:
        engine = self._engine
        try:
            with engine.lock:
                engine.waiting_in = threading.get_ident()
                try:
                    return work()
                except Closed:
                    raise StopIteration from None
                finally:
                    engine.waiting_in = None
                    if engine.is_closing:
                        engine.close()
        except StopIteration:
            # It would start another epoch, and a thread that is inside torch when Python ends it aborts the process.
            if exiting.is_set() and threading.current_thread().daemon:
                time.sleep(_LINGER_SECONDS)
            raise

    def _take(self) -> list[Any]:
        engine, arrived, is_first = self._engine, time.perf_counter(), not self._taken
        vars(self).pop("_on_device", None)
        batch = self._pop(is_first)
        task, position = batch.task, self._position
        if not task.batches:
            if engine.policy.finish(is_empty=is_first):
                return self._take()
            engine.meter.end(arrived)
            self.leave()
            raise StopIteration
        position.spent = True
        self._taken += task.batches
        if batch.error is not None:
            try:
                raise batch.error
            finally:  # The traceback holds this frame. A cycle would keep the workers alive.
                batch.error, batch.task = None, task._replace(error=None)
                del task
        assert batch.stats is not None and batch.rebuild is not None
        self._stream.hand_over(batch.done, batch.tensors, counted=not is_first)
        value = batch.rebuild(list(batch.tensors))
        engine.meter.add(batch.stats, task.batches, arrived, is_first)
        self._source.after_batch(self._taken)
        if engine.checks:
            assert engine.parts is not None
            engine.checks.after_batch(self._source, batch, engine.meter, engine.parts.images)
        position.batch = task.number
        if self._stream.is_async or task.batches > 1:  # side_stream.py says why it is held.
            self._on_device = batch.done, batch.tensors
        if task.batches == 1:
            return [value]
        self._values = [*self._source.split(value)][::-1]
        return self._values

    def _pop(self, is_first: bool) -> Batch:
        engine = self._engine
        if self._pipeline is None:
            raise RuntimeError(self._refusal) if self._refusal else StopIteration
        try:
            schedule = engine.policy.reopen(self._source.order()) if is_first else None
            if schedule is not None:
                engine.release(self._pipeline, goes_on=False)
                self._pipeline = engine.launch(schedule)
            self._stream.arrive()
            return self._pipeline.pop()
        except Closed:
            raise
        except BaseException:  # A dead worker, a timeout or Ctrl-C.
            engine.fail(self._pipeline)
            self.forget("this epoch has failed, and its workers are gone; call iter() to start another")
            raise

    def forget(self, refusal: str = "") -> None:
        """Stop, with the pipeline seen to by somebody else."""
        if self._pipeline is not None:
            self._refusal = refusal
        self._pipeline, self._values = None, []
        vars(self).pop("_on_device", None)

    def leave(self, refusal: str = "") -> None:
        pipeline = self._pipeline
        self.forget(refusal)
        if pipeline is not None and not pipeline.is_closed:
            self._engine.release(pipeline, goes_on=self._position.spent and not refusal)

    def __del__(self) -> None:
        if self._pipeline is not None and self._pid == os.getpid():  # In a forked child, the epoch is the parent's.
            with self._engine.lock:
                self.leave()
