import io
import os
import random
import shutil
import time

import numpy as np
import pytest
import torch
from helpers import MEAN, STD, Pictures, assert_matches_unwrapped, assert_same, epochs_of, picture, write_folder
from PIL import Image, ImageOps, PngImagePlugin
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.io import decode_image
from torchvision.transforms import v2

from prefetch import Cache, CudaPrefetcher
from prefetch.images.record.torchvision import draws as our_draws
from prefetch.images.record.torchvision.datasets import why_not_cacheable
from prefetch.images.record.torchvision.whole_batches import WholeBatches
from prefetch.images.sources.cache.keeper import Keeper
from prefetch.monitor.stats import BatchStats

places = pytest.mark.parametrize(
    ("where", "device"),
    [("host", "cpu"), *(pytest.param(where, "cuda", marks=pytest.mark.cuda) for where in ("host", "device"))],
)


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
    made, make = [], WholeBatches.make

    def counting(self, *args):
        batch = make(self, *args)
        made.append(batch is not None)
        return batch

    monkeypatch.setattr(WholeBatches, "make", counting)
    return made


@places
@pytest.mark.parametrize(
    ("workers", "recipe"), [(2, standard()), (0, v1.Compose([v1.Resize((20, 21)), v1.RandomInvert(), v1.ToTensor()]))]
)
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
def test_max_side_changes_cached_and_uncached_images_alike(folder, where, device):
    loader = DataLoader(datasets.ImageFolder(folder, standard()), 5, shuffle=True)
    runs = [
        epochs_of(CudaPrefetcher(loader, device, offload=True, cache=Cache(where, size, 32)), 2) for size in (None, 1)
    ]
    assert_same(*runs)
    assert not torch.equal(runs[0][0][0][0].cpu(), epochs_of(loader)[0][0][0])


BULK = {
    "resized": lambda t: [t.RandomResizedCrop(9), t.RandomHorizontalFlip(0.3), t.ToTensor()],
    "never-fits": lambda t: [t.RandomResizedCrop((7, 9), (0.9, 1), (2, 3), v1.InterpolationMode.BICUBIC), t.ToTensor()],
    "padded": lambda t: [t.RandomCrop(12, 3), t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize([0.5], [0.2])],
    "mirrored": lambda t: [t.PILToTensor(), t.RandomCrop(10, (1, 2, 3, 0), padding_mode="reflect")],
    "padded last": lambda t: [t.ToTensor(), t.Normalize([0.5], [0.2]), t.RandomCrop(12, 3), t.RandomHorizontalFlip()],
    "flip": lambda t: [t.RandomHorizontalFlip(), t.ToTensor()],
    "plain": lambda t: [t.ToTensor()],
}


@pytest.mark.parametrize("kind", [datasets.MNIST, datasets.CIFAR10])
@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("recipe", BULK)
@pytest.mark.parametrize("options", [{}, {"offload": True, "cache": "device"}], ids=["defaults", "cached"])
def test_in_memory_datasets_are_drawn_in_bulk_with_the_same_draws(recipe, version, kind, options, device, bulk_batches):
    dataset = Subset(in_memory(kind, version.Compose(BULK[recipe](version))), range(3, 37))
    assert_matches_unwrapped(lambda: DataLoader(dataset, 17, shuffle=True), device, 2, **options)
    assert any(bulk_batches)


def test_bulk_crops_are_the_transforms_own_over_many_sizes():
    crop = v1.RandomResizedCrop(16)
    heights, widths = np.random.default_rng(0).integers(20, 3000, (2, 5000))
    torch.manual_seed(0)
    want = [
        crop.get_params(torch.empty(1, h, w, device="meta"), crop.scale, crop.ratio) for h, w in zip(heights, widths)
    ]
    torch.manual_seed(0)
    assert our_draws._FromTape(crop, our_draws.Tape(23 * 5000)).boxes(heights, widths, 0)[:4].T.tolist() == list(
        map(list, want)
    )


@pytest.mark.fails_a_check
def test_bulk_draws_that_disagree_are_not_used(monkeypatch, bulk_batches):
    words = our_draws.Tape.words
    monkeypatch.setattr(our_draws.Tape, "words", lambda self: words(self) + 1)
    dataset = in_memory(datasets.CIFAR10, v1.Compose(BULK["padded"](v1)))
    with pytest.warns(UserWarning, match="crops and flips differ") as caught:
        assert_matches_unwrapped(lambda: DataLoader(dataset, 20), epochs=2, offload=True, cache="host")
    assert sum("differ" in str(warning.message) for warning in caught) == 1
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
def test_a_changed_file_list_is_not_served_from_the_cache(tmp_path, where, device):
    dataset = datasets.ImageFolder(write_folder(tmp_path, 6), standard())
    with CudaPrefetcher(DataLoader(dataset, 3), device, offload=True, cache=where) as cached:
        list(cached)
        dataset.samples.reverse()
        assert_same(epochs_of(cached), epochs_of(DataLoader(dataset, 3)))


