"""The ring's calls to the CUDA driver, without a GPU, against a stand-in for it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda.py uses the real driver")

PROGRAM = """
import ctypes, json, sys
import torch
from torch.utils.data import DataLoader
from prefetch import CudaPrefetcher

driver = ctypes.CDLL(sys.argv[1])
for cycle in range(100):
    growing = [torch.ones(30_000 * size) for size in (1, 1, 3, 3, 9, 9)]
    with CudaPrefetcher(DataLoader(growing, num_workers=1), "cpu") as loader:
        batches = iter(loader)
        loader._engine.parts.ring.lock_for = 3
        for _ in range(1 + cycle % 6):
            next(batches)
names = "count_locks", "count_refusals", "count_still_locked", "mask_of_devices"
print(json.dumps({name: getattr(driver, name)() for name in names}))
"""


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).parent / "native" / "fake_driver.cpp"
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
    return json.loads(
        subprocess.run([sys.executable, "-c", PROGRAM, library], check=True, stdout=subprocess.PIPE).stdout
    )


def test_a_hundred_open_and_close_cycles_unlock_all_that_they_lock(calls):
    assert calls["count_locks"] > 300
    assert calls["count_refusals"] == calls["count_still_locked"] == 0


def test_pages_are_locked_in_the_context_of_the_prefetchers_own_gpu(calls):
    assert calls["mask_of_devices"] == 1 << 3
