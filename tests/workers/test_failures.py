"""Exceptions, bad samples, killed workers, and what is left behind."""

import contextlib
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import SUPPORT, Draws, Stream, assert_same, write_folder
from torch.utils.data import DataLoader, SubsetRandomSampler, get_worker_info
from torchvision import transforms
from torchvision.datasets import ImageFolder

from prefetch import CudaPrefetcher

VICTIM = SUPPORT / "scripts" / "victim.py"


class Picky(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class Failing(Draws):
    def __init__(self, bad, error=None, size=22):
        super().__init__(size)
        self.bad, self.error = bad, error or ValueError("no good")

    def __getitem__(self, index):
        if index in self.bad:
            raise self.error
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("error", [KeyError("missing"), Picky(3, "picky")])
def test_an_exception_comes_at_its_batch_with_its_type_and_the_epoch_goes_on(error, workers):
    batches = iter(CudaPrefetcher(DataLoader(Failing({5}, error), 2, num_workers=workers), "cpu"))
    assert [next(batches)[0].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(type(error), match=r"missing|picky") as caught:
        next(batches)
    assert ("in __getitem__" in str(caught.value)) == (workers > 0)
    assert vars(caught.value) == vars(error)
    assert len(list(batches)) == 8


def test_errors_in_worker_init_fn_and_in_pickling_arrive():
    with pytest.raises(ZeroDivisionError):
        next(iter(CudaPrefetcher(DataLoader(Draws(), num_workers=1, worker_init_fn=lambda _: 1 / 0), "cpu")))
    with pytest.raises(Exception, match=r"pickle|local object"):
        next(iter(CudaPrefetcher(DataLoader(Draws(), num_workers=1, collate_fn=lambda _: lambda: 0), "cpu")))


@pytest.mark.filterwarnings("ignore:cuda-prefetch. sample")
def test_a_failing_sample_is_replaced_alike_at_any_worker_count_and_named():
    def run(workers):
        loader = DataLoader(Failing({3, 4, 20}), 4, shuffle=True, num_workers=workers)
        with CudaPrefetcher(loader, "cpu", seed=0, on_error="replace") as prefetcher:
            return [list(prefetcher) for _ in range(6)], prefetcher.report()

    batches, report = run(0)
    assert [len(batch[0]) for batch in batches[0]] == [4, 4, 4, 4, 4, 2]
    assert (report.failed, sorted(report.failures), report.failures["3"]) == (
        18,
        ["20", "3", "4"],
        "ValueError: no good",
    )
    assert_same(run(2)[0], batches)


def test_a_replacement_never_comes_from_outside_the_sampler():
    loader = DataLoader(Failing({3}, size=1000), 4, sampler=SubsetRandomSampler(range(8)))
    with pytest.warns(UserWarning, match="sample 3 was replaced"):
        seen = torch.cat([batch[0] for batch in CudaPrefetcher(loader, "cpu", on_error="replace")])
    assert len(seen) == 8
    assert set(seen.tolist()) == set(range(8)) - {3}


def test_a_corrupt_image_is_replaced_and_counted(tmp_path):
    dataset = ImageFolder(
        write_folder(tmp_path, 9), transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor()])
    )
    Path(dataset.samples[2][0]).write_bytes(b"")
    with CudaPrefetcher(DataLoader(dataset, 9, num_workers=1), "cpu", offload=True, on_error="replace") as loader:
        with pytest.warns(UserWarning, match="replaced"):
            assert len(next(iter(loader))[0]) == 9
        assert dataset.samples[2][0] in loader.report().failures["2"]


@pytest.mark.filterwarnings("ignore:cuda-prefetch. sample")
@pytest.mark.parametrize(("bad", "message"), [(range(5000), "so did all 16"), (range(4000, 5000), "over the 10%")])
def test_a_vanished_disk_does_not_become_an_epoch_of_repeats(bad, message):
    count = 0
    with pytest.raises(RuntimeError, match=message):
        for _ in CudaPrefetcher(DataLoader(Failing(bad, size=5000), 50), "cpu", on_error="replace"):
            count += 50
    assert count <= bad[0] + 100


def test_replace_is_refused_for_a_stream():
    with pytest.raises(ValueError, match="map-style"):
        CudaPrefetcher(DataLoader(Stream()), on_error="replace")


class Fatal(Draws):
    """Sample 9 kills its worker, the first `times` times."""

    def __init__(self, times):
        super().__init__()
        self.left = multiprocessing.RawValue("i", times)

    def __getitem__(self, index):
        if index == 9 and self.left.value and get_worker_info():
            self.left.value -= 1
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


