"""Which files a sample will open, and the threads that fetch them. test_files_ahead.py has the two together."""

import dataclasses
import itertools
import os
import random
import time
from unittest import mock

import file_datasets
import numpy as np
import pytest
import torch
from file_datasets import KNOWN
from torch.utils.data import DataLoader, Dataset

from prefetch import CudaPrefetcher, _core, _opens
from prefetch.readers.ahead import templates
from prefetch.readers.ahead.files import FilesAhead
from prefetch.readers.ahead.guesses import Guesses
from prefetch.readers.ahead.seen import SeenFiles
from prefetch.readers.ahead.verdict import Verdict

COUNT = 150


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return file_datasets.write(tmp_path_factory.mktemp("files"), COUNT)


@pytest.fixture
def seen():
    files = SeenFiles()
    yield files
    files.close()


def epoch(dataset, guesses, order):
    """How many samples had a file that was not guessed."""
    missed = 0
    for index in order:
        guessed, opened = guesses.of(index), _opens.start()
        dataset[index]
        paths = _opens.stop(opened)
        missed += not set(paths) <= set(guessed)
        guesses.correct(index, paths)
    return missed


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("shuffle", [False, True], ids=["in order", "shuffled"])
@pytest.mark.parametrize("kind", KNOWN)
def test_a_few_samples_tell_the_files_of_the_rest(root, kind, shuffle, monkeypatch):
    """Storage is taken to be slow throughout, so no clock has a say."""
    monkeypatch.setattr(FilesAhead, "_judge", lambda *_: None)
    monkeypatch.setattr("prefetch.readers.ahead.files.times_slept", itertools.count().__next__)
    monkeypatch.setattr("prefetch.readers.ahead.files.SLOW", 1e-300)
    monkeypatch.setattr(
        "prefetch.readers.ahead.files.time", mock.Mock(perf_counter=time.perf_counter, thread_time=float)
    )
    monkeypatch.setattr(templates, "time", mock.Mock(thread_time=float, monotonic=float))
    dataset, files = KNOWN[kind](root), 2 if "mask" in kind else 1
    torch.manual_seed(0)
    with CudaPrefetcher(DataLoader(dataset, 25, shuffle), "cpu") as loader:
        list(loader)
        report = loader.report()
    assert report.right_guesses >= files * (len(dataset) - (3 if kind in ("ImageFolder", "list") else 10))
    assert report.guesses <= 1.25 * report.right_guesses
    assert getattr(dataset, "calls", len(dataset)) == len(dataset)


def test_one_epoch_tells_the_files_that_no_template_gives(root, seen):
    dataset, order = file_datasets.hashed(root), random.Random(0).sample(range(COUNT), COUNT)
    assert epoch(dataset, Guesses(dataset, seen), order) == COUNT
    assert epoch(dataset, Guesses(dataset, seen), order[::-1]) == 0
    dataset.ids.reverse()
    assert epoch(dataset, Guesses(dataset, seen), order) == COUNT
    assert epoch(dataset, Guesses(dataset, seen), order) == 0


def test_nothing_is_stored_for_the_samples_that_a_template_gives(root, seen):
    dataset = KNOWN["mask"](root)
    epoch(dataset, Guesses(dataset, seen), range(COUNT))
    assert sum(bool(seen.get(index)) for index in range(COUNT)) <= 4


def test_guesses_that_miss_are_not_trusted_and_those_that_partly_hit_are(root, seen):
    random.seed(0)
    for make, is_trusted in ((file_datasets.drawn, False), (file_datasets.triplets, True)):
        guesses = Guesses(dataset := make(root), seen)
        for _ in range(3):
            epoch(dataset, guesses, range(COUNT))
        assert guesses.are_trusted == is_trusted
    assert sum(guesses.of(index) == (str(root / "flat" / dataset.names[index]),) for index in range(COUNT)) > 130


def test_guessing_runs_none_of_the_users_code(root, seen):
    calls = []

    def spying(base):
        def spy(name):
            return lambda *args: calls.append(name) or getattr(base, name)(*args)

        names = ("__getitem__", "__len__", "__iter__", "__getattribute__", "__str__", "__eq__", "__bool__", "keys")
        return type("Spy", (base,), {name: spy(name) for name in names if hasattr(base, name)})

    class Spied(spying(Dataset)):
        lazy = property(lambda self: calls.append("property"))

    class Hidden:
        __dict__ = property(lambda self: calls.append("__dict__"))

    class Array(np.ndarray):
        def __array_finalize__(self, other):
            calls.append("array")

    dataset, names = Spied(), sorted(os.listdir(root / "flat"))
    vars(dataset).update(
        other=spying(object)(), table=spying(dict)(a=spying(tuple)((1, 2))), names=spying(list)(names), inner=Spied()
    )
    vars(dataset).update(hidden=Hidden(), array=np.ones((150, 2)).view(Array))
    guesses, calls[:] = Guesses(dataset, seen), []
    for index in (3, 70, 9):
        guesses.correct(index, [f"{root}/flat/{names[index]}", f"/nowhere/{index * index}"])
    assert guesses.of(100) == (f"{root}/flat/{names[100]}",)
    assert calls == []


