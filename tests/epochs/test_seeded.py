"""With seed=: draws that depend on nothing else, epochs without a stall, and exact resume."""

import copy
import io
import itertools
import json
import multiprocessing
import time

import psutil
import pytest
import torch
from helpers import ROOT, Draws, Pictures, Stream, assert_same, generator_states, seed_all
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, WeightedRandomSampler
from torchvision import transforms

from prefetch import CudaPrefetcher

STATES = ROOT / "tests" / "states"


def noisy(batch):
    return [*batch, torch.rand(1)]


SOURCES = {
    "shuffle": lambda workers: DataLoader(Draws(), 5, shuffle=True, num_workers=workers),
    "distributed": lambda workers: DataLoader(
        Draws(), 3, sampler=DistributedSampler(Draws(), 2, 1), num_workers=workers
    ),
    "weighted": lambda workers: DataLoader(
        Draws(), 5, sampler=WeightedRandomSampler(range(1, 23), 17, generator=torch.Generator()), num_workers=workers
    ),
    "rows": lambda workers: DataLoader(TensorDataset(torch.arange(22)), 3, shuffle=True, num_workers=workers),
    "stream": lambda workers: DataLoader(Stream(), 4, num_workers=2),
    "stream without workers": lambda workers: DataLoader(Stream(), 4),
    "iterable": lambda workers: [[torch.tensor(number)] for number in range(3)],
}


def seeded(source, workers=0, seed=7, **options):
    return CudaPrefetcher(SOURCES[source](workers), "cpu", seed=seed, **options)


def epochs(loader, count=2):
    with loader:
        return [list(loader) for _ in range(count)]


@pytest.mark.parametrize("source", ["shuffle", "distributed", "weighted", "rows"])
def test_batches_are_the_same_at_any_worker_count_and_depth(source):
    seed_all(1)
    want_states = generator_states()
    seed_all(1)
    want = epochs(seeded(source, batch_transform=noisy), 3)
    assert generator_states() == want_states
    for workers in (1, 3):
        assert_same(epochs(seeded(source, workers, batch_transform=noisy, depth=workers), 3), want)


def test_augment_is_the_same_at_any_worker_count():
    def run(workers):
        loader = DataLoader(Pictures(), 3, shuffle=True, num_workers=workers)
        return epochs(CudaPrefetcher(loader, "cpu", seed=0, augment=transforms.RandomResizedCrop(8)))

    assert_same(run(2), run(0))


@pytest.mark.parametrize("source", ["shuffle", "stream"])
def test_no_draw_repeats_across_seeds_ranks_epochs_batches_or_generators(source, monkeypatch):
    draws = []
    for seed, rank in ((0, 0), (1, 0), (0, 1)):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        for batch in itertools.chain(*epochs(seeded(source, 2, seed))):
            draws += [value for part in batch[1:] for value in part.flatten().tolist()]
    assert len(set(draws)) == len(draws)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("source", SOURCES)
def test_stopped_after_any_batch_the_rest_is_that_of_an_unbroken_run(source):
    options = {} if source == "rows" else {"batch_transform": noisy}
    with seeded(source, 1, **options) as loader:
        first = [(batch, through_a_file(loader.state_dict())) for batch in loader]
        between = loader.state_dict()
        second, third = list(loader), list(loader)
    want = [batch for batch, _ in first]
    for taken, (_, state) in enumerate(first, 1):
        resumed = seeded(source, 2 * (taken % 2), **options)
        resumed.load_state_dict(state)
        assert_same(epochs(resumed), [want[taken:], second] if want[taken:] else [second, third])
    for state, rest in ((first[0][1], want[1:]), (first[-1][1], []), (between, want)):
        resumed = seeded(source, **options)
        resumed.load_state_dict(state)
        resumed.set_epoch(0)
        assert_same(epochs(resumed), [rest, second])


class Logging(Draws):
    def __init__(self, size=22):
        super().__init__(size)
        self.read = multiprocessing.Array("i", size)
        self.epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        with self.read.get_lock():
            self.read[index] += 1
        return index, -1 if self.epoch is None else self.epoch


def test_resume_does_not_load_the_skipped_samples():
    stopped = CudaPrefetcher(DataLoader(Logging(100), 2), "cpu", seed=0)
    for _ in itertools.islice(stopped, 30):
        pass
    resumed = CudaPrefetcher(DataLoader(Logging(100), 2), "cpu", seed=0)
    resumed.load_state_dict(stopped.state_dict())
    assert next(iter(resumed))[0].tolist() == [60, 61]
    assert not any(resumed.dataset.read[:60])


