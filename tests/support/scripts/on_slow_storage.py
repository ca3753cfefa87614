"""Loads from a folder that slow_storage.c delays, and prints what happened in each case, as JSON."""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import file_datasets
import slow_storage
from file_datasets import KNOWN
from helpers import assert_same, epochs_of, generator_states, launched
from torch.utils.data import DataLoader

from prefetch import Cache, CudaPrefetcher, _core

root, scratch = map(Path, sys.argv[1:])
multiprocessing.set_start_method("fork")


def case(make, epochs=1, delay=0.01, forgets=False, workers=1, size=40, **options):
    """The counts of each epoch, all of which start with a cold page cache."""
    slow_storage.start_cold(0)
    loader, counts = DataLoader(make(root), size, shuffle=True, num_workers=workers), []
    want = [(epochs_of(loader, seed=epoch), generator_states()) for epoch in range(epochs)]
    with CudaPrefetcher(loader, "cpu", **options) as wrapped:
        for epoch in range(epochs):
            slow_storage.start_cold(delay, forgets=forgets)
            assert_same((epochs_of(wrapped, seed=epoch), generator_states()), want[epoch])
            report = wrapped.report()
            counts.append({**slow_storage.counts(), **report.as_dict(), "text": str(report)})
    return counts


class Sleeps(file_datasets.Wrapper):
    def __getitem__(self, index):
        time.sleep(0.002)
        return super().__getitem__(index)


class InBulk(file_datasets.Wrapper):
    """As Hugging Face's datasets are read."""

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def threads_as_they_fall_behind():
    """No file ever arrives, so this comes last."""
    slow_storage.start_cold(3600)
    fetcher, before, counts = _core.Fetcher(2, 10**6, 10**6), set(os.listdir("/proc/self/task")), []
    for sample, path in enumerate(sorted(root.glob("flat/*"))[:40], 1):
        fetcher.ask(sample, [(os.fsencode(path), False)])
    for sample in range(4):
        fetcher.reach(sample)
        counts.append(len(set(os.listdir("/proc/self/task")) - before))
        deadline = time.monotonic() + 30
        while slow_storage.counts()["stats ahead"] < counts[-1] and time.monotonic() < deadline:
            time.sleep(0.01)
    return counts


found = {kind: case(KNOWN[kind]) for kind in ("ImageFolder", "DataFrame", "mask", "cv2.imread")}
found["in bulk"] = case(lambda root: InBulk(KNOWN["list"](root)), size=80)
found["no workers"] = case(KNOWN["list"], workers=0)
found["hashed"] = case(file_datasets.hashed, 2, workers=2)
found["drawn"] = case(file_datasets.drawn, 2, 0.002)
found["forgets"] = case(KNOWN["list"], 1, 0.005, size=10, forgets=True)
found["quick"] = case(lambda root: Sleeps(KNOWN["list"](root)), delay=0)
found["off"] = case(KNOWN["list"], delay=0.001, read_files_ahead=False)
for kind in ("ImageFolder", "mask", "cv2.imread"):
    found[f"filling {kind}"] = case(KNOWN[kind], cache=Cache("disk", directory=scratch))
    found[f"cached {kind}"] = case(KNOWN[kind], cache=Cache("disk", directory=scratch))
for kind in ("ImageFolder", "mask"):
    found[f"stats of {kind}"] = case(
        KNOWN[kind], delay=0.002, cache=Cache("disk", directory=scratch), read_files_ahead=False
    )
for path in sorted(root.glob("images/*/*"))[::20]:
    path.touch()
found["mostly cached"] = case(KNOWN["ImageFolder"], cache=Cache("disk", directory=scratch))
with launched() as summary:
    loader = DataLoader(KNOWN["ImageFolder"](root), 40, num_workers=1)
    slow_storage.start_cold(0.01)
    list(loader)
    found["launched"] = [{**slow_storage.counts(), "text": summary()}]
found["threads"] = threads_as_they_fall_behind()
print(json.dumps(found))
