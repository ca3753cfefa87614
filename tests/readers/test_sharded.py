import collections
import itertools
import warnings

import pytest
from torch.utils.data import DataLoader

from prefetch import CudaPrefetcher, Sharded

COUNTS = [13, 0, 4, 30, 7, 9, 1, 17]
pytestmark = pytest.mark.filterwarnings("ignore:cuda-prefetch. Sharded has no length")


def read(source):
    return range(100 * source, 100 * source + COUNTS[source])


def samples_of(sources):
    return sorted(sample for source in sources for sample in read(source))


@pytest.fixture
def on_ranks(monkeypatch):
    def run(world, work):
        monkeypatch.setenv("WORLD_SIZE", str(world))
        return [monkeypatch.setenv("RANK", str(rank)) or work() for rank in range(world)]

    return run


def flat(batches):
    return [sample for batch in batches for sample in batch.tolist()]


@pytest.mark.parametrize("files", [1, 3, 8])
@pytest.mark.parametrize(("world", "workers"), [(1, 0), (1, 3), (2, 2), (4, 0), (4, 3)])
def test_each_sample_comes_once_over_all_ranks_and_workers(on_ranks, files, world, workers):
    def epoch():
        return flat(CudaPrefetcher(DataLoader(Sharded(range(files), read, shuffle=5), 4, num_workers=workers), "cpu"))

    assert sorted(itertools.chain(*on_ranks(world, epoch))) == samples_of(range(files))


def test_a_rank_opens_only_its_share(on_ranks):
    opened = []
    on_ranks(4, lambda: list(Sharded(range(8), lambda source: opened.append(source) or read(source), shuffle=3)))
    assert sorted(opened) == list(range(8))


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("drop_last", [False, True])
def test_counts_give_every_rank_as_many_batches_and_no_sample_twice(on_ranks, workers, drop_last):
    def epoch():
        stream = Sharded(range(8), read, shuffle=5, length=COUNTS)
        loader = CudaPrefetcher(DataLoader(stream, 3, num_workers=workers, drop_last=drop_last), "cpu")
        batches = list(loader)
        assert len(batches) == len(loader)
        return batches

    shares = on_ranks(4, epoch)
    assert len({len(share) for share in shares}) == 1
    seen = flat(itertools.chain(*shares))
    assert len(set(seen)) == len(seen) >= (72 if drop_last else 80)


def test_a_total_gives_every_rank_as_many_batches_and_says_when_it_repeats(on_ranks):
    with pytest.warns(UserWarning, match="repeats some"):
        shares = on_ranks(4, lambda: list(DataLoader(Sharded(range(8), read, length=sum(COUNTS)), 3)))
    assert [len(flat(share)) for share in shares] == [20] * 4


def test_on_one_rank_a_total_costs_no_sample():
    assert sorted(flat(DataLoader(Sharded(range(8), read, length=sum(COUNTS)), 3, num_workers=2))) == samples_of(
        range(8)
    )


def test_ranks_without_length_are_warned_before_training(on_ranks):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = CudaPrefetcher(DataLoader(Sharded(range(8), read), num_workers=1), "cpu")
        assert not caught
        on_ranks(2, lambda: iter(loader))
    assert sum("DDP hangs" in str(warning.message) for warning in caught) == 1


def test_the_shuffle_is_seeded_and_changes_with_the_epoch():
    def run(seed):
        with CudaPrefetcher(
            DataLoader(Sharded(range(8), read, shuffle=9), 4, num_workers=2), "cpu", seed=seed
        ) as loader:
            return [flat(loader) for _ in range(2)]

    first, second = run(0)
    assert [first, second] == run(0) != run(1)
    assert first != second
    assert sorted(first) == sorted(second) == samples_of(range(8))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_under_a_plain_loader_set_epoch_reaches_persistent_workers(on_ranks, method):
    def shares():
        stream = Sharded(range(8), read, shuffle=2)
        loader = DataLoader(stream, 4, num_workers=1, persistent_workers=True, multiprocessing_context=method)
        return [stream.set_epoch(epoch) or collections.Counter(flat(loader)) for epoch in range(3)]

    mine, theirs = on_ranks(2, shares)
    assert all(sorted((one + other).elements()) == samples_of(range(8)) for one, other in zip(mine, theirs))
    assert mine[0] != mine[1]


def lines(path):
    with open(path, encoding="utf-8") as file:
        yield from map(int, file)


@pytest.mark.parametrize(
    ("content", "kind"), [(None, FileNotFoundError), (b"\xff\xfe", UnicodeDecodeError), (b"x", ValueError)]
)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_missing_or_unreadable_source_is_named(tmp_path, content, kind, workers):
    if content:
        (tmp_path / "part-7").write_bytes(content)
    with pytest.raises(kind, match=r"in source .*part-7") as caught:
        list(CudaPrefetcher(DataLoader(Sharded([tmp_path / "part-7"], lines), num_workers=workers), "cpu"))
    assert "part-7" in str(caught.value)


@pytest.mark.parametrize(("count", "word"), [(12, "more"), (14, "fewer")])
def test_a_wrong_count_is_an_error(count, word):
    with pytest.raises(ValueError, match=f"source 0 has {word} samples"):
        list(Sharded([0], read, length=[count]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sources": "a.txt"}, "not the one path"),
        ({"sources": []}, "empty"),
        ({"shuffle": True}, "size of the shuffle buffer"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Sharded(**{"sources": [0], "read": read, **arguments})
