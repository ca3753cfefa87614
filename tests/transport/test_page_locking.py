"""How often the ring page-locks, and its calls to CUDA's and HIP's drivers against a stand-in for them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SUPPORT
from torch.utils.data import DataLoader

from prefetch import CudaPrefetcher, _core
from prefetch.transport.ring import Ring

# The extension alone, since importing torch would take most of the time.
PROGRAM = """
import ctypes, json, os, sys
driver = ctypes.CDLL(sys.argv[1])
sys.path.append(sys.argv[2])
import _core

file = _core.memory_file("test")
os.ftruncate(file, 1 << 20)
for cycle in range(99):
    mapping = _core.Mapping(file, 0, 1 << 20)
    assert mapping.lock(3) == ""
    [mapping.unlock, mapping.discard, lambda: None][cycle % 3]()
    del mapping
found = {"refusal": _core.Mapping(file, 0, 1 << 20).lock(99), "last_error": 0, "current": 0}
if hasattr(driver, "hipGetDevice"):
    current = ctypes.c_int()
    driver.hipGetDevice(ctypes.byref(current))
    found.update(last_error=driver.hipGetLastError(), current=current.value)
names = "count_locks", "count_refusals", "count_still_locked", "mask_of_devices"
print(json.dumps(found | {name: getattr(driver, name)() for name in names}))
"""


@pytest.mark.parametrize(("name", "macro"), [("libcuda.so.1", "CUDA"), ("libamdhip64.so.7", "HIP")])
def test_the_driver_unlocks_all_that_it_locks_on_the_rings_own_gpu(tmp_path, name, macro):
    library, source = tmp_path / name, SUPPORT / "native" / "fake_driver.cpp"
    flags = ["-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{name}", f"-D{macro}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
    command = [sys.executable, "-c", PROGRAM, library, Path(_core.__file__).parent]
    assert json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) == {
        "count_locks": 99,
        "count_refusals": 0,
        "count_still_locked": 0,
        "mask_of_devices": 1 << 3,
        "refusal": "invalid device ordinal",
        "last_error": 0,
        "current": 0,
    }


def locks_and_misfits(monkeypatch, sizes, slots):
    """The most locks of any slot, the share of batches in unlocked memory, and the bytes locked at the end."""
    ring, locks, misfits = Ring(slots, 0), [0] * slots, 0
    for number, size in enumerate(sizes):
        slot = number % slots
        monkeypatch.setattr(_core.Mapping, "lock", lambda *_, slot=slot: locks.__setitem__(slot, locks[slot] + 1))
        array, _ = ring.open(slot, int(size))
        assert len(array) >= int(size)
        misfits += array is not ring._opened[slot].array
        ring.release(slot)
    held = ring.bytes
    ring.close()
    return max(locks), misfits / len(sizes), held


@pytest.mark.parametrize("slots", [2, 4, 16])
def test_batches_of_lognormal_size_lock_a_slot_three_times_at_most(monkeypatch, slots):
    for seed in range(5):
        sizes = 4e6 * np.random.default_rng(seed).lognormal(0, 0.7, 5000)
        locks, misfits, held = locks_and_misfits(monkeypatch, sizes, slots)
        assert locks <= 3
        assert misfits < 0.05
        assert held < 1.5 * slots * sizes.max()


def test_the_locked_memory_follows_a_lasting_change_of_size(monkeypatch):
    locks, misfits, held = locks_and_misfits(monkeypatch, np.repeat([4e6, 8e6, 16e6, 32e6, 4e6], 1100), 2)
    assert locks <= 5
    assert misfits < 0.01
    assert held < 2 * 1.2 * 4e6


def test_a_rare_huge_batch_arrives_whole_and_leaves_nothing_behind(gpu):
    rows = [torch.arange(size) for size in (10, 10, 20_000, 20_000, 10, 2_000_000, *[10] * 8)]
    with CudaPrefetcher(DataLoader(rows, None, num_workers=1)) as loader:
        assert all(torch.equal(got.cpu(), want) for got, want in zip(loader, rows, strict=True))
        assert gpu.counts["page-lock"] == 4
        assert os.fstat(loader._engine.parts.ring.memory.file.fd).st_blocks * 512 < 8e6
