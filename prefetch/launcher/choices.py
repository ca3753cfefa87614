"""The options of the command line and of install()."""

from __future__ import annotations

from typing import NamedTuple

CACHES, DECODERS = ("host", "device", "disk"), ("cpu", "gpu")


class Choices(NamedTuple):
    cache: str | None = None
    decode: str = "cpu"
    verdicts: str = ""  # With --compare, the file to which each process that compares adds its exit code.
