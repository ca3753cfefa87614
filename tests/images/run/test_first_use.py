"""On a GPU, the first image with each kind of call and op is also made the stock way."""

import pytest
import torch
from helpers import MEAN, STD, Pictures, assert_matches_unwrapped
from torch.utils.data import DataLoader, default_collate
from torchvision.transforms import v2

from prefetch import CudaPrefetcher
from prefetch.images.ops import OPS
from prefetch.images.record.torchvision.lowerings import LOWERINGS
from prefetch.images.run.samples import KernelCheck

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
def test_an_op_is_checked_when_it_is_first_used(wrong_launches, workers, sample):
    def late():
        return loader(FromNowOn(v2.RandomAdjustSharpness(2, 1), sample), repeat=12, num_workers=workers)

    with pytest.warns(UserWarning, match="the sharpen kernel"):
        assert_matches_unwrapped(late, "cuda", depth=3)
    assert len(wrong_launches) > 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"offload": True}, {"cache": "host"}])
def test_a_library_that_has_changed_is_named_once_and_does_the_work(monkeypatch, workers, options):
    real = LOWERINGS["adjust_brightness"]
    monkeypatch.setitem(LOWERINGS, "adjust_brightness", lambda image, brightness_factor: real(image, 0.5))
    steps = v2.ToImage(), v2.ColorJitter((1.2, 1.3))
    with pytest.warns(UserWarning, match=r"ColorJitter.*does adjust_brightness.*offload=False") as caught:
        plan = assert_matches_unwrapped(lambda: loader(*steps, num_workers=workers), "cuda", epochs=2, **options)
    assert sum("on the CPU" in str(warning.message) for warning in caught) == 1
    assert not plan.offloaded


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float16, "memory_format": torch.channels_last}])
@pytest.mark.parametrize("collate", [None, mixed_up])
@pytest.mark.parametrize("workers", [0, 1])
def test_only_the_first_batch_is_checked(verdicts, options, collate, workers):
    stock = loader(v2.ToImage(), v2.ColorJitter(0.4, 0.4), collate_fn=collate, num_workers=workers)
    with CudaPrefetcher(stock, "cuda", **options) as batches:
        assert sum(1 for _ in range(2) for _ in batches) == 8
    assert verdicts == [""]
