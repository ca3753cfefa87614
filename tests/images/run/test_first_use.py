"""On a GPU, the first image with each kind of call and op is also made the stock way."""

import numpy as np
import pytest
import torch
from helpers import MEAN, STD, Pictures, assert_matches_unwrapped, assert_same, epochs_of, picture
from PIL import Image
from torch.utils.data import DataLoader, default_collate, get_worker_info
from torchvision.datasets import CIFAR10, ImageFolder
from torchvision.transforms import v2

from prefetch import Cache, CudaPrefetcher
from prefetch.images import ImageRunner
from prefetch.images.ops import OPS
from prefetch.images.record.torchvision.lowerings import LOWERINGS
from prefetch.images.run.samples import KernelCheck
from prefetch.images.sources.jpeg import has_window_decoder

pytestmark = pytest.mark.cuda


def loader(*steps, repeat=4, **options):
    ending = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return DataLoader(Pictures(v2.Compose([*steps, v2.RandomResizedCrop(16), *ending]), repeat=repeat), 4, **options)


def mixed_up(samples):
    return v2.MixUp(num_classes=16)(*default_collate(samples))


@pytest.fixture
def wrong_launches(monkeypatch):
    """The sharpen kernel is miscompiled. This has an entry for each of its launches."""
    op, launches = OPS["sharpen"], []

    def run_kernel(launch, memory, target, right=op.run_kernel):
        launches.append(launch)
        right(launch, memory, target)
        for image in op.results(launch, memory):
            image.add_(40)

    monkeypatch.setattr(op, "run_kernel", run_kernel)
    return launches


@pytest.fixture
def verdicts(monkeypatch):
    found, fault = [], KernelCheck.fault
    monkeypatch.setattr(KernelCheck, "fault", lambda *args: found.append(fault(*args)) or found[-1])
    return found


@pytest.mark.parametrize("settings", [{}, {"num_workers": 2}, {"num_workers": 1, "collate_fn": mixed_up}])
@pytest.mark.parametrize("options", [{"depth": 3}, {"cache": "device"}])
@pytest.mark.fails_a_check
def test_a_wrong_kernel_is_named_once_and_every_batch_is_right(wrong_launches, settings, options):
    steps = v2.RandomInvert(1), v2.RandomAdjustSharpness(2, 1)
    with pytest.warns(UserWarning, match=r"the sharpen kernel.*offload=False") as caught:
        plan = assert_matches_unwrapped(lambda: loader(*steps, **settings), "cuda", epochs=2, **options)
    assert sum("differs" in str(warning.message) for warning in caught) == 1
    assert "PyTorch" in str(plan)
    assert wrong_launches


class FromNowOn:
    """A transform that is first used some batches into the epoch."""

    def __init__(self, transform, sample):
        self.transform, self.left = transform, sample

    def __call__(self, image):
        self.left -= 1
        return image if self.left >= 0 else self.transform(image)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("sample", [4, 21])
@pytest.mark.fails_a_check
def test_an_op_is_checked_when_it_is_first_used(wrong_launches, workers, sample):
    def late():
        return loader(FromNowOn(v2.RandomAdjustSharpness(2, 1), sample), repeat=12, num_workers=workers)

    with pytest.warns(UserWarning, match="the sharpen kernel"):
        assert_matches_unwrapped(late, "cuda", depth=3)
    assert len(wrong_launches) > 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"offload": True}, {"cache": "host"}])
@pytest.mark.fails_a_check
def test_a_library_that_has_changed_is_named_once_and_does_the_work(monkeypatch, workers, options):
    real = LOWERINGS["adjust_brightness"]
    monkeypatch.setitem(LOWERINGS, "adjust_brightness", lambda image, brightness_factor: real(image, 0.5))
    steps = v2.ToImage(), v2.ColorJitter((1.2, 1.3))
    with pytest.warns(UserWarning, match=r"ColorJitter.*does adjust_brightness.*offload=False") as caught:
        plan = assert_matches_unwrapped(lambda: loader(*steps, num_workers=workers), "cuda", epochs=2, **options)
    assert sum("on the CPU" in str(warning.message) for warning in caught) == 1
    assert not plan.offloaded