def test_a_search_that_finds_nothing_is_cut_short(seen, monkeypatch):
    """Clips from a random start, with many numbers beside them. Each look at the clock counts as 10 microseconds."""
    looks, draws = itertools.count(), random.Random(0)
    monkeypatch.setattr(templates, "time", mock.Mock(thread_time=lambda: next(looks) * 1e-5, monotonic=float))
    boxes = [[[draws.randrange(300) for _ in range(4)] for _ in range(60)] for _ in range(64)]
    guesses = Guesses(file_datasets.Own("", None, size=64, boxes=boxes), seen)
    for index in range(64):
        start = draws.randrange(200)
        guesses.correct(index, [f"/videos/{index}/{frame:05}.jpg" for frame in range(start, start + 16)])
    assert 1000 < next(looks) < 20_000


def test_an_error_that_cannot_be_changed_passes(root):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    def paths(self, index):
        raise Frozen

    with CudaPrefetcher(DataLoader(file_datasets.Own(root, paths), 2), "cpu") as loader, pytest.raises(Frozen):
        list(loader)


def test_a_batch_sampler_may_yield_generators(root):
    class Slow(file_datasets.Wrapper):
        def __getitem__(self, index):
            time.sleep(0.002)
            return super().__getitem__(index), index

    batches = [iter(range(start, start + 10)) for start in range(0, 40, 10)]
    with CudaPrefetcher(DataLoader(Slow(KNOWN["list"](root)), batch_sampler=batches), "cpu") as loader:
        assert torch.cat([indices for _, indices in loader]).tolist() == list(range(40))


@pytest.mark.parametrize(
    ("first", "unaided", "aided", "a_file", "goes_on"),
    [
        (10, 10, 0.6, 20, True),
        (0.3, 10, 0.6, 20, True),  # The first file happened to be quick.
        (20, 20, 10, 20, True),  # Opening still takes its time.
        (60, 60, 50, 10, True),  # The dataset also waits for something else.
        (500, 16, 16, 16, False),  # The storage keeps nothing, and the first sample imported a library.
        (2, 2, 2, 0, False),  # The files are quick, and the dataset sleeps.
    ],
)
def test_the_verdict_does_not_rest_on_the_first_sample(first, unaided, aided, a_file, goes_on):
    verdict, controls, is_on = Verdict(first / 1e3), 0, True
    for sample in range(1, 1000):
        is_control = verdict.wants_controls and sample % 6 == 0
        controls += is_control
        verdict.add(1, (unaided if is_control else aided) / 1e3, has_files=True, is_aided=not is_control)
        if not (is_on := verdict.goes_on(sample, sample * a_file / 1e3)):
            break
    assert is_on == goes_on
    assert is_on or sample < 200
    assert controls < (1 if (first, aided) == (10, 0.6) else 60)


def settled(fetcher, files):
    deadline = time.monotonic() + 60
    while fetcher.counts()[0] < files and time.monotonic() < deadline:
        time.sleep(0.01)
    return fetcher.counts()[:2]


def test_only_regular_files_are_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").write_bytes(bytes(100))
    pipe = os.open(tmp_path / "pipe", os.O_RDWR | os.O_NONBLOCK)
    os.write(pipe, b"for the dataset")
    fetcher = _core.Fetcher(4, 10**6, 10**6)
    paths = [tmp_path / "pipe", tmp_path, tmp_path / "missing", "/dev/zero", tmp_path / "file"]
    fetcher.ask(1, [(os.fsencode(path), True) for path in paths])
    assert settled(fetcher, 5) == (5, 100)
    assert os.read(pipe, 100) == b"for the dataset"
    os.close(pipe)


def test_the_bytes_ahead_are_bounded(tmp_path):
    for name, size in (*((str(sample), 300_000) for sample in range(10)), ("video", 10**10)):
        with open(tmp_path / name, "wb") as file:
            file.truncate(size)
    fetcher = _core.Fetcher(1, 10**6, 10**6)
    for sample in range(1, 9):
        fetcher.ask(sample, [(os.fsencode(tmp_path / str(sample)), True)])
    assert settled(fetcher, 4) == (4, 900_000)
    fetcher.reach(2)
    assert settled(fetcher, 6) == (6, 1_500_000)
    fetcher.reach(8)
    fetcher.ask(9, [(os.fsencode(tmp_path / "video"), True), (os.fsencode(tmp_path / "9"), False)])
    assert settled(fetcher, 8) == (8, 1_500_000 + (128 << 10))


def test_a_file_that_many_samples_open_is_read_once(tmp_path):
    (tmp_path / "shard").write_bytes(bytes(1000))
    fetcher = _core.Fetcher(4, 10**6, 10**6)
    for sample in range(1, 50):
        fetcher.ask(sample, [(os.fsencode(tmp_path / "shard"), True)])
    assert settled(fetcher, 49) == (49, 1000)
