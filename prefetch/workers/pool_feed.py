"""Hands tasks to the workers at torch's pace, and takes their batches in order.

When an epoch has no more tasks to hand out, the workers start on a guess of the next one. The real
next epoch is always scheduled afresh, and the guessed batches are kept only if its first tasks are
the very same. So reading ahead can waste work, but cannot change a batch.
"""

from __future__ import annotations

import functools
import threading
import time
from collections import Counter, deque
from typing import Any

from torch.utils.data import DataLoader

from .._errors import warn
from .._torch_private import keeps_order
from ..epochs.schedule import Schedule, Task
from ..transport import tree
from ..transport.feed import Closed
from ..transport.packing import Batch
from ..transport.ring import Ring
from .loop import PACKING, read_outcome
from .pool import Assignment, Pool, cause_of_death

_CHECK_SECONDS = 0.1  # Between looks at whether the workers live.
_BUSY_SECONDS = 0.001  # Between looks at a copy or a socket that a worker is waiting for.
_DEATHS_PER_BATCH = 3


class PoolFeed:
    def __init__(self, pool: Pool, ring: Ring, loader: DataLoader[Any], closing: threading.Event) -> None:
        self._pool = pool
        self._ring = ring
        self._closing = closing
        self._is_stream = pool.reader.is_stream
        self._budget = pool.size * (loader.prefetch_factor or 2)
        self._keeps_order = keeps_order(loader)
        self._timeout = loader.timeout
        # A set_epoch may act outside its worker, so it must not run before the last epoch's batches are made.
        self._overlaps_epochs = not hasattr(pool.reader.dataset, "set_epoch")
        self._pending: deque[Assignment] = deque()
        self._guess: Schedule | None = None
        self._early: list[Assignment] = []  # Of the guess.
        self._restarts = 0
        self._deaths: Counter[int] = Counter()
        self._checked = time.monotonic()

    def start(self, schedule: Schedule) -> None:
        early, self._early, self._guess = self._early, [], None
        self._schedule, self._has_guessed = schedule, False
        self._in_order = self._keeps_order or schedule.epoch.repeatable
        self._can_remake = schedule.epoch.repeatable and not self._is_stream
        self._active, self._last_worker = list(range(self._pool.size)), -1
        self._pending.clear()
        self._undelivered = 0
        tasks = [task for _ in early if (task := schedule.pull()) is not None]
        if early and len(tasks) == len(early) and all(map(_is_same, tasks, (ahead.task for ahead in early))):
            self._ring.states.raise_floor(early[0].ticket)
            schedule.epoch = early[0].task.epoch  # The workers know the pass by its serial.
            self._pending.extend(early)
            self._undelivered, self._last_worker = len(early), early[-1].worker
        else:
            self._ring.drop_unread()
            for task in tasks:
                self._hand_out(task)
        self._top_up()

    def _hand_out(self, task: Task) -> None:
        self._undelivered += 1
        if task.is_work:
            self._last_worker = self._next_worker()
            self._pending.append(self._pool.submit(self._last_worker, task))
        else:
            self._pending.append(Assignment(task, -1, -1, -1))

    def _top_up(self) -> None:
        schedule = self._schedule
        while schedule.is_open and self._undelivered < self._budget:
            self._hand_out((schedule.pull() if self._active else None) or schedule.end())
        if not schedule.is_open and (self._overlaps_epochs or len(self._pending) <= 1):
            self._read_on()

    def _read_on(self) -> None:
        if not self._has_guessed:
            self._has_guessed, self._guess = True, self._schedule.guess_next()
        # The end of this epoch is among the undelivered, and takes no worker's time.
        while self._guess is not None and len(self._early) + max(self._undelivered - 1, 0) < self._budget:
            task = self._guess.pull()
            if task is None or not task.is_work:
                self._guess = None
            else:
                self._early.append(self._pool.submit(len(self._early) % self._pool.size, task))

    def _next_worker(self) -> int:
        if not self._in_order:
            loads = Counter(assigned.worker for assigned in self._pending)
            return min(self._active, key=loads.__getitem__)
        return next((worker for worker in self._active if worker > self._last_worker), self._active[0])

    def delivered(self) -> None:
        self._undelivered -= 1
        self._top_up()

    def leave_epoch(self) -> None:
        self._pending.clear()
        self._undelivered = 0
        self._ring.states.raise_floor(self._early[0].ticket if self._early else self._ring.new_ticket())
        self._read_on()

    def take(self, *, block: bool) -> Batch | None:
        ring, since = self._ring, time.monotonic()
        while self._pending:
            ring.reclaim()
            is_sending = self._pool.flush()
            seen = ring.states.published()
            assigned, size = self._first_ready()
            if assigned is not None:
                batch = self._open(assigned, size)
                if batch is not None:
                    return batch
                since = time.monotonic()
                continue
            now = time.monotonic()
            if now - self._checked >= _CHECK_SECONDS and (block or self._can_remake):
                self._checked = now
                self._check_workers()
            if not block:
                break
            if self._closing.is_set():
                raise Closed
            if 0 < self._timeout < now - since:
                raise self._timed_out()
            ring.states.wait(seen, _BUSY_SECONDS if is_sending or ring.is_copying else _CHECK_SECONDS)
        return None

    def _first_ready(self) -> tuple[Assignment | None, int]:
        for place, assigned in enumerate(self._pending):
            if assigned.worker < 0:
                return (self._pending.popleft(), 0) if place == 0 else (None, 0)
            size = self._ring.states.take(assigned.slot, assigned.ticket)
            if size >= 0:
                del self._pending[place]
                return assigned, size
            if self._in_order:
                break
        return None, 0

    def _open(self, assigned: Assignment, size: int) -> Batch | None:
        """None for an outcome that nobody is to see."""
        task, worker, slot, _ = assigned
        if worker < 0:
            return Batch(task, error=task.error)
        memory = self._ring.open(slot, size)
        try:
            stats, packed, structure, failure = read_outcome(memory[0], size)
        except Exception as error:
            return Batch(task, error=error, slot=slot)
        if self._is_stream:
            has_ended = packed is None and failure is None
            if has_ended and worker in self._active:
                self._active.remove(worker)
            numbered = None if has_ended else self._schedule.number_streamed(task)
            if numbered is None:
                self._ring.release(slot)
                self.delivered()
                return None
            task = numbered
        if failure is not None:
            return Batch(task, error=failure.exception(), slot=slot)
        stats.worker, stats.restarts, self._restarts = worker, self._restarts, 0
        return Batch(task, stats, None, packed, functools.partial(tree.loads, structure), slot, memory)

    def _describe(self, assigned: Assignment) -> str:
        place, task = self._ring.states.progress(assigned.slot), assigned.task
        if self._is_stream:
            return "reading its stream"
        if not isinstance(task.index, (list, tuple)):
            return f"making batch {task.number} (samples {task.index!r:.300})"
        sample = f"reading sample {task.index[place]!r} of" if 0 <= place < len(task.index) else "making"
        return f"{sample} batch {task.number} (samples {list(task.index)!r:.2000})"

    def _check_workers(self) -> None:
        for worker, code in self._pool.dead():
            its_own = (assigned for assigned in (*self._pending, *self._early) if assigned.worker == worker)
            lost = [assigned for assigned in its_own if not self._ring.states.holds(assigned.slot, assigned.ticket)]
            doing = f", while {self._describe(lost[0])}," if lost else ""
            cause = cause_of_death(
                code, in_users_code=bool(lost) and self._ring.states.progress(lost[0].slot) != PACKING
            )
            message = f"DataLoader worker {worker} (pid {self._pool.pid(worker)}){doing} {cause}."
            if not self._can_remake:
                raise RuntimeError(message if self._is_stream else f"{message} With seed=, a worker is restarted.")
            if lost:
                self._deaths[lost[0].ticket] += 1
                if self._deaths[lost[0].ticket] >= _DEATHS_PER_BATCH:
                    raise RuntimeError(f"{message} This batch has now killed {_DEATHS_PER_BATCH} workers.")
            self._pool.restart(worker, lost)
            self._restarts += 1
            warn(f"{message} It was restarted, and its batches are being made again.")

    def _timed_out(self) -> RuntimeError:
        stuck = self._pending[0]
        message = (
            f"DataLoader timed out after {self._timeout} seconds: worker {stuck.worker} (pid "
            f"{self._pool.pid(stuck.worker)}) is stuck {self._describe(stuck)}. If it is only slow, raise timeout."
        )
        return RuntimeError(message)

    def processes(self) -> list[Any]:
        return self._pool.processes()

    def close(self) -> None:
        self._pool.close()


def _is_same(task: Task, other: Task) -> bool:
    if not task.is_work or (task.epoch[:-1], task.number) != (other.epoch[:-1], other.number):  # But for the serial.
        return False
    one, two = (index.tolist() if hasattr(index, "tolist") else index for index in (task.index, other.index))
    try:
        return type(task.index) is type(other.index) and bool(one == two)
    except (ValueError, RuntimeError):  # They hold arrays.
        return False