@pytest.fixture
def wrong_flips(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "horizontal_flip", LOWERINGS["vflip"])


@pytest.mark.usefixtures("wrong_flips")
@pytest.mark.fails_a_check
def test_max_side_still_holds_once_the_library_does_the_work(folder):
    def epochs(device, **options):
        stock = DataLoader(
            ImageFolder(folder, v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1)]), loader=opened),
            4,
            collate_fn=list,
        )
        with CudaPrefetcher(stock, device, cache=Cache("host", max_side=32), **options) as prefetcher:
            return epochs_of(prefetcher, 2)

    def opened(path):
        return Image.open(path).convert("RGB")

    with pytest.warns(UserWarning, match="max_side|horizontal_flip") as caught:
        assert_same(epochs("cuda"), epochs("cpu", offload=False))
    assert any("horizontal_flip" in str(warning.message) for warning in caught)


@pytest.mark.usefixtures("wrong_flips")
@pytest.mark.fails_a_check
def test_a_batch_that_would_be_drawn_at_once_is_checked_first():
    dataset = CIFAR10.__new__(CIFAR10)
    dataset.data, dataset.targets = np.stack([picture(32, 32, seed) for seed in range(40)]), list(range(40))
    dataset.transform, dataset.target_transform = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1)]), None
    with pytest.warns(UserWarning, match="does horizontal_flip"):
        assert_matches_unwrapped(lambda: DataLoader(dataset, 20), "cuda", epochs=2, cache="host")


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.fails_a_check
def test_a_fault_that_one_worker_finds_stops_them_all(monkeypatch, persistent):
    right, wrong = LOWERINGS["horizontal_flip"], LOWERINGS["vflip"]
    monkeypatch.setitem(LOWERINGS, "horizontal_flip", lambda image: (wrong if get_worker_info().id else right)(image))
    stock = loader(v2.ToImage(), v2.RandomHorizontalFlip(1), num_workers=2, persistent_workers=persistent)
    runs, run = [], ImageRunner.run
    monkeypatch.setattr(ImageRunner, "run", lambda *args: runs.append(1) or run(*args))
    with CudaPrefetcher(stock, "cuda") as prefetcher:
        with pytest.warns(UserWarning, match="does horizontal_flip"):
            list(prefetcher)
        runs.clear()
        assert len(list(prefetcher)) == 4
    assert not runs


def test_spawned_workers_are_checked_too(verdicts):
    assert_matches_unwrapped(lambda: loader(num_workers=1, multiprocessing_context="spawn"), "cuda")
    assert verdicts == [""]


@pytest.mark.skipif(not has_window_decoder(), reason="built without libjpeg-turbo")
@pytest.mark.parametrize("decode", ["cpu", "gpu"])
def test_the_plan_leaves_out_what_the_check_decodes(folder, decode):
    dataset = ImageFolder(folder, v2.Compose([v2.RandomResizedCrop(16), v2.ToImage()]))
    assert "other files" not in str(assert_matches_unwrapped(lambda: DataLoader(dataset, 8), "cuda", decode=decode))


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float16, "memory_format": torch.channels_last}])
@pytest.mark.parametrize("collate", [None, mixed_up])
@pytest.mark.parametrize("workers", [0, 1])
def test_only_the_first_batch_is_checked(verdicts, options, collate, workers):
    stock = loader(v2.ToImage(), v2.ColorJitter(0.4, 0.4), collate_fn=collate, num_workers=workers)
    with CudaPrefetcher(stock, "cuda", **options) as batches:
        assert sum(1 for _ in range(2) for _ in batches) == 8
    assert verdicts == [""]