@places
def test_cached_files_are_drawn_in_bulk(folder, where, device, bulk_batches):
    dataset = datasets.ImageFolder(folder, standard())
    wait_until_settled()
    assert_matches_unwrapped(lambda: DataLoader(dataset, 12, True), device, 2, offload=True, cache=where)
    assert bulk_batches[:4] == [False, False, True, True]


@pytest.mark.parametrize("recipe", [v1.PILToTensor(), v1.Compose([v1.RandomVerticalFlip(), v1.PILToTensor()])])
@pytest.mark.parametrize("kind", [datasets.MNIST, datasets.CIFAR10])
def test_arrays_that_are_replaced_or_edited_show_at_once(kind, recipe, device):
    dataset = in_memory(kind, recipe)
    loader = DataLoader(dataset, 10)
    with CudaPrefetcher(loader, device, cache="device") as cached:
        list(cached)
        dataset.data, dataset.targets = dataset.data[20:], dataset.targets[20:]
        assert_same(epochs_of(cached), epochs_of(loader))
        dataset.data[3, 2:5] = 0
        assert_same(epochs_of(cached), epochs_of(loader))


def wait_until_settled():
    time.sleep(0.05)


def opened_bytes(path):
    with open(path, "rb") as file:
        return Image.open(io.BytesIO(file.read())).convert("RGB")


def opened_in_with(path):
    with open(path, "rb") as file, Image.open(file) as image:
        return image.convert("RGB")


def with_opencv(path):
    array = pytest.importorskip("cv2").imread(path)
    image = Image.fromarray(array[..., ::-1].copy())
    array[:] = 0  # It is the caller's.
    return image


OPENERS = {
    "path": lambda path: Image.open(path).convert("RGB"),
    "bytes": opened_bytes,
    "with": opened_in_with,
    "decode_image": lambda path: v1.functional.to_pil_image(decode_image(path)),
    "opencv": with_opencv,
}


class OwnFiles(Dataset):
    """Draws which file it opens."""

    def __init__(self, root, opener):
        self.paths, self.opener, self.transform = sorted(map(str, root.glob("*/*"))), opener, standard()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        index = index if random.random() < 0.8 else 0
        return self.transform(self.opener(self.paths[index])), index


@pytest.fixture
def decodes(monkeypatch):
    made, decoded = [], Keeper._decoded
    monkeypatch.setattr(Keeper, "_decoded", lambda *args: made.append(None) or decoded(*args))
    return made


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("opener", "where"), [*((name, "host") for name in OPENERS), ("path", "device"), ("bytes", "device")]
)
def test_a_dataset_of_ones_own_runs_its_code_and_decodes_each_file_once(folder, opener, where, device, decodes):
    loader = DataLoader(OwnFiles(folder, OPENERS[opener]), 1)
    want = epochs_of(loader, 4)
    with CudaPrefetcher(loader, device, cache=where) as cached:
        assert_same(epochs_of(cached, 4), want, device)
        assert cached.report().memory["cache"] > 100_000
    assert len(decodes) == len({int(index) for epoch in want for _, index in epoch})


@places
@pytest.mark.parametrize("settled", [False, True])
@pytest.mark.parametrize("own", [False, True])
def test_a_file_that_is_written_again_is_read_again(tmp_path, own, settled, where, device):
    """With the same size and modification time, as after `cp -p`."""
    paths = [tmp_path / "a" / f"{number}.bmp" for number in range(4)]
    paths[0].parent.mkdir()
    dataset = None
    for turn in range(3):
        for number, path in enumerate(paths):
            picture(30, 40, 10 * turn + number).save(path)
            os.utime(path, ns=(10**9, 10**9))
        if settled:
            wait_until_settled()
        if dataset is None:
            dataset = OwnFiles(tmp_path, OPENERS["path"]) if own else datasets.ImageFolder(tmp_path, standard())
            cached = CudaPrefetcher(DataLoader(dataset, 2), device, cache=where)
        assert_same(epochs_of(cached, 2), epochs_of(DataLoader(dataset, 2), 2))
    assert cached.report().memory["cache"] >= 9 * 3600
    cached.close()


@places
@pytest.mark.filterwarnings("ignore:.*must run on the CPU")
def test_one_temporary_file_for_every_sample(folder, tmp_path, where, device):
    def through_a_copy(path):
        Image.open(path).resize((40, 30)).save(tmp_path / "copy.bmp")
        return Image.open(tmp_path / "copy.bmp")

    assert_matches_unwrapped(lambda: DataLoader(OwnFiles(folder, through_a_copy), 8), device, 2, cache=where)


