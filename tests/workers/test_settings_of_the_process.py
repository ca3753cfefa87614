"""Limits and defaults that a cluster or a script has set, and who is blamed for a fault."""

import contextlib
import errno
import os
import re
import resource
import signal
import socket
import time
from pathlib import Path

import pytest
import torch
from helpers import assert_matches_unwrapped
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

from prefetch import Cache, CudaPrefetcher, _triton
from prefetch.workers import loop

RECIPE = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])


@contextlib.contextmanager
def largest_file(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(("size", "workers"), [(100 * 10**9, 4), (10**10, 0), (10**8, 2)])
def test_a_limit_on_the_size_of_files_changes_nothing(folder, size, workers):
    dataset = datasets.ImageFolder(folder, RECIPE)
    with largest_file(size):
        make = lambda: DataLoader(dataset, 4, num_workers=workers)  # noqa: E731
        plan = assert_matches_unwrapped(make, epochs=2, cache=Cache("host", 10**12))
    assert "24 images" in str(plan)


def test_a_batch_that_the_limit_leaves_no_room_for_names_it():
    loader = DataLoader([torch.zeros(30 << 20, dtype=torch.uint8)], num_workers=2)
    with largest_file(10**8), CudaPrefetcher(loader, "cpu") as wrapped, pytest.raises(ValueError, match="ulimit -f"):
        list(wrapped)


def test_workers_outlast_a_default_time_out_for_sockets():
    socket.setdefaulttimeout(0.02)
    try:
        with CudaPrefetcher(DataLoader(range(40), 2, num_workers=2), "cpu") as loader:
            batches = iter(loader)
            first = next(batches)
            time.sleep(0.5)
            assert torch.cat([first, *batches]).tolist() == list(range(40))
    finally:
        socket.setdefaulttimeout(None)


def test_shared_memory_is_left_out_of_core_dumps(folder):
    with CudaPrefetcher(DataLoader(datasets.ImageFolder(folder, RECIPE), 4), "cpu", cache="host") as loader:
        next(iter(loader))
        mappings = re.findall(r"memfd:prefetch-(\w+).*?VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text(), re.S)
    assert {name for name, _ in mappings} >= {"ring", "cache"}
    assert all("dd" in flags.split() for _, flags in mappings)


def _fail(*args):
    raise RuntimeError("ours")


def _crash(*args):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGSEGV)


@pytest.mark.parametrize(("name", "fault"), [("Epoch", _fail), ("pack", _crash)])
def test_a_fault_of_ours_is_not_blamed_on_the_dataset(monkeypatch, name, fault):
    monkeypatch.setattr(loop, name, fault)
    with pytest.raises(RuntimeError, match="cuda-prefetch's"):
        list(CudaPrefetcher(DataLoader(range(4), num_workers=1, multiprocessing_context="fork"), "cpu"))


def test_running_out_of_descriptors_is_no_bad_sample():
    class Leaking(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            if index == 2:
                raise OSError(errno.EMFILE, "Too many open files")
            return index

    with pytest.raises(OSError, match="Too many open files"):
        list(CudaPrefetcher(DataLoader(Leaking(), 4), "cpu", on_error="replace"))


def test_a_compiler_is_asked_for_only_if_there_is_none(monkeypatch):
    assert "TRITON_CACHE_DIR" in _triton.way_out(OSError(errno.ENOSPC, "No space left on device"))
    assert "report this" in _triton.way_out(RuntimeError("ptxas failed"))
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "C compiler" in _triton.way_out(RuntimeError("ptxas failed"))