@pytest.mark.timeout(60)
def test_a_dead_worker_raises_with_its_signal_and_the_next_epoch_works():
    loader = CudaPrefetcher(DataLoader(Fatal(1), 4, num_workers=2, persistent_workers=True), "cpu")
    batches = iter(loader)
    with pytest.raises(RuntimeError, match=r"worker 0 .*sample 9 .*SIGKILL. Most likely memory"):
        list(batches)
    with pytest.raises(RuntimeError, match="has failed"):
        next(batches)
    assert len(list(loader)) == 6
    loader.close()


def test_with_seed_a_killed_workers_batches_are_made_again():
    def run(times):
        with CudaPrefetcher(DataLoader(Fatal(times), 4, shuffle=True, num_workers=2), "cpu", seed=0) as loader:
            return [list(loader), list(loader)], loader.report().restarts

    with pytest.warns(UserWarning, match="SIGKILL.*restarted"):
        batches, restarts = run(2)
    assert restarts == 2
    assert_same(batches, run(0)[0])


@pytest.mark.filterwarnings("ignore:.*was restarted")
def test_a_batch_that_keeps_killing_its_worker_raises_naming_the_samples():
    with pytest.raises(RuntimeError, match=r"sample 9 of batch 2 \(samples \[8, 9, 10, 11\]\).*killed 3 workers"):
        list(CudaPrefetcher(DataLoader(Fatal(99), 4, num_workers=2), "cpu", seed=0))


def test_a_stream_raises_when_a_worker_dies_even_with_seed():
    class Dying(Stream):
        def __iter__(self):
            os._exit(3)

    with pytest.raises(RuntimeError, match="exited with code 3"):
        list(CudaPrefetcher(DataLoader(Dying(), num_workers=1), "cpu", seed=0))


def test_a_stuck_worker_is_named_at_timeout():
    class Stuck(Draws):
        def __getitem__(self, index):
            time.sleep(600 * (index == 7))
            return index

    others = set(multiprocessing.active_children())
    with pytest.raises(
        RuntimeError, match=r"timed out after 3 seconds: worker 1 \(pid \d+\) is stuck reading sample 7"
    ):
        list(CudaPrefetcher(DataLoader(Stuck(), 2, num_workers=2, timeout=3), "cpu"))
    for worker in set(multiprocessing.active_children()) - others:
        worker.join(30)  # On a busy machine, one that was killed may take a moment to go. It would sleep for 600.
        assert not worker.is_alive()


def held():
    maps = Path("/proc/self/maps").read_text(encoding="utf-8")
    return psutil.Process().num_fds(), len(multiprocessing.active_children()), maps.count("memfd:prefetch")


@pytest.mark.parametrize("how", ["break", "error", "close", "drop"])
def test_nothing_is_left_behind(how):
    gc.collect()
    before = held()
    gc.disable()
    try:
        loader = CudaPrefetcher(
            DataLoader(Failing({4}), num_workers=2), "cpu", seed=None if how in ("break", "error") else 0
        )
        with contextlib.suppress(ValueError):
            for _ in loader:
                if how != "error":
                    break
        if how in ("break", "error"):
            assert held()[1] == before[1]
        if how == "close":
            loader.close()
        else:
            del loader
        assert held() == before
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("method", "end"),
    [("fork", "SIGINT"), ("fork", "SIGTERM"), ("fork", "SIGKILL"), ("fork", "raise"), ("forkserver", "SIGKILL")],
)
def test_no_worker_outlives_its_parent_even_if_stuck(method, end):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-W", "ignore", VICTIM, method, end]
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True, preexec_fn=hear_ctrl_c) as parent:
        try:
            assert parent.stdout.readline() == "ready\n"
            family = psutil.Process(parent.pid).children(recursive=True)
            assert len(family) >= 2
            if end == "raise":
                print(file=parent.stdin, flush=True)
            else:
                (os.killpg if end == "SIGINT" else os.kill)(parent.pid, getattr(signal, end))
            deadline = time.monotonic() + 60  # The workers would sleep for ten times that.
            while any(map(is_alive, family)):
                assert time.monotonic() < deadline
                time.sleep(0.05)
            assert parent.stderr.read().count("Traceback") == (end in ("SIGINT", "raise"))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


def hear_ctrl_c():
    """A shell starts background jobs with it ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_tight_machine_works_or_says_what_to_change():
    result = subprocess.run([sys.executable, "-W", "ignore", VICTIM, "tight"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "cannot start 120 workers" in result.stdout
    assert "ulimit -n" in result.stdout
    assert "ulimit -v" in result.stdout
