"""Pickles that release 0.1 made, in tests/pickles, still open, and go on with the batches that it gave."""

import json
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

from prefetch import ArrayDataset, Cache, CudaPrefetcher, Generated, ImageDecodeError, Sharded

PICKLES = Path(__file__).with_name("pickles")


def opened(name):
    return pickle.loads((PICKLES / f"0.1-{name}.pickle").read_bytes())


def test_a_prefetcher_goes_on_where_it_was():
    loader, want = opened("prefetcher"), json.loads((PICKLES / "0.1-batches.json").read_text(encoding="utf-8"))
    assert (type(loader), loader.cache, loader.depth) == (CudaPrefetcher, Cache("host", 10**6), 3)
    assert [[batch["x"].tolist() for batch in loader] for _ in range(2)] == want["prefetcher"]


def test_the_datasets_and_the_error(tmp_path, monkeypatch):
    want = json.loads((PICKLES / "0.1-batches.json").read_text(encoding="utf-8"))
    assert opened("cache") == Cache("device", 1000, 64)
    assert [part.tolist() for part in opened("arrays")[2]] == [[4, 5], 2]
    assert [batch.tolist() for batch in CudaPrefetcher(DataLoader(opened("sharded"), 4), "cpu", seed=1)] == want[
        "sharded"
    ]
    assert list(CudaPrefetcher(opened("generated"), "cpu")) == [True] * 3
    error = opened("error")
    assert (isinstance(error, ImageDecodeError), isinstance(error, ValueError), str(error)) == (True, True, "a.jpg")
    monkeypatch.chdir(tmp_path)
    np.arange(6).tofile("rows.bin")
    assert opened("mapped")[4][0].item() == 4


@pytest.mark.parametrize(
    "value",
    [Cache("host"), ArrayDataset(np.ones(2)), Sharded([1], range), Generated(bool), CudaPrefetcher([1], "cpu")],
)
def test_a_public_class_pickles_under_its_public_name(value):
    words = [word for _, word, _ in pickletools.genops(pickle.dumps(value)) if "prefetch" in str(word)]
    assert set(words) == {"prefetch"}
