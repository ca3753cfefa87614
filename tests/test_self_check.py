"""On a GPU, a few images of the first batch are also made the stock way."""

import pytest
import torch
from helpers import MEAN, STD, Pictures
from torch.utils.data import DataLoader, default_collate
from torchvision.transforms import v2

from prefetch import CudaPrefetcher
from prefetch.images import self_check
from prefetch.images.backends import choice
from prefetch.images.backends.reference import ReferenceBackend
from prefetch.images.ops import LOWERINGS, OPS

pytestmark = pytest.mark.cuda


def loader(*steps, **options):
    ending = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return DataLoader(Pictures(v2.Compose([*steps, v2.RandomResizedCrop(16), *ending]), repeat=4), 4, **options)


class Miscompiled(ReferenceBackend):
    def launch(self, launch, memory, target):
        super().launch(launch, memory, target)
        if launch.op == "sharpen":
            for image in OPS["sharpen"].results(launch, memory):
                image.add_(40)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_wrong_kernel_is_named_and_no_batch_is_delivered(monkeypatch, workers):
    monkeypatch.setattr(choice, "backend_for", lambda device: Miscompiled())
    steps = v2.RandomInvert(1), v2.RandomAdjustSharpness(2, 1)
    with CudaPrefetcher(loader(*steps, num_workers=workers), "cuda") as prefetcher:
        batches = iter(prefetcher)
        for _ in range(3):
            with pytest.raises(RuntimeError, match=r"the sharpen kernel.*offload=False"):
                next(batches)


def test_a_library_that_has_changed_is_named(monkeypatch):
    real = LOWERINGS["adjust_brightness"]
    monkeypatch.setitem(LOWERINGS, "adjust_brightness", lambda image, brightness_factor: real(image, 0.5))
    with pytest.raises(RuntimeError, match=r"ColorJitter.*The step is adjust_brightness.*offload=False"):
        next(iter(CudaPrefetcher(loader(v2.ToImage(), v2.ColorJitter((1.2, 1.3))), "cuda")))


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float16, "memory_format": torch.channels_last}])
@pytest.mark.parametrize("mixes", [False, True])
def test_only_the_first_batch_is_checked(monkeypatch, options, mixes):
    verdicts, verdict = [], self_check.SelfCheck.verdict
    monkeypatch.setattr(self_check.SelfCheck, "verdict", lambda *args: verdicts.append(verdict(*args)) or verdicts[-1])
    collate = (lambda samples: v2.MixUp(num_classes=16)(*default_collate(samples))) if mixes else None
    with CudaPrefetcher(
        loader(v2.ToImage(), v2.ColorJitter(0.4, 0.4), collate_fn=collate), "cuda", **options
    ) as batches:
        assert sum(1 for _ in range(2) for _ in batches) == 8
    assert verdicts == [""]
