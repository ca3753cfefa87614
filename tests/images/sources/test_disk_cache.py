"""The cache on disk, and the host cache that ranks share. Whatever befalls them, the batches are the unwrapped ones."""

import contextlib
import fcntl
import json
import lzma
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import signal
import stat
import subprocess
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import SUPPORT, assert_matches_unwrapped, assert_same, epochs_of, launched, picture, write_folder
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision import datasets
from torchvision import transforms as v1

from prefetch import ArrayDataset, Cache, CudaPrefetcher, _core, _file_lock
from prefetch.images.sources.cache import disk, encoded, formats, reader

PIXELS = sum(3 * 500 * (375 - number) for number in range(12))  # Of the `photos`.
STORED = Path(__file__).parents[2] / "states" / "disk-cache-1"


def recipe():
    return v1.Compose([v1.RandomResizedCrop(64), v1.RandomHorizontalFlip(), v1.PILToTensor()])


class Own(Dataset):
    def __init__(self, root):
        self.paths, self.transform = sorted(Path(root).glob("*/*")), recipe()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


DATASETS = {"ImageFolder": lambda root: datasets.ImageFolder(root, recipe()), "own": Own}
both = pytest.mark.parametrize("kind", DATASETS)


@pytest.fixture(autouse=True)
def _settled(photos):
    time.sleep(max(0, 0.05 - (time.time() - max(path.stat().st_ctime for path in photos.glob("*/*")))))


def files_in(directory):
    (folder,) = directory.glob("images-v1-*")
    return folder / "table", folder / "pixels"


def run(root, directory, kind="ImageFolder", epochs=1, workers=0, device="cpu", max_bytes=None):
    """A new run, which must match the unwrapped loader. It gives the decoder and the warnings."""

    def make():
        return DataLoader(DATASETS[kind](root), 4, shuffle=True, num_workers=workers)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = assert_matches_unwrapped(make, device, epochs, cache=Cache("disk", max_bytes, directory=directory))
    return plan.decoder, [str(warning.message) for warning in caught if "the cache in" in str(warning.message)]


def start(function, *args):
    process = multiprocessing.Process(target=function, args=args)
    process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join(300)
    return [process.exitcode for process in processes]


def in_one_thread(function, *args):
    """torch's threads do not survive a fork."""
    torch.set_num_threads(1)
    function(*args)


@both
def test_a_later_run_decodes_nothing(photos, tmp_path, kind, device):
    assert finish(start(in_one_thread, run, photos, tmp_path, kind)) == [0]
    assert run(photos, tmp_path, kind, 2, 2, device) == ("cache", [])
    assert PIXELS < files_in(tmp_path)[1].stat().st_size < 1.01 * PIXELS


