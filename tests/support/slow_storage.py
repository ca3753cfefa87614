"""Runs a program for which one folder is a slow mount, and lets that program set the delay and see the counts."""

import os
import subprocess
from pathlib import Path

import numpy as np

_HEAD, _WORDS = 7, 7 + 3 * (1 << 17)


def environment(root, scratch):
    """For a process in which the files under `root` can be made slow."""
    library, state = Path(scratch, "slow_storage.so"), Path(scratch, "slow_storage.state")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-w", "-shared", "-fPIC", source, "-o", library, "-ldl", "-lpthread"], check=True)
    state.write_bytes(bytes(8 * _WORDS))
    return {**os.environ, "LD_PRELOAD": str(library), "SLOW_STORAGE_ROOT": str(root), "SLOW_STORAGE_STATE": str(state)}


def _state():
    return np.memmap(os.environ["SLOW_STORAGE_STATE"], np.int64)


def start_cold(seconds, *, forgets=False):
    """Empties the page cache and the counts. Storage that `forgets` keeps nothing between two opens."""
    state = _state()
    state[:] = 0
    state[:2] = round(seconds * 1e9), forgets


def counts():
    return dict(zip(("stats", "opens", "stats ahead", "opens ahead", "cold"), _state()[2:_HEAD].tolist()))
