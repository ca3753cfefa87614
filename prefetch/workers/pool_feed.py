"""Hands tasks to the workers at torch's pace, and takes their outcomes in order."""

from __future__ import annotations

import functools
import time
from collections import Counter, deque
from typing import NamedTuple

from .._errors import warn
from ..epochs.schedule import Schedule
from ..readers.kinds import Kind
from ..transport import tree
from ..transport.feed import Feed
from ..transport.packing import Parcel
from ..transport.ring import Ring
from .fetch import Job
from .loop import Order, Report
from .pool import Pool, cause_of_death

_CHECK_SECONDS = 0.1  # Between looks at whether the workers live.
_BUSY_SECONDS = 0.001  # Between looks at a copy or a socket that a worker is waiting for.
_DEATHS_PER_BATCH = 3


class _Handed(NamedTuple):
    worker: int  # -1 for the end of an epoch.
    order: Order


class PoolFeed(Feed):
    def __init__(self, pool: Pool, ring: Ring, job: Job, *, budget: int, in_order: bool, timeout: float) -> None:
        self.pool = pool
        self._restarts = 0
        self._ring = ring
        self._is_stream = job.kind is Kind.STREAM
        self._can_remake = job.seeded and not self._is_stream
        self._budget = budget
        self._in_order = in_order
        self._timeout = timeout
        self._pending: deque[_Handed] = deque()
        self._deaths: Counter[int] = Counter()
        self._checked = time.monotonic()

    def start(self, schedule: Schedule) -> None:
        self._ring.drop_unread()
        self._pending.clear()
        self.schedule = schedule
        self._undelivered = 0
        self._open_epoch()
        self._top_up()

    def _open_epoch(self) -> None:
        self._active = list(range(self.pool.size))
        self._last_worker = -1

    def _top_up(self) -> None:
        while self._undelivered < self._budget:
            task = self.schedule.pull() if self._active else self.schedule.end_epoch()
            if task is None:
                return
            self._undelivered += 1
            if task.batches:
                worker = self._last_worker = self._next_worker()
                self._pending.append(_Handed(worker, self.pool.submit(worker, task)))
            else:
                self._pending.append(_Handed(-1, Order(task, -1, -1)))
                if self._is_stream:
                    self._open_epoch()

    def _next_worker(self) -> int:
        if not self._in_order:
            loads = Counter(handed.worker for handed in self._pending)
            return min(self._active, key=loads.__getitem__)
        return next((worker for worker in self._active if worker > self._last_worker), self._active[0])

    def delivered(self) -> None:
        self._undelivered -= 1
        self._top_up()

    def take(self, *, block: bool) -> Parcel | None:
        ring, since = self._ring, time.monotonic()
        while self._pending:
            ring.reclaim()
            is_sending = self.pool.flush()
            seen = ring.states.published()
            handed, size = self._first_ready()
            if handed is not None:
                parcel = self._open(handed, size)
                if parcel is not None:
                    return parcel
                since = time.monotonic()
                continue
            now = time.monotonic()
            if now - self._checked >= _CHECK_SECONDS and (block or self._can_remake):
                self._checked = now
                self._check_workers()
            if not block:
                break
            if 0 < self._timeout < now - since:
                raise self._timed_out()
            ring.states.wait(seen, _BUSY_SECONDS if is_sending or ring.is_copying else _CHECK_SECONDS)
        return None

    def _first_ready(self) -> tuple[_Handed | None, int]:
        for place, handed in enumerate(self._pending):
            if handed.worker < 0:
                return (self._pending.popleft(), 0) if place == 0 else (None, 0)
            size = self._ring.states.take(handed.order.slot, handed.order.ticket)
            if size >= 0:
                del self._pending[place]
                return handed, size
            if self._in_order:
                break
        return None, 0

    def _open(self, handed: _Handed, size: int) -> Parcel | None:
        """None for an outcome that nobody is to see."""
        task, slot, _ = handed.order
        if handed.worker < 0:
            return Parcel(task)
        memory = self._ring.open(slot, size)
        try:
            stats, manifest, structure, failure = Report.read(memory[0], size)
        except Exception as error:
            return Parcel(task, error=error, slot=slot)
        if self._is_stream:
            has_ended = manifest is None and failure is None
            numbered = None if has_ended else self._numbered(task)
            is_current = self.schedule.is_open and task.epoch is self.schedule.epoch
            if has_ended and is_current and handed.worker in self._active:
                self._active.remove(handed.worker)
            if numbered is None:
                self._ring.release(slot)
                self.delivered()
                return None
            task = numbered
        if failure is not None:
            return Parcel(task, error=failure.exception(), slot=slot)
        rebuild, restarts, self._restarts = functools.partial(tree.loads, structure), self._restarts, 0
        return Parcel(task, stats, None, manifest, rebuild, slot, memory, handed.worker, restarts)

    def _unfinished(self, worker: int) -> list[Order]:
        orders = (handed.order for handed in self._pending if handed.worker == worker)
        return [order for order in orders if not self._ring.states.holds(order.slot, order.ticket)]

    def _describe(self, order: Order) -> str:
        place, index = self._ring.states.progress(order.slot), order.task.index
        if self._is_stream:
            return "reading its stream"
        if not isinstance(index, (list, tuple)):
            return f"making batch {order.task.number} (samples {index!r:.300})"
        sample = f"reading sample {index[place]!r} of" if 0 <= place < len(index) else "making"
        return f"{sample} batch {order.task.number} (samples {list(index)!r:.2000})"

    def _check_workers(self) -> None:
        for worker, code in self.pool.dead():
            orders = self._unfinished(worker)
            doing = f", while {self._describe(orders[0])}," if orders else ""
            message = f"DataLoader worker {worker} (pid {self.pool.pid(worker)}){doing} {cause_of_death(code)}."
            if not self._can_remake:
                raise RuntimeError(message if self._is_stream else f"{message} With seed=, a worker is restarted.")
            if orders:
                self._deaths[orders[0].ticket] += 1
                if self._deaths[orders[0].ticket] >= _DEATHS_PER_BATCH:
                    raise RuntimeError(f"{message} This batch has now killed {_DEATHS_PER_BATCH} workers.")
            self.pool.restart(worker, orders)
            self._restarts += 1
            warn(f"{message} It was restarted, and its batches are being made again.")

    def _timed_out(self) -> RuntimeError:
        worker, order = self._pending[0]
        return RuntimeError(
            f"DataLoader timed out after {self._timeout} seconds: worker {worker} (pid {self.pool.pid(worker)}) "
            f"is stuck {self._describe(order)}. If it is only slow, raise timeout."
        )

    def close(self) -> None:
        self.pool.close()