def test_the_default_folder_is_the_users_and_private(photos, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    loader = DataLoader(DATASETS["ImageFolder"](photos), 4)
    with CudaPrefetcher(loader, "cpu", cache="disk") as cached:
        list(cached)
        table, pixels = files_in(tmp_path / ".cache" / "cuda-prefetch")
        assert f"12 images, 6.69 MB, in {table.parent}" in str(cached.plan())
    assert [stat.S_IMODE(path.stat().st_mode) for path in (table.parent, table, pixels)] == [0o700, 0o600, 0o600]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    with launched(cache="disk") as summary:
        list(loader)
        assert "The cache holds 12 images" in summary()
    assert files_in(tmp_path / "other" / "cuda-prefetch")[1].stat().st_size > PIXELS


def test_spawned_workers_share_it(photos, tmp_path):
    dataset, cache = DATASETS["ImageFolder"](photos), Cache("disk", directory=tmp_path)
    assert_matches_unwrapped(
        lambda: DataLoader(dataset, 4, num_workers=1, multiprocessing_context="spawn"), cache=cache
    )
    assert run(photos, tmp_path) == ("cache", [])


def test_bad_settings_are_refused(tmp_path):
    with pytest.raises(ValueError, match='directory= is for Cache\\("disk"\\)'):
        Cache("host", directory=tmp_path)
    with pytest.raises(ValueError, match="in that folder, give"):
        CudaPrefetcher([1], "cpu", cache="./scratch")
    with pytest.raises(TypeError, match="a folder's path"):
        Cache("disk", directory=3)
    with pytest.raises(ValueError, match="arrays need no decoding"):
        CudaPrefetcher(DataLoader(ArrayDataset(np.ones(4)), 2), "cpu", cache="disk")
    assert pickle.loads(pickle.dumps(Cache("disk", directory=tmp_path))).directory == tmp_path


def test_runs_at_the_same_time_hold_one_copy(photos, tmp_path):
    assert finish(*(start(in_one_thread, run, photos, tmp_path) for _ in range(4))) == [0] * 4
    assert files_in(tmp_path)[1].stat().st_size < 1.01 * PIXELS
    assert run(photos, tmp_path) == ("cache", [])


def test_when_full_it_keeps_what_it_has(photos, tmp_path):
    assert run(photos, tmp_path, max_bytes=PIXELS // 2)[1] == []
    before = files_in(tmp_path)[1].read_bytes()
    cache = Cache("disk", PIXELS // 2, directory=tmp_path)
    assert "MB, full, in" in str(assert_matches_unwrapped(lambda: DataLoader(Own(photos), 4), cache=cache))
    assert 0.4 * PIXELS < len(before) <= PIXELS // 2
    assert run(photos, tmp_path, "own", 2, max_bytes=PIXELS // 2)[1] == []
    assert files_in(tmp_path)[1].read_bytes() == before
    run(photos, tmp_path)
    assert run(photos, tmp_path, max_bytes=1) == ("cache", [])


def test_by_default_it_takes_half_of_the_free_disk_and_says_when_that_is_full(photos, tmp_path, monkeypatch):
    for kind in DATASETS:
        taken = sum(path.stat().st_size for path in tmp_path.glob("*/pixels"))
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=PIXELS - taken: mock.Mock(free=free))
        (warning,) = run(photos, tmp_path, kind, 2, 2)[1]
        assert "half of the free disk" in warning
        assert 0.4 * PIXELS < files_in(tmp_path)[1].stat().st_size < 0.51 * PIXELS


@both
def test_a_copy_of_the_data_is_known_by_its_bytes(photos, tmp_path, kind):
    run(photos, tmp_path, kind)
    assert run(shutil.copytree(photos, tmp_path / "copy"), tmp_path, kind, max_bytes=1) == ("cache", [])


@both
def test_files_that_change_or_go_between_runs_show(tmp_path, kind, monkeypatch):
    """The same relative path, size and modification time."""
    for turn in range(3):
        (folder := tmp_path / str(turn % 2) / "data" / "a").mkdir(parents=True, exist_ok=True)
        for number in range(4):
            picture(70, 80, 10 * turn + number).save(folder / f"{number}.bmp")
            os.utime(folder / f"{number}.bmp", ns=(10**18, 10**18))
        time.sleep(0.05)
        monkeypatch.chdir(folder.parents[1])
        assert [run("data", tmp_path, kind)[0] for _ in range(2)] == ["pillow", "cache"]
    loader = DataLoader(DATASETS[kind]("data"), 4)
    (folder / "2.bmp").unlink()
    with (
        CudaPrefetcher(loader, "cpu", cache=Cache("disk", directory=tmp_path)) as cached,
        pytest.raises(FileNotFoundError),
    ):
        list(cached)


def killed_in_write(root, directory, number):
    """Halfway through its write of that number."""
    write, writes = os.pwrite, iter(range(10**6))

    def cut_off(fd, data, at):
        if next(writes) == number:
            write(fd, data[: len(data) // 2], at)
            os.kill(os.getpid(), signal.SIGKILL)
        return write(fd, data, at)

    os.pwrite = cut_off
    run(root, directory, "own")


@pytest.mark.parametrize("number", [0, *range(13, 25)])
def test_a_kill_in_the_middle_of_any_write_costs_only_time(photos, tmp_path, number):
    assert finish(start(in_one_thread, killed_in_write, photos, tmp_path, number)) == [-signal.SIGKILL]
    assert len(run(photos, tmp_path, "own")[1]) <= 1
    assert run(photos, tmp_path, "own") == ("cache", [])


def test_runs_that_are_killed_beside_one_that_goes_on(tmp_path):
    root = write_folder(tmp_path / "data", 200)
    survivor = start(in_one_thread, run, root, tmp_path, "own", 3)
    for _ in range(6):
        victim = start(in_one_thread, run, root, tmp_path, "ImageFolder", 100)
        size = lambda: sum(path.stat().st_size for path in tmp_path.glob("images-*/pixels"))  # noqa: E731
        before, deadline = size(), time.monotonic() + 1
        while size() == before and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(random.random() / 50)
        victim.kill()
        assert finish(victim) == [-signal.SIGKILL]
    assert finish(survivor) == [0]
    assert run(root, tmp_path)[1] == []
    assert run(root, tmp_path) == ("cache", [])


def scribble(path, start=0):
    draws, size = random.Random(0), path.stat().st_size
    with open(path, "r+b") as file:
        for _ in range(40):
            file.seek(at := draws.randrange(start, size))
            byte = file.read(1)[0]
            file.seek(at)
            file.write(bytes([byte ^ 1 << draws.randrange(8)]))


def swap_halves(path):
    data = path.read_bytes()
    path.write_bytes(data[len(data) // 2 :] + data[: len(data) // 2])


RECORDS = 8 * disk.Disk.buckets
HARM = {
    "pixels emptied": lambda table, pixels: os.truncate(pixels, 0),
    "pixels cut short": lambda table, pixels: os.truncate(pixels, PIXELS // 2),
    "pixels changed": lambda table, pixels: scribble(pixels),
    "pixels moved": lambda table, pixels: swap_halves(pixels),
    "pixels deleted": lambda table, pixels: pixels.unlink(),
    "table emptied": lambda table, pixels: os.truncate(table, 0),
    "table cut short": lambda table, pixels: os.truncate(table, table.stat().st_size - 2000),
    "table changed": lambda table, pixels: scribble(table, RECORDS),
    "table overwritten": lambda table, pixels: table.write_bytes(random.Random(0).randbytes(10**5) * 700),
    "table deleted": lambda table, pixels: table.unlink(),
    "folder deleted": lambda table, pixels: shutil.rmtree(table.parent),
}


@both
@pytest.mark.parametrize("when", ["between runs", "in mid-run"])
@pytest.mark.parametrize("harm", HARM)
def test_harm_to_its_files_costs_time_and_one_warning(photos, tmp_path, harm, when, kind):
    run(photos, tmp_path, kind)
    loader = DataLoader(DATASETS[kind](photos), 2, shuffle=True, num_workers=2 * (when == "in mid-run"))
    want, got = epochs_of(loader, 3), []
    if when == "between runs":
        HARM[harm](*files_in(tmp_path))
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with CudaPrefetcher(loader, "cpu", cache=Cache("disk", directory=tmp_path)) as cached:
            for _ in range(3):
                for batch in cached:
                    got.append(batch)
                    if len(got) == 1 and when == "in mid-run":
                        HARM[harm](*files_in(tmp_path))
    assert_same(got, [batch for epoch in want for batch in epoch])
    assert len([warning for warning in caught if "cuda-prefetch" in str(warning.message)]) <= 1
    for _ in range(3):
        decoder, _ = run(photos, tmp_path, kind)
    assert decoder == "cache"


def test_damage_is_noticed_on_the_way_to_a_gpu(photos, tmp_path, device):
    run(photos, tmp_path)
    swap_halves(files_in(tmp_path)[1])
    (warning,) = run(photos, tmp_path, device=device)[1]
    assert "was damaged" in warning


def test_a_seal_notices_any_flipped_bit_and_a_row_out_of_place():
    for size in (1, 63, 64, 65, 200):
        for rows in (bytes(2 * size), random.Random(0).randbytes(2 * size)):
            sealed = _core.sealed(rows, 2, 5)
            assert _core.is_sealed(sealed, 2, 5) and _core.is_sealed(sealed[size + 8 :], 1, 6)
            assert not any(_core.is_sealed(*bad) for bad in ((sealed, 2, 4), (sealed[:-1], 2, 5), (b"", 2, 5)))
            number = int.from_bytes(sealed, "little")
            flipped = ((number ^ 1 << bit).to_bytes(len(sealed), "little") for bit in range(8 * len(sealed)))
            assert not any(_core.is_sealed(data, 2, 5) for data in flipped)


def test_a_limit_on_the_size_of_files_gives_one_warning(photos, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6 * 10**7, before[1]))
    try:
        (warning,) = run(photos, tmp_path, epochs=2, workers=2)[1]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "File too large" in warning


def test_a_folder_that_cannot_be_made_gives_one_warning(photos, tmp_path):
    (tmp_path / "file").touch()
    (warning,) = run(photos, tmp_path / "file", epochs=2, workers=2)[1]
    assert "Not a directory" in warning and "directory=..." in warning


def test_another_users_folder_is_not_read(photos, tmp_path, monkeypatch):
    run(photos, tmp_path)
    files_in(tmp_path)[0].parent.rename(tmp_path / "images-v1-user4321")
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    decoder, (warning,) = run(photos, tmp_path)
    assert decoder != "cache" and "another user" in warning


def on_a_small_disk(root, directory):
    """It runs where it may mount, and prints what each run gave."""
    directory = Path(directory)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "none", directory], check=True)
    loader = DataLoader(DATASETS["own"](root), 2, num_workers=1, prefetch_factor=1)
    want = epochs_of(loader, 2)
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with CudaPrefetcher(loader, "cpu", cache=Cache("disk", directory=directory)) as cached:
            batches = iter(cached)
            first = next(batches)
            with contextlib.suppress(OSError):
                (directory / "checkpoint").write_bytes(bytes(20 << 20))
            assert_same([[first, *batches], list(cached)], want)
    found = {"fills": [str(warning.message) for warning in caught], "full": run(root, directory, "own", 2, 2)}
    (directory / "checkpoint").unlink()
    found["freed"] = [run(root, directory, "own") for _ in range(2)][-1]
    subprocess.run(["mount", "-o", "remount,ro,bind", directory], check=True)
    found["read-only"] = run(root, directory, "own")
    found["read-only, other images"] = run(root, directory, "ImageFolder", 2, 2)
    print(json.dumps(found))


def test_a_disk_that_fills_up_or_is_read_only(photos, tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "mount", "-t", "tmpfs", "none", tmp_path]).returncode:
        pytest.skip("this machine lets nobody mount a file system")
    code = "import sys, multiprocessing as m, test_disk_cache as t; m.set_start_method('fork'); "
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), str(SUPPORT), os.environ.get("PYTHONPATH")]))
    command = [*unshare, sys.executable, "-c", f"{code}t.on_a_small_disk(*sys.argv[1:])", photos, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths}, cwd=photos)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert ["No space left" in warning for warning in found["fills"] if "cuda-prefetch" in warning] == [True]
    assert len(found["full"][1]) <= 1
    assert found["freed"] == found["read-only"] == ["cache", []]
    assert ["Read-only" in warning for warning in found["read-only, other images"][1]] == [True]