@pytest.mark.parametrize("name", sorted(path.name for path in STATES.glob("*.json")))
def test_a_state_saved_by_an_earlier_release_goes_on_with_the_same_batches(name):
    saved = json.loads((STATES / name).read_text(encoding="utf-8"))
    loader = seeded(saved["source"], 2)
    loader.load_state_dict(saved["state"])
    assert [[[part.tolist() for part in batch] for batch in epoch] for epoch in epochs(loader)] == saved["epochs"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset_length": 5}, "dataset length was 5 and is now 22"),
        ({"batch_size": 2}, "batch size was 2 and is now 5"),
        ({"seed": 8}, "seed was 8 and is now 7"),
        ({"world_size": 4}, "world size was 4 and is now 1"),
        ({"shuffle": False}, "shuffle was False"),
        ({"version": 99}, "version 99"),
        ({"batch": -1}, "damaged"),
        ({"seed": None}, "exact resume needs seed="),
    ],
)
def test_another_setups_state_is_refused_and_changes_nothing(change, message):
    want = epochs(seeded("shuffle"), 1)[0]
    loader = seeded("shuffle")
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict({**state, "epoch": 3, **change})
    assert loader.state_dict() == state
    assert_same(list(batches), want[1:])


def test_a_streams_state_needs_the_same_worker_count():
    with pytest.raises(ValueError, match="worker count was 2 and is now 1"):
        seeded("stream without workers").load_state_dict(seeded("stream").state_dict())


def test_a_state_without_seed_loads_with_a_warning():
    loader = seeded("shuffle", seed=None)
    with pytest.warns(UserWarning, match="exact resume needs seed="):
        loader.load_state_dict(through_a_file(loader.state_dict()))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", ["shuffle", "weighted", "rows", "stream"])
def test_set_epoch_and_break_drop_stale_read_ahead(source, workers):
    want = epochs(seeded(source), 4)
    with seeded(source, workers) as loader:
        iter(loader)  # Uses up nothing.
        assert_same(next(iter(loader)), want[0][0])
        assert_same(list(itertools.islice(loader, len(want[1]))), want[1])  # Stops short of StopIteration.
        assert_same(list(loader), want[2])
        for epoch in (0, 0, 3):
            loader.set_epoch(epoch)
            assert_same(list(loader), want[epoch])
        loader.close()
        loader.set_epoch(1)
        assert_same(list(copy.copy(loader)), want[1])


def test_set_epoch_on_the_sampler_is_followed_even_after_iter():
    want = epochs(seeded("distributed"), 7)
    with seeded("distributed", 2) as loader:
        batches = iter(loader)
        loader.sampler.set_epoch(5)
        assert_same([list(batches), list(loader)], want[5:])
        assert loader.sampler.epoch == 6


@pytest.mark.parametrize("seed", [0, None])
def test_set_epoch_reaches_a_dataset_inside_persistent_workers(seed):
    dataset = Logging()
    sampler = DistributedSampler(dataset, 1, 0)
    with CudaPrefetcher(
        DataLoader(dataset, 4, sampler=sampler, num_workers=2, persistent_workers=True), "cpu", seed=seed
    ) as loader:
        for epoch in (0, 1, 9, 2):
            loader.set_epoch(epoch)
            assert {told for _, batch in loader for told in batch.tolist()} == {epoch} == {sampler.epoch}


def test_two_prefetchers_each_have_their_next_epoch_under_way_and_keep_it():
    loaders = [CudaPrefetcher(DataLoader(Logging(), 2, num_workers=2), "cpu", seed=0) for _ in range(2)]
    for loader in loaders:
        list(loader)
    deadline = time.monotonic() + 20
    while any(loader.dataset.read[:8] != [2] * 8 for loader in loaders):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    for loader in loaders:
        with loader:
            loader.set_epoch(1)
            batches = iter(loader)
            next(batches)
            assert loader.dataset.read[:8] == [2] * 8


def test_many_breaks_leave_the_same_processes_and_descriptors():
    def held():
        return psutil.Process().num_fds(), {child.pid for child in multiprocessing.active_children()}

    with seeded("shuffle", 2) as loader:
        next(iter(loader))
        before = held()
        firsts = {tuple(next(iter(loader))[0].tolist()) for _ in range(300)}
        assert held() == before
    assert len(firsts) > 290
