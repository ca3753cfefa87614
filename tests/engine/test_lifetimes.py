"""Iterators, threads, forks and signals."""

import gc
import multiprocessing
import os
import signal
import subprocess
import threading
import time
import warnings
import weakref

import pytest
import torch
from helpers import Draws, assert_same, epochs_of, seed_all
from torch.utils.data import DataLoader, Dataset

from prefetch import CudaPrefetcher


@pytest.mark.parametrize("settings", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_a_second_iterator_does_what_it_does_unwrapped(settings, device):
    def run(loader):
        seed_all()
        return list(zip(loader, loader))

    with CudaPrefetcher(DataLoader(range(12), 2, True, **settings), device) as loader:
        assert_same(run(loader), run(DataLoader(range(12), 2, True, **settings)), device)


def test_with_seed_the_iterator_before_raises():
    loader = CudaPrefetcher(DataLoader(range(9)), "cpu", seed=0)
    first = iter(loader)
    next(first)
    assert len(list(loader)) == 9
    with pytest.raises(RuntimeError, match=r"a second iter\(\)"):
        next(first)


@pytest.mark.parametrize("is_loader_new", [False, True])
def test_wrapping_anew_with_the_same_seed_warns_unless_the_epoch_is_set(is_loader_new):
    plain = DataLoader(Draws(), 4, shuffle=True)

    def wrapped():
        return CudaPrefetcher(DataLoader(plain.dataset, 22, shuffle=True) if is_loader_new else plain, "cpu", seed=0)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        next(iter(wrapped()))
        list(wrapped())
        list(CudaPrefetcher(DataLoader(plain.dataset, 22), "cpu", seed=0))  # Validation on the same data.
        told = wrapped()
        told.set_epoch(1)
        list(told)
    with pytest.warns(UserWarning, match="already run epoch 0"):
        list(wrapped())


@pytest.mark.filterwarnings("error::ResourceWarning", "error::pytest.PytestUnraisableExceptionWarning")
def test_an_owner_in_a_cycle_is_collected_with_its_workers():
    class Trainer:
        def __init__(self):
            plain = DataLoader(range(8), 2, num_workers=1, collate_fn=self.keep)
            self.loader = CudaPrefetcher(plain, "cpu", seed=0, batch_transform=self.keep)
            self.batches = iter(self.loader)

        def keep(self, batch):
            return batch

    gc.collect()
    before, trainer = set(multiprocessing.active_children()), Trainer()
    assert next(trainer.batches) == [0, 1]
    gone = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert (gone(), set(multiprocessing.active_children())) == (None, before)


def in_a_child(work):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(work()))
    child.start()
    child.join()
    assert child.exitcode == 0
    return ours.recv()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_forked_child_gets_workers_of_its_own_and_leaves_the_parents(persistent):
    def make():
        return DataLoader(Draws(8), 2, num_workers=1, persistent_workers=persistent)

    def draws_of(loader):
        return [batch[1].tolist() for epoch in epochs_of(loader, 2) for batch in epoch]

    def work():
        with pytest.raises(RuntimeError, match="before a fork"):
            next(running)
        return draws_of(loader)

    with CudaPrefetcher(make(), "cpu") as loader:
        running = iter(loader)
        next(running)
        assert in_a_child(work) == draws_of(make())
        assert [batch[0].tolist() for batch in running] == [[2, 3], [4, 5], [6, 7]]


class Waiting(Dataset):
    """Sample 1 says that it has begun, takes a while, and says that it has ended."""

    def __init__(self, seconds=1.0):
        self.stage, self.seconds = multiprocessing.RawValue("i", 0), seconds

    def __len__(self):
        return 50

    def __getitem__(self, index):
        if index == 1:
            self.stage.value = 1
            time.sleep(self.seconds)
            self.stage.value = 2
        return index

    def wait(self):
        while not self.stage.value:
            time.sleep(0.01)


def test_break_lets_a_busy_worker_finish_its_sample():
    dataset = Waiting()
    for _ in CudaPrefetcher(DataLoader(dataset, num_workers=1), "cpu"):
        dataset.wait()
        break
    assert dataset.stage.value == 2


@pytest.mark.parametrize("closer", ["thread", "signal handler"])
def test_close_while_next_is_waiting(closer):
    dataset, main = Waiting(), threading.get_ident()
    loader = CudaPrefetcher(DataLoader(dataset, num_workers=1), "cpu", seed=0)
    handler = signal.signal(signal.SIGUSR1, lambda *_: loader.close())
    close = loader.close if closer == "thread" else lambda: signal.pthread_kill(main, signal.SIGUSR1)
    batches, thread = iter(loader), threading.Thread(target=lambda: dataset.wait() or close())
    try:
        thread.start()
        got = [int(batch) for batch in batches]
        thread.join()
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert got == list(range(len(got)))
    dataset.seconds = 0
    assert len(list(loader)) == 50
    loader.close()


class Shelling(Waiting):
    def __getitem__(self, index):
        with subprocess.Popen(["sleep", "600" if index == 0 else "0"]) as program:
            self.stage.value = program.pid
        return program.returncode


def test_ctrl_c_ends_the_datasets_program_and_its_batch_is_not_delivered():
    dataset, handler = Shelling(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with CudaPrefetcher(DataLoader(dataset, num_workers=1), "cpu") as loader:
            batches = iter(loader)
            dataset.wait()
            for pid in (loader._engine.parts._pipelines[0].feed._pool.pid(0), dataset.stage.value):
                os.kill(pid, signal.SIGINT)
            with pytest.raises(RuntimeError, match="Ctrl-C may have ended a program"):
                next(batches)
            assert torch.equal(next(batches), torch.tensor([0]))
    finally:
        signal.signal(signal.SIGINT, handler)