def test_a_suspended_run_does_not_hold_up_the_others(photos, tmp_path, monkeypatch):
    run(photos, tmp_path, "own")
    has_lock = multiprocessing.Event()

    def hold():
        fcntl.lockf(os.open(files_in(tmp_path)[0], os.O_RDWR), fcntl.LOCK_EX)
        has_lock.set()
        signal.pause()

    monkeypatch.setattr(_file_lock, "PATIENCE", 0.05)
    holder = start(hold)
    try:
        assert has_lock.wait(60)
        assert run(photos, tmp_path, "own") == ("cache", [])
        assert run(photos, tmp_path)[0] != "cache"
    finally:
        holder.kill()
        finish(holder)


def test_another_version_is_left_alone(photos, tmp_path):
    (later := tmp_path / f"images-v2-user{os.geteuid()}").mkdir()
    (later / "table").write_bytes(b"from a later release")
    assert [run(photos, tmp_path)[1] for _ in range(2)] == [[], []]
    assert {path.name: path.read_bytes() for path in later.iterdir()} == {"table": b"from a later release"}
    assert files_in(tmp_path)[1].stat().st_size > PIXELS


def as_anywhere(folder, monkeypatch):
    """Three files, and all that differs between machines set to what it was when the stored cache was filled."""
    monkeypatch.setattr(encoded, "_pillows_version", lambda: b"any Pillow")
    monkeypatch.setattr(encoded, "signature_of", lambda status: 1)
    monkeypatch.setattr(os, "getcwdb", lambda: b"/proc/self/cwd")
    for module in (formats, reader):
        monkeypatch.setattr(module, "loading_of", lambda image: b"any tile")
    monkeypatch.chdir(folder)
    Path("data/a").mkdir(parents=True)
    for number in range(3):
        pixels = bytes(at * (number + 3) % 251 for at in range(30 * 20 * 3))
        Path(f"data/a/{number}.ppm").write_bytes(b"P6 30 20 255 " + pixels)


