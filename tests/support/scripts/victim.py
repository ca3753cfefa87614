"""Run by test_failures.py: victim.py CASE. It prints "ready" once its workers are at work."""

import ctypes
import multiprocessing
import os
import resource
import sys
import time

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

from prefetch import CudaPrefetcher


class Stuck(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index > 1:
            ctypes.PyDLL(None).sleep(600)  # In C, holding the GIL.
        return index


class Large(Dataset):
    def __len__(self):
        return 600

    def __getitem__(self, index):
        return {str(key): torch.full((10 if key else 200_000,), index) for key in range(20)}


def stuck(method, then):
    batches = iter(CudaPrefetcher(DataLoader(Stuck(), num_workers=2, multiprocessing_context=method), "cpu"))
    next(batches), next(batches)
    time.sleep(0.2)
    print("ready", flush=True)
    if then == "raise":
        sys.stdin.readline()
        raise KeyError("the training loop failed")
    next(batches)


def tight():
    multiprocessing.set_start_method("fork")
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    kept = []
    for batch in CudaPrefetcher(DataLoader(Large(), 10, num_workers=8)):
        kept.append([batch[str(key)] for key in range(1, 20)])
        with open("/proc/self/maps", encoding="utf-8") as maps:
            assert "/dev/shm" not in maps.read()
    assert [int(parts[0][0, 0]) for parts in kept] == list(range(0, 600, 10))
    try:
        iter(CudaPrefetcher(DataLoader(Large(), num_workers=120)))
    except OSError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (64 << 20), resource.RLIM_INFINITY))
    try:
        list(CudaPrefetcher(DataLoader(Large(), 10, num_workers=1), "cpu"))
    except OSError as error:
        print(error)


if __name__ == "__main__":
    tight() if sys.argv[1] == "tight" else stuck(*sys.argv[1:])
