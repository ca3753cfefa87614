"""What recording has saved, less what it has cost. Work is counted and never timed, so every run decides alike.

The unit is about a nanosecond on a recent core. Each place that saves or spends work says how much, and only the
ratios between those numbers matter.
"""

from __future__ import annotations

import threading


class Ledger:
    balance = 0.0
    shows = False  # Whether a sample has had an image that may differ from the stock one, however little.


class _Thread(threading.local):
    ledger = Ledger()  # Of the loader whose batch this thread made last.


current = _Thread()


def save(work: float) -> None:
    current.ledger.balance += work


def spend(work: float) -> None:
    current.ledger.balance -= work