@places
def test_metadata_modes_and_errors_are_pillows_own(tmp_path, where, device):
    (root := tmp_path / "a").mkdir()
    text = PngImagePlugin.PngInfo()
    text.add_text("label", "cat")
    for mode in ("RGB", "L", "P", "RGBA", "1", "I;16"):
        picture(20, 30).convert("L" if mode == "I;16" else "RGB").convert(mode).save(root / f"{mode}.png", pnginfo=text)
    picture(20, 30, mode="CMYK").save(root / "cmyk.jpg", dpi=(30, 30))
    picture(20, 30).save(root / "moving.png", save_all=True, append_images=[picture(20, 30, 1)])
    picture(90, 90).save(root / "cut.jpg", comment="short")
    os.truncate(root / "cut.jpg", 1000)

    class Inspects(OwnFiles):
        def __getitem__(self, index):
            with Image.open(self.paths[index]) as image:
                image.seek(getattr(image, "n_frames", 1) - 1)
                try:
                    return image.format, image.mode, np.array(image).tolist(), repr(image.info)
                except OSError as error:
                    return str(error)

    assert_matches_unwrapped(lambda: DataLoader(Inspects(tmp_path, None), 9, collate_fn=list), device, 3, cache=where)


@pytest.mark.parametrize("mode", ["L", "P", "RGB"])
def test_max_side_shrinks_a_mask_with_its_image_and_adds_no_value(tmp_path, mode):
    picture(60, 90).save(tmp_path / "image.jpg")
    labels = np.random.default_rng(0).choice(np.array([0, 7, 200], np.uint8), (60, 90))
    Image.fromarray(labels).convert(mode).save(tmp_path / "mask.png")

    class Pair(Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return [np.array(Image.open(tmp_path / name)) for name in ("image.jpg", "mask.png")]

    with pytest.warns(UserWarning, match="leaves boxes"):
        first, second = epochs_of(CudaPrefetcher(DataLoader(Pair()), cache=Cache("host", max_side=45)), 2)
    assert_same(first, second)
    image, mask = first[0]
    assert image.shape[1:3] == mask.shape[1:3] == (30, 45)
    assert mask.unique().tolist() == [0, 7, 200]


def test_the_tools_are_told_when_nothing_would_be_kept(folder):
    assert "opens no image" in why_not_cacheable(Pictures(), BatchStats())
    assert not why_not_cacheable(OwnFiles(folder, None), BatchStats(can_cache=True))
    assert not why_not_cacheable(in_memory(datasets.MNIST, None), BatchStats())


@places
def test_a_stream_is_cached_by_its_bytes(folder, where, device, decodes):
    class Records(IterableDataset):
        def __iter__(self):
            for path in sorted(folder.glob("class0/*")):
                yield standard()(opened_bytes(path))

    assert_matches_unwrapped(lambda: DataLoader(Records(), 8), device, 2, cache=where)
    assert len(decodes) == 8


def test_a_cached_png_has_its_text(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("label", "cat")
    (tmp_path / "a").mkdir()
    for name in ("before", "after"):
        picture(9, 9).save(tmp_path / "a" / f"{name}.png", pnginfo=text)
    # A chunk that follows the pixels is only read along with them.
    data = (tmp_path / "a" / "after.png").read_bytes()
    start, end = data.index(b"tEXt") - 4, data.index(b"IDAT") - 4
    (tmp_path / "a" / "after.png").write_bytes(data[:start] + data[end:-12] + data[start:end] + data[-12:])

    class Labels(OwnFiles):
        def __getitem__(self, index):
            return Image.open(self.paths[index]).text["label"]

    with CudaPrefetcher(DataLoader(Labels(tmp_path, None), 2), cache="host") as cached:
        assert epochs_of(cached, 2) == [[["cat", "cat"]]] * 2
        assert "2 images" in str(cached.plan())


@places
@pytest.mark.filterwarnings("ignore:.*nothing to keep")
@pytest.mark.parametrize("epoch", [0, 1], ids=["arriving", "cached"])
def test_images_that_the_dataset_keeps_outlive_the_cache(folder, epoch, where, device):
    kept = []

    class Keeps(OwnFiles):
        def __getitem__(self, index):
            kept.append(datasets.folder.default_loader(self.paths[index]))
            return self.transform(datasets.folder.default_loader(self.paths[index]))

    with CudaPrefetcher(DataLoader(Subset(Keeps(folder, None), range(4)), 4), device, cache=where) as cached:
        epochs_of(cached, 3)
    later = Pictures(standard())
    later.images = kept[4 * epoch : 4 * epoch + 4]
    with CudaPrefetcher(DataLoader(later, 4), device, cache=where) as other:
        got = epochs_of(other)
    later.images = [Image.open(path) for path in Keeps(folder, None).paths[:4]]
    assert_same(got, epochs_of(DataLoader(later, 4)))
