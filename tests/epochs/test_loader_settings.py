"""Without seed=, every DataLoader setting gives the unwrapped loader's batches, bit for bit."""

import multiprocessing
import os
import time

import numpy as np
import pytest
import torch
from helpers import Draws, Stream, assert_matches_unwrapped, assert_same, generator_states, seed_all
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
)

from prefetch import CudaPrefetcher


def as_dict(samples):
    return {"first": samples[0], "count": len(samples), "noise": torch.rand(1)}


def reseed(worker):
    np.random.seed(worker + get_worker_info().seed % 1000)


class WholeBatch(Draws):
    def __getitems__(self, indices):
        return [(index, len(indices)) for index in indices]


class Eager:
    """Draws when iter() is called, which torch does twice."""

    def __iter__(self):
        return iter(torch.randperm(22).tolist())


class Identity(Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        info = get_worker_info()
        return index, (info.id, info.num_workers, info.seed, info.dataset is self, torch.get_num_threads())


SETTINGS = {
    "sequential": lambda: (Draws(), {"batch_size": 4}),
    "shuffle": lambda: (Draws(), {"batch_size": 4, "shuffle": True}),
    "drop_last": lambda: (Draws(), {"batch_size": 4, "shuffle": True, "drop_last": True}),
    "generator": lambda: (Draws(), {"batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(3)}),
    "weighted": lambda: (Draws(), {"batch_size": 4, "sampler": WeightedRandomSampler(range(1, 23), 30)}),
    "eager": lambda: (Draws(), {"batch_size": 4, "sampler": Eager()}),
    "distributed": lambda: (Draws(), {"batch_size": 4, "sampler": DistributedSampler(Draws(), 2, 1)}),
    "batch_sampler": lambda: (Draws(), {"batch_sampler": BatchSampler(RandomSampler(Draws()), 5, False)}),
    "listed": lambda: (Draws(), {"batch_sampler": [[3, 1], [0], [2, 2, 2]]}),
    "unbatched": lambda: (Draws(), {"batch_size": None, "shuffle": True}),
    "collate_fn": lambda: (Draws(), {"batch_size": 4, "collate_fn": as_dict}),
    "getitems": lambda: (Subset(WholeBatch(), range(2, 20)), {"batch_size": 4}),
    "empty": lambda: (Draws(0), {"batch_size": 4}),
    "stream": lambda: (Stream(), {"batch_size": 3}),
    "stream-drop_last": lambda: (Stream(), {"batch_size": 3, "drop_last": True}),
    "stream-unbatched": lambda: (Stream(), {"batch_size": None}),
}
WORKERS = {
    "none": {},
    "one": {"num_workers": 1, "prefetch_factor": 1},
    "three": {"num_workers": 3, "worker_init_fn": reseed},
    "persistent": {"num_workers": 2, "prefetch_factor": 3, "persistent_workers": True, "timeout": 60},
}


def maker(setting, **more):
    def make():
        dataset, settings = SETTINGS[setting]()
        return DataLoader(dataset, **settings, **more)

    return make


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("setting", SETTINGS)
def test_two_epochs_match(setting, workers):
    assert_matches_unwrapped(maker(setting, **WORKERS[workers]), epochs=2)


@pytest.mark.cuda
@pytest.mark.parametrize("workers", ["none", "persistent"])
@pytest.mark.parametrize("setting", ["shuffle", "unbatched", "collate_fn", "stream"])
def test_two_epochs_match_on_a_gpu(setting, workers):
    assert_matches_unwrapped(maker(setting, **WORKERS[workers]), "cuda", epochs=2)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_start_methods(method):
    settings = {"num_workers": 1, "multiprocessing_context": method, "persistent_workers": True}
    assert_matches_unwrapped(maker("shuffle", **settings, worker_init_fn=reseed), epochs=2)


def test_worker_info():
    assert_matches_unwrapped(lambda: DataLoader(Identity(), 2, num_workers=2))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("stop", [0, 1, 3, 5])
@pytest.mark.parametrize("setting", ["generator", "shuffle"])
def test_the_epoch_after_a_break_matches(setting, stop, persistent):
    def run(loader):
        seed_all()
        batches = iter(loader)
        taken = [next(batches) for _ in range(stop)]
        del batches
        return taken + list(loader), generator_states()

    make = maker(setting, num_workers=2, prefetch_factor=1, persistent_workers=persistent)
    with CudaPrefetcher(make(), "cpu") as prefetcher:
        assert_same(run(prefetcher), run(make()))


class SlowFirst(Draws):
    released = multiprocessing.RawValue("b", 0)

    def __getitem__(self, index):
        while index == 0 and not self.released.value:
            time.sleep(0.01)
        return index


@pytest.mark.skipif(not hasattr(DataLoader([]), "in_order"), reason="needs torch 2.6")
def test_out_of_order_delivers_what_is_ready_and_loses_nothing():
    got = []
    for batch in CudaPrefetcher(DataLoader(SlowFirst(12), num_workers=2, in_order=False), "cpu"):
        got.append(int(batch))
        SlowFirst.released.value = 1
    assert got[0] != 0
    assert sorted(got) == list(range(12))


class Pid(Draws):
    def __getitem__(self, index):
        return os.getpid()


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_live_as_long_as_persistent_workers_says(persistent):
    with CudaPrefetcher(DataLoader(Pid(2), num_workers=1, persistent_workers=persistent), "cpu") as loader:
        assert len({int(pid) for _ in range(2) for pid in loader}) == 2 - persistent


def test_index_batches_larger_than_a_socket_holds():
    batches = [list(range(first, first + 150_000)) for first in range(5)]
    loader = DataLoader(range(200_000), batch_sampler=batches, num_workers=1, prefetch_factor=4, collate_fn=sum)
    assert list(CudaPrefetcher(loader, "cpu")) == [sum(batch) for batch in batches]


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("seed", [None, 0])
def test_a_plain_iterable_is_read_early_only_if_it_has_draws_of_its_own(depth, device, seed):
    read = []
    source = (read.append(number) or number for number in range(9))
    for number in CudaPrefetcher(source, device, depth=depth, seed=seed):
        assert len(read) == min(number + 1 + (0 if seed is None else depth), 9)


def test_a_loader_with_its_own_iter_is_iterated_as_it_is():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch[0] for batch in super().__iter__())

    assert_matches_unwrapped(lambda: Doubling(Draws(), 4, shuffle=True, num_workers=1), epochs=2)


def test_attributes_are_the_users_own():
    loader = DataLoader(Draws(), 4, shuffle=True, collate_fn=as_dict)
    loader.tag = "mine"
    wrapped = CudaPrefetcher(loader)
    for name in ("dataset", "sampler", "batch_sampler", "batch_size", "collate_fn", "num_workers", "tag"):
        assert getattr(wrapped, name) is getattr(loader, name)
    wrapped.worker_init_fn = reseed
    assert loader.worker_init_fn is reseed
    assert isinstance(wrapped, DataLoader)
    assert len(wrapped) == len(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 0}, "depth must be at least 1"),
        ({"depth": 1.5}, "depth must be an int"),
        ({"offload": 1}, "offload must be one of"),
        ({"device": "gpu"}, "is not a device"),
        ({"device": "cuda:99"}, "torch sees"),
        ({"dtype": torch.int8}, "dtype must be one of"),
        ({"memory_format": "nhwc"}, "memory_format must be one of"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"cache": "tape"}, "cache must be one of"),
        ({"on_error": "skip"}, "on_error must be one of"),
        ({"augment": "flip"}, "augment must be"),
        ({"batch_transform": 3}, "batch_transform must"),
        ({"dept": 2}, "unexpected argument 'dept'"),
        ({"num_workers": 2}, "argument of the DataLoader"),
    ],
)
def test_a_wrong_argument_is_refused_at_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CudaPrefetcher(DataLoader(Draws()), **options)


def test_a_dataset_in_place_of_a_loader_is_refused():
    with pytest.raises(TypeError, match="wrap DataLoader"):
        CudaPrefetcher(Draws())
