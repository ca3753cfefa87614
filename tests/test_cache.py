import os
import shutil

import numpy as np
import pytest
import torch
from helpers import MEAN, STD, Pictures, assert_matches_unwrapped, assert_same, epochs_of, picture, write_folder
from PIL import Image, ImageOps
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from prefetch import Cache, CudaPrefetcher
from prefetch.images.cache import bulk
from prefetch.images.cache.batches import CachedBatches

places = pytest.mark.parametrize("where", ["host", "device"])


def standard(t=v1):
    return t.Compose([t.RandomResizedCrop(20), t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize(MEAN, STD)])


def in_memory(kind, transform, count=40):
    dataset = kind.__new__(kind)
    draws = np.random.default_rng(0)
    if kind is datasets.MNIST:
        dataset.data, dataset.targets = (
            torch.from_numpy(draws.integers(0, 256, (count, 12, 12), np.uint8)),
            torch.arange(count),
        )
    else:
        dataset.data, dataset.targets = draws.integers(0, 256, (count, 12, 12, 3), np.uint8), list(range(count))
    dataset.transform, dataset.target_transform = transform, None
    return dataset


@pytest.fixture
def bulk_batches(monkeypatch):
    made, make = [], CachedBatches.make

    def counting(self, *args):
        batch = make(self, *args)
        made.append(batch is not None)
        return batch

    monkeypatch.setattr(CachedBatches, "make", counting)
    return made


@places
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("recipe", [standard(), v1.Compose([v1.Resize((20, 21)), v1.RandAugment(), v1.ToTensor()])])
def test_the_second_epoch_opens_no_file_and_equals_an_uncached_one(folder, tmp_path, where, workers, recipe, device):
    root = shutil.copytree(folder, tmp_path / "copy")
    loader = DataLoader(datasets.ImageFolder(root, recipe), 5, shuffle=True, num_workers=workers)
    want = epochs_of(loader, 3)
    with CudaPrefetcher(loader, device, offload=True, cache=where) as cached:
        got = epochs_of(cached)
        shutil.rmtree(root)
        assert_same([*got, list(cached), list(cached)], want, device)


@places
def test_what_does_not_fit_is_decoded_as_before(folder, where, device):
    def loader():
        return DataLoader(datasets.ImageFolder(folder, standard()), 5, shuffle=True, num_workers=2)

    assert_matches_unwrapped(loader, device, epochs=2, offload=True, cache=Cache(where, max_bytes=100_000))
    with CudaPrefetcher(loader(), device, offload=True, cache=Cache(where, max_bytes=100_000)) as cached:
        list(cached)
        assert 70_000 < cached.report().memory["cache"] <= 100_000


@places
def test_max_side_changes_cached_and_uncached_images_alike(folder, where):
    loader = DataLoader(datasets.ImageFolder(folder, standard()), 5, shuffle=True)
    runs = [
        epochs_of(CudaPrefetcher(loader, "cpu", offload=True, cache=Cache(where, size, 32)), 2) for size in (None, 1)
    ]
    assert_same(*runs)
    assert not torch.equal(runs[0][0][0][0], epochs_of(loader)[0][0][0])


BULK = {
    "resized": lambda t: [t.RandomResizedCrop(9), t.RandomHorizontalFlip(0.3), t.ToTensor()],
    "never-fits": lambda t: [t.RandomResizedCrop((7, 9), (0.9, 1), (2, 3), v1.InterpolationMode.BICUBIC), t.ToTensor()],
    "padded": lambda t: [t.RandomCrop(12, 3), t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize([0.5], [0.2])],
    "mirrored": lambda t: [t.PILToTensor(), t.RandomCrop(10, (1, 2, 3, 0), padding_mode="reflect")],
    "flip": lambda t: [t.RandomHorizontalFlip(), t.ToTensor()],
    "plain": lambda t: [t.ToTensor()],
}


@places
@pytest.mark.parametrize("kind", [datasets.MNIST, datasets.CIFAR10])
@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("recipe", BULK)
def test_in_memory_datasets_are_drawn_in_bulk_with_the_same_draws(recipe, version, kind, where, device, bulk_batches):
    dataset = Subset(in_memory(kind, version.Compose(BULK[recipe](version))), range(3, 37))
    assert_matches_unwrapped(lambda: DataLoader(dataset, 17, shuffle=True), device, 2, offload=True, cache=where)
    assert any(bulk_batches[2:])


def test_bulk_crops_are_the_transforms_own_over_many_sizes():
    crop = v1.RandomResizedCrop(16)
    heights, widths = np.random.default_rng(0).integers(20, 3000, (2, 5000))
    torch.manual_seed(0)
    want = [
        crop.get_params(torch.empty(1, h, w, device="meta"), crop.scale, crop.ratio) for h, w in zip(heights, widths)
    ]
    torch.manual_seed(0)
    assert bulk._resized_crops(crop, 0, heights, widths, bulk._Tape(23 * 5000))[:4].T.tolist() == list(map(list, want))


def test_bulk_draws_that_disagree_are_not_used(monkeypatch, bulk_batches):
    words = bulk._Tape.words
    monkeypatch.setattr(bulk._Tape, "words", lambda self: words(self) + 1)
    dataset = in_memory(datasets.CIFAR10, v1.Compose(BULK["padded"](v1)))
    assert_matches_unwrapped(lambda: DataLoader(dataset, 20), epochs=2, offload=True, cache="host")
    assert not any(bulk_batches)


def test_a_host_cache_serves_cpu_transforms_and_joined_datasets(folder):
    dataset = datasets.ImageFolder(folder, standard(), target_transform=float)
    joined = ConcatDataset([Subset(dataset, [5, 1, 1]), dataset])
    assert_matches_unwrapped(
        lambda: DataLoader(joined, 4, True, num_workers=1), epochs=2, offload=False, cache="device"
    )


def test_spawned_workers_share_the_cache(folder):
    settings = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    dataset = datasets.ImageFolder(folder, standard())
    assert_matches_unwrapped(lambda: DataLoader(dataset, 8, **settings), epochs=2, offload=True, cache="host")


def test_exif_orientation_survives_the_cache(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    os.mkdir(tmp_path / "a")
    picture(20, 30).save(tmp_path / "a" / "turned.jpg", exif=exif)
    dataset = datasets.ImageFolder(tmp_path, v1.Compose([ImageOps.exif_transpose, v1.ToTensor()]))
    assert dataset[0][0].shape == (3, 30, 20)
    assert_matches_unwrapped(lambda: DataLoader(dataset), epochs=2, offload=True, cache="host")


@places
def test_a_changed_file_list_is_not_served_from_the_cache(tmp_path, where):
    dataset = datasets.ImageFolder(write_folder(tmp_path, 6), standard())
    with CudaPrefetcher(DataLoader(dataset, 3), "cpu", offload=True, cache=where) as cached:
        list(cached)
        dataset.samples.reverse()
        assert_same(epochs_of(cached), epochs_of(DataLoader(dataset, 3)))


def test_a_dataset_with_code_of_its_own_is_refused(folder):
    class Noisy(datasets.ImageFolder):
        def __getitem__(self, index):
            return super().__getitem__(index)

    for dataset in (Pictures(), Noisy(folder), datasets.ImageFolder(folder, loader=Image.open)):
        with pytest.raises(ValueError, match="of its own, which may draw random numbers"):
            CudaPrefetcher(DataLoader(dataset), cache="host")