@both
def test_a_cache_of_version_1_still_opens(tmp_path, monkeypatch, kind):
    """With its names and its headers, so that no file is read."""
    as_anywhere(tmp_path, monkeypatch)
    (folder := tmp_path / f"images-v1-user{os.geteuid()}").mkdir()
    for name in ("table", "pixels"):
        (folder / name).write_bytes(lzma.decompress((STORED / f"{name}.xz").read_bytes()))
    loader = DataLoader(DATASETS[kind]("data"), 3)
    want = epochs_of(loader)
    for path in Path("data/a").iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    with CudaPrefetcher(loader, "cpu", cache=Cache("disk", directory=tmp_path)) as cached:
        assert_same(epochs_of(cached), want)


def test_a_table_that_loses_its_end_keeps_the_rest(photos, tmp_path):
    run(photos, tmp_path)
    table, pixels = files_in(tmp_path)
    os.truncate(table, table.stat().st_size - 1)
    assert run(photos, tmp_path) == ("cache", [])
    assert pixels.stat().st_size < 1.01 * PIXELS


def test_the_collector_may_close_one_cache_while_another_is_locked(photos, tmp_path, monkeypatch):
    earlier = CudaPrefetcher(DataLoader(DATASETS["own"](photos), 4), "cpu", cache=Cache("disk", directory=tmp_path))
    list(earlier)
    table, write = earlier._engine.parts.cache.index._backing.table, disk.Disk.write
    closed = []
    monkeypatch.setattr(table, "close", lambda close=table.close, **how: closed.append(close(**how)))
    monkeypatch.setattr(disk.Disk, "write", lambda *args: earlier.close() or write(*args))
    assert run(photos, tmp_path)[1] == []
    assert len(closed) == 1


