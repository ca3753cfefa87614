"""How much memory the device cache takes, and when."""

import pytest
import torch
from helpers import assert_same, epochs_of, picture
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

from prefetch import Cache, CudaPrefetcher
from prefetch.images.sources.cache import device, owner
from prefetch.images.sources.cache.device import DeviceCache

pytestmark = pytest.mark.cuda

RECIPE = transforms.Compose([transforms.Resize((4, 4)), transforms.PILToTensor()])
SIDES = [8] * 4 + [20] * 4 + [40] * 8 + [80] * 8
ALL_BYTES = sum(3 * side * side for side in SIDES)


@pytest.fixture(scope="module")
def growing(tmp_path_factory):
    """The first images promise far less than all of them take."""
    root = tmp_path_factory.mktemp("growing")
    (root / "a").mkdir()
    for number, side in enumerate(SIDES):
        picture(side, side, number).save(root / "a" / f"{number:02}.jpg")
    return datasets.ImageFolder(root, RECIPE)


@pytest.fixture
def sizes(monkeypatch):
    """The buffer's size before and after each batch that brought images."""
    seen, store = [], DeviceCache.store

    def watched(self, *args):
        before = len(self.pixels)
        store(self, *args)
        seen.append((before, len(self.pixels)))

    monkeypatch.setattr(DeviceCache, "store", watched)
    return seen


@pytest.mark.parametrize("max_bytes", [5_000, 60_000, ALL_BYTES, 4 * ALL_BYTES])
def test_both_buffers_stay_within_max_bytes_while_it_grows(growing, max_bytes, sizes):
    loader = DataLoader(growing, 4)
    with CudaPrefetcher(loader, cache=Cache("device", max_bytes)) as cached:
        assert_same(epochs_of(cached, 3), epochs_of(loader, 3))
        assert cached.report().memory["cache"] == sizes[-1][1]
    assert max(before + after for before, after in sizes if after != before) <= max_bytes
    assert sizes[-1][1] >= min(ALL_BYTES, max_bytes // 2)
    if max_bytes > ALL_BYTES:
        assert len(sizes) == len(loader)


def test_a_subset_takes_no_room_for_its_parent(growing):
    with CudaPrefetcher(DataLoader(Subset(growing, range(16, 20)), 2), cache="device") as cached:
        list(cached)
        assert 4 * 19_200 <= cached.report().memory["cache"] < 7 * 19_200


def test_a_batch_of_new_images_is_stored_by_one_copy(growing, monkeypatch):
    pieces, cat = [], torch.cat
    monkeypatch.setattr(torch, "cat", lambda parts, **options: pieces.append(len(parts)) or cat(parts, **options))
    with CudaPrefetcher(DataLoader(growing, 12), cache="device") as cached:
        list(cached)
    assert pieces == [1, 1]


def test_by_default_it_waits_for_the_model_and_takes_half_of_what_is_left(growing, monkeypatch, sizes):
    free = [320_000]
    for module in (device, owner):
        monkeypatch.setattr(module, "unclaimed_bytes", lambda _: free[0])
    loader = DataLoader(growing, 1, shuffle=True)
    with CudaPrefetcher(loader, cache="device") as cached:
        for step, _ in enumerate(cached):
            if step <= 2:
                assert cached.report().memory["cache"] <= 320_000 // 16
            if step == 2:
                free[0] = 100_000
        assert_same(epochs_of(cached), epochs_of(loader))
        assert cached.report().memory["cache"] == 50_000


def test_a_full_device_only_stops_the_cache_from_growing(growing, monkeypatch):
    new_empty = torch.Tensor.new_empty

    def refusing(tensor, size, **options):
        if isinstance(size, int) and size > 100_000:
            raise torch.OutOfMemoryError
        return new_empty(tensor, size, **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", refusing)
    loader = DataLoader(growing, 4)
    with CudaPrefetcher(loader, cache=Cache("device", 10**7)) as cached:
        assert_same(epochs_of(cached, 2), epochs_of(loader, 2))
        assert 0 < cached.report().memory["cache"] <= 100_000
