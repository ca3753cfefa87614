"""TensorDataset, ArrayDataset, the keyed shuffle and Generated."""

import collections
import itertools
import multiprocessing
import os
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_matches_unwrapped, assert_same, epochs_of, generator_states, seed_all
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
)

from prefetch import ArrayDataset, Cache, CudaPrefetcher, Generated
from prefetch.epochs.permutation import permuted


def table(count=103, device="cpu"):
    rows = torch.arange(count, device=device)
    return TensorDataset(torch.stack([rows, -rows], 1).bfloat16(), rows, rows % 2 == 0)


FORMS = {
    "sequential": lambda: (table(), {"batch_size": 8}),
    "shuffle": lambda: (table(), {"batch_size": 8, "shuffle": True, "drop_last": True}),
    "generator": lambda: (table(), {"batch_size": 8, "shuffle": True, "generator": torch.Generator().manual_seed(1)}),
    "subset": lambda: (
        Subset(Subset(table(), range(100, 3, -1)), torch.arange(5, 60)),
        {"batch_size": 8, "shuffle": True},
    ),
    "hand-made": lambda: (table(), {"batch_size": None, "sampler": BatchSampler(RandomSampler(range(103)), 8, False)}),
    "listed": lambda: (table(), {"batch_sampler": [[-1, 0], [7]]}),
    "named": lambda: (
        ArrayDataset(x=np.arange(40.0).reshape(20, 2), y=torch.arange(20)),
        {"batch_size": 3, "shuffle": True},
    ),
}


@pytest.mark.parametrize("cache", [None, "device"])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}], ids=["none", "skipped"])
@pytest.mark.parametrize("form", FORMS)
def test_gathered_batches_match_the_unwrapped_loader(form, workers, cache, device):
    plan = assert_matches_unwrapped(
        lambda: DataLoader(FORMS[form]()[0], **FORMS[form]()[1], **workers), device, 2, cache=cache
    )
    assert "one gather a batch" in str(plan)


