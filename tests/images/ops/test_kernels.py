"""The compiled kernels against the library's own calls. With no GPU they run on the simulated one."""

import importlib.util

import numpy as np
import op_programs
import pytest
import torch
from helpers import Pictures, assert_matches_unwrapped, both_ways, picture
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import functional as F

from prefetch import _core
from prefetch.images.model.recorded import PIL, TENSOR
from prefetch.images.ops import geometry
from prefetch.images.run.execute import by_kernel, run_now

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@needs_triton
@pytest.mark.cuda
def test_every_branch_of_the_kernels_gives_the_stock_result():
    assert not op_programs.faults(op_programs.covering(), through_kernels=True)


@needs_triton
@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int16, torch.int32, torch.int64])
def test_the_kernels_write_masks_of_every_dtype(dtype):
    plane = op_programs.RecordedImage.of(op_programs.snapshot(picture(9, 11, mode="L")), TENSOR)
    scale = 1 if dtype.itemsize < 4 else 2**22 + 1  # Past what a float32 holds.
    plane = plane.lowered(*op_programs.arithmetic(lambda levels: ((levels.long() // 2 - 60) * scale).to(dtype)))
    padded = geometry.pad_with_value(plane, 0, 0, 2, 3, 1 if dtype == torch.bool else -100)
    (got,) = run_now([op_programs.tensor_of(padded)], by_kernel, "cuda")
    want = torch.nn.functional.pad(plane.replay(), (0, 2, 0, 3), value=1 if dtype == torch.bool else -100)
    assert got.dtype == dtype
    assert torch.equal(got.cpu(), want)


@needs_triton
@pytest.mark.cuda
@pytest.mark.parametrize("size", [200, 1000, 10**9 + 7, 2**40 + 1])
def test_the_permutation_kernel_gives_the_hosts_order(size):
    from prefetch.epochs import permutation_kernel

    count = min(size, 300)
    want = (3 + 7 * np.arange(count)) % size
    _core.permute(want, size, 2**62 + 12345)
    got = permutation_kernel.permuted_on(torch.device("cuda", 0), 3, 7, count, size, 2**62 + 12345)
    assert got.tolist() == want.tolist()


@needs_triton
@pytest.mark.cuda
def test_each_pixel_counts_once_at_the_edges_of_the_kernels_blocks():
    images = {}
    # A block has 512 pixels, or 4,096 in the ops that measure an image.
    for height, width in [(1, 2), (7, 73), (19, 27), (63, 65), (64, 64), (17, 241), (65, 64), (3, 2731)]:
        source = picture(height, width).point(lambda level: 60 + level // 2)
        source.putpixel((width - 1, height - 1), (0, 255, 9))
        for function, *args in [(F.autocontrast,), (F.equalize,), (F.adjust_contrast, 0.3), (F.adjust_hue, 0.1)]:
            image = op_programs.RecordedImage.of(op_programs.snapshot(source), PIL)
            images[len(images)] = image.lowered(*op_programs.library(function, *args))
    assert not op_programs.faults(images, through_kernels=True)


MIXED_SIZES = {
    "jitter first": [transforms.ColorJitter(0.4), transforms.RandomCrop(64), transforms.ToTensor()],
    "rotation first": [transforms.RandomRotation(15), transforms.CenterCrop(64), transforms.ToTensor()],
    "full size": [transforms.ToTensor(), transforms.RandomErasing(1, (0.2, 0.2), (1, 1))],
}


@pytest.mark.parametrize("recipe", MIXED_SIZES)
def test_a_large_image_costs_the_small_ones_beside_it_nothing(gpu, recipe):
    def instructions(*sizes):
        gpu.work.clear()
        loader = DataLoader(Pictures(transforms.Compose(MIXED_SIZES[recipe]), sizes, repeat=1), 32, collate_fn=list)
        assert_matches_unwrapped(lambda: loader, "cuda")
        return sum(work.instructions for work in gpu.work)

    small, large = [(150, 200)] * 31, (1200, 1600)
    assert instructions(*small, large) < 1.05 * (instructions(*small) + instructions(large))


@pytest.mark.cuda
@pytest.mark.fails_a_check
def test_the_references_take_over_where_a_kernel_cannot_compile(monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("prefetch.images.run.runner.by_kernel", fail)
    steps = [transforms.RandomResizedCrop(20), transforms.ColorJitter(0.4, 0.4, 0.4, 0.1), transforms.RandAugment(4)]
    with pytest.warns(UserWarning, match="C compiler") as caught:
        got, want, plan = both_ways(Pictures(transforms.Compose([*steps, transforms.ToTensor()]), repeat=6), "cuda")
    assert sum("Triton" in str(warning.message) for warning in caught) == 1
    assert "PyTorch" in str(plan)
    assert torch.equal(got.cpu(), want)
