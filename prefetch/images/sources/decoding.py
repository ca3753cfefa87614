"""What the sources of one loader share while they decode."""

from __future__ import annotations

from ...monitor.stats import BatchStats


class Decoding:
    def __init__(self) -> None:
        self.stats = BatchStats()
        self.is_reading = False  # As opposed to packing what was read.
        self.reads_again = False  # Whether a file has had to be decoded twice.