def test_workers_are_skipped_and_no_row_is_read_alone(monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    batches = iter(CudaPrefetcher(DataLoader(table(), 8, num_workers=2), "cpu"))
    assert next(batches)[1].tolist() == list(range(8))
    assert not multiprocessing.active_children()


def test_a_subclass_that_reads_rows_its_own_way_is_not_gathered():
    class Doubling(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    assert_matches_unwrapped(lambda: DataLoader(Doubling(torch.arange(9)), 4))


def test_an_index_out_of_range_is_an_index_error(device):
    with pytest.raises(IndexError, match="index 103 is out of bounds"):
        list(CudaPrefetcher(DataLoader(table(), batch_sampler=[[1, 103]]), device, cache="device"))


def test_sources_whose_tensors_are_already_on_the_device(device):
    class Endless(IterableDataset):
        def __iter__(self):
            reused = torch.zeros(3, device=device)
            while True:
                yield reused.add_(1)

    assert_matches_unwrapped(lambda: DataLoader(table(device=device), 8, shuffle=True), device)
    batches = list(itertools.islice(CudaPrefetcher(DataLoader(Endless(), batch_size=None), device), 5))
    assert [batch[0].item() for batch in batches] == [1, 2, 3, 4, 5]


def test_batches_of_one_group_are_independent(device):
    weight = torch.ones(1, requires_grad=True, device=device)
    loader = CudaPrefetcher(DataLoader(TensorDataset(torch.ones(64)), 2), device, cache="device")
    sum((weight * batch.mul_(2)).sum() for (batch,) in loader).backward()
    assert weight.grad.item() == 128
    assert sum(batch.sum() for (batch,) in loader) == 64


def test_awkward_columns_just_work_and_are_not_copied(tmp_path, device):
    values = np.arange(60).reshape(20, 3)
    np.save(tmp_path / "rows.npy", values)
    frame = pd.DataFrame({"nullable": pd.array(range(20), "Int16"), "flag": np.arange(20) > 4})
    columns = {
        "big_endian": values.astype(">f4"),
        "mapped": np.load(tmp_path / "rows.npy", mmap_mode="r")[:, 1],
        "backwards": values[::-1, ::2],
        "fortran": np.asfortranarray(values.astype(np.uint8)),
        "field": np.rec.fromarrays([np.zeros(20, "u1"), np.arange(20.0)])["f1"],
    }
    dataset = ArrayDataset(**columns, **frame)
    assert all(np.shares_memory(mine, theirs) for mine, theirs in zip(dataset._columns, columns.values()))
    for loader in (
        DataLoader(dataset, 20),
        *(CudaPrefetcher(DataLoader(dataset, 20), device, cache=c) for c in (None, "device")),
    ):
        (batch,) = loader
        assert [str(column.dtype)[6:] for column in batch.values()] == [
            "float32",
            "int64",
            "int64",
            "uint8",
            "float64",
            "int16",
            "bool",
        ]
        for name, column in {**columns, **frame}.items():
            assert batch[name].tolist() == column.tolist()


@pytest.mark.parametrize("where", ["host", "device"])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_cached_memory_map_is_copied_again_only_after_an_edit(tmp_path, mode, where, device):
    np.save(path := tmp_path / "rows.npy", np.zeros((20, 2), np.int64))
    rows, writer = np.load(path, mmap_mode=mode), np.load(path, mmap_mode="r+")
    with CudaPrefetcher(DataLoader(ArrayDataset(rows[:, 1]), 20), device, cache=where) as loader:
        caches = []
        for value in (0, 0, 7, 8, 9):
            if value:
                writer[3] = value  # Only the first of these changes the file's time.
            assert [batch[0][3].item() for batch in loader] == [value]
            caches.append(loader._engine.parts.cache)
    assert caches[0] is caches[1]


def test_a_large_cached_map_is_copied_again_when_its_file_has_changed(tmp_path):
    np.save(path := tmp_path / "rows.npy", np.zeros((3000, 1000), np.int64))
    os.utime(path, (0, 0))
    with CudaPrefetcher(DataLoader(ArrayDataset(np.load(path, mmap_mode="r")), 3000), "cpu", cache="host") as loader:
        assert [batch[0].sum() for batch in loader] == [0]
        np.load(path, mmap_mode="r+")[0, 1] = 7  # Not one of the values that are compared.
        assert [batch[0].sum() for batch in loader] == [7]


def test_a_memory_map_reaches_workers_by_name(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(200_000).reshape(-1, 2))
    dataset = ArrayDataset(np.load(tmp_path / "rows.npy", mmap_mode="r")[::-2, 1])
    assert len(pickle.dumps(dataset)) < 2000
    assert pickle.loads(pickle.dumps(dataset))[3] == dataset[3]
    assert_matches_unwrapped(lambda: DataLoader(dataset, 9999, shuffle=True, num_workers=2))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": np.zeros(3), "b": np.zeros(4)}, "'a' has 3, array 'b' has 4"),
        ({"city": np.array(["x"])}, "'city' has dtype <U1.*factorize"),
        ({"city": pd.Series(["x"])}, "'city' has dtype object"),
        ({"age": pd.Series([1, None], dtype="Int64")}, "'age' has missing values.*fillna"),
        ({"kind": pd.Series([1], dtype="category")}, r"'kind' is categorical.*cat\.codes"),
        ({"day": np.array(["2020-01-01"], "M8[D]")}, "'day'.*int64"),
        ({}, "one or more arrays"),
    ],
)
def test_bad_columns_are_refused_by_name(columns, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ArrayDataset(**columns)


def test_arrays_too_large_to_cache_are_refused_with_both_sizes(device):
    with pytest.raises(ValueError, match="take 8 kB, and max_bytes is 100 B"):
        CudaPrefetcher(DataLoader(ArrayDataset(np.zeros(1000))), cache=Cache("device", 100))
    if device == "cuda":
        with pytest.raises(ValueError, match=r"take 8,000.0 GB, and the free memory of cuda:0 is \d"):
            iter(CudaPrefetcher(DataLoader(ArrayDataset(np.broadcast_to(0.0, 10**12))), cache="device"))


def test_a_trillion_rows_start_at_once_and_resume(device):
    def loader():
        return CudaPrefetcher(DataLoader(range(10**12), 4, shuffle=True), device, seed=1)

    first, second = loader(), loader()
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    batch = next(batches)
    assert batch.max() > 2**32
    assert torch.equal(next(iter(second)), batch)


def test_torchs_order_on_a_huge_dataset_warns_of_its_cost():
    with pytest.warns(UserWarning, match="With seed= the shuffle takes no time"):
        iter(CudaPrefetcher(DataLoader(range(10**9), 4, shuffle=True), "cpu"))


@pytest.mark.parametrize("cache", [None, "device"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_split_the_keyed_shuffle_even_with_seeds_of_their_own(drop_last, cache, device):
    def rows(rank, device, cache):
        sampler = DistributedSampler(table(), 4, rank, drop_last=drop_last)
        return torch.cat(
            [b[1] for b in CudaPrefetcher(DataLoader(table(), 4, sampler=sampler), device, seed=rank, cache=cache)]
        ).tolist()

    shares = [rows(rank, device, cache) for rank in range(4)]
    assert shares[1] == rows(1, "cpu", None)
    assert [len(share) for share in shares] == [25 if drop_last else 26] * 4
    assert len(set(itertools.chain(*shares))) == (100 if drop_last else 103)


def shuffled(size, key):
    return permuted(0, 1, size, size, key, None).numpy()


@pytest.mark.parametrize("size", [1, 2, 63, 64, 65, 1000, 2**16 + 1])
def test_the_shuffle_is_a_permutation(size):
    assert np.array_equal(np.sort(shuffled(size, 5)), np.arange(size))


def assert_uniform(counts):
    """Chi-squared within four standard deviations, on either side."""
    counts = np.ravel(counts)
    freedom = len(counts) - 1
    assert abs(((counts - counts.mean()) ** 2 / counts.mean()).sum() - freedom) < 4 * (2 * freedom) ** 0.5


def test_every_order_of_a_tiny_set_is_as_likely():
    counts = collections.Counter(tuple(shuffled(5, key)) for key in range(24_000))
    assert len(counts) == 120
    assert_uniform(list(counts.values()))


@pytest.mark.parametrize("size", [10**6, 10**9])
def test_neighbours_and_epochs_are_unrelated(size):
    one, other = (permuted(0, 1, 50_000, size, key, None).numpy() for key in (7, 8))
    for first, second in ((one[:-1:2], one[1::2]), (one[:-1024], one[1024:]), (one, other)):
        assert_uniform(np.bincount(first * 16 // size * 16 + second * 16 // size, minlength=256))
        assert_uniform(np.bincount(first % 16 * 16 + second % 16, minlength=256))
    assert_uniform(np.bincount(np.arange(50_000) * 16 // 50_000 * 16 + one * 16 // size))


def points(generator):
    return {
        "x": torch.randn(4, 2, generator=generator, device=generator.device),
        "ignored": torch.rand(1, device=generator.device),
    }


def test_generated_batches_are_reproducible_fresh_and_resumable(device):
    seed_all()
    states = generator_states()
    loader = CudaPrefetcher(Generated(points, 5), device, seed=3)
    want = epochs_of(loader, 2)
    assert generator_states() == states
    assert len({batch["x"][0, 0].item() for epoch in want for batch in epoch}) == 10 == 2 * len(loader)
    first, second = (
        CudaPrefetcher(DataLoader(Generated(points, 5), batch_size=None), device, seed=3) for _ in range(2)
    )
    taken = list(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert_same([taken + list(second), list(second)], want, device)


def test_generated_without_seed_follows_torchs_and_may_be_endless(device):
    def run(seed):
        torch.manual_seed(seed)
        return torch.stack([batch["x"] for batch in itertools.islice(CudaPrefetcher(Generated(points), device), 7)])

    assert torch.equal(run(0), run(0))
    assert not torch.equal(run(0), run(1))
    assert len(list(Generated(points, 3))) == 3