def as_rank(rank, root, job, barrier, results):
    os.environ.update(RANK=str(rank), WORLD_SIZE="4", LOCAL_WORLD_SIZE="4", MASTER_PORT=str(job))
    dataset = DATASETS["ImageFolder"](root)
    sampler = DistributedSampler(dataset, 4, rank)
    loader = DataLoader(dataset, 3, sampler=sampler, num_workers=rank % 2)
    barrier.wait(120)
    with CudaPrefetcher(loader, "cpu", cache="host") as cached:
        for epoch in range(4):
            sampler.set_epoch(epoch)
            assert_same(epochs_of(cached), epochs_of(loader))
            assert epoch == 0 or cached._engine.meter.last.decoders == {"cache"}
            if epoch == 2 and rank == 0:
                break
            barrier.wait(120)
        memory = os.fstat(cached._engine.parts.cache.index._backing.table.fd)
        results.put((memory.st_ino, cached.report().memory["cache"]))
    if rank == 0:  # The others go on after it has closed its own.
        barrier.wait(120)
        barrier.wait(120)


def test_four_ranks_hold_one_copy_in_memory(photos):
    barrier, results = multiprocessing.Barrier(4), multiprocessing.SimpleQueue()
    ranks = [start(in_one_thread, as_rank, rank, photos, os.getpid(), barrier, results) for rank in range(4)]
    assert finish(*ranks) == [0] * 4
    ((_, size),) = {results.get() for _ in ranks}
    assert PIXELS < size < 1.01 * PIXELS


def test_ranks_share_only_within_a_job_and_the_last_frees_the_memory(photos, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")

    def opened(job, max_bytes=None):
        monkeypatch.setenv("MASTER_PORT", f"{os.getpid()}{job}")
        cached = CudaPrefetcher(DataLoader(DATASETS["own"](photos), 4), "cpu", cache=Cache("host", max_bytes))
        list(cached)
        return cached

    first, second, other_job = opened(1), opened(1), opened(2)
    assert [each.plan().decoder == "cache" for each in (first, second, other_job)] == [False, True, False]
    handle = os.dup(second._engine.parts.cache.index._backing.table.fd)
    first.close()
    assert os.fstat(handle).st_size
    second.close()
    assert not os.fstat(handle).st_size
    os.close(handle)
    other_job.close()
    with opened(1, PIXELS // 2) as one, opened(1, PIXELS // 2):
        assert 0.4 * PIXELS < one.report().memory["cache"] <= PIXELS // 2
