"""The Triton kernels against the references. With no GPU they run in Triton's interpreter."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import op_programs
import pytest
import torch
from helpers import Pictures, both_ways, picture
from torchvision import transforms

from prefetch import _core
from prefetch.images.backends import choice
from prefetch.images.backends.triton import TritonBackend
from prefetch.images.execute import compute
from prefetch.images.ops import geometry
from prefetch.images.recorded import TENSOR, Step

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def may_round_otherwise(image):
    """The two sum a blur, and turn a tensor's hue, in another order."""
    steps = [step for step in image.steps if isinstance(step, Step)]
    return any(step.op == "blur" or (step.op == "colour" and step.parameters[:2] in ((2, 0), (2, 2))) for step in steps)


@needs_triton
@pytest.mark.cuda
@pytest.mark.interpreted
@pytest.mark.parametrize("part", range(4))
def test_the_kernels_give_the_references_pixels(part):
    programs = list(op_programs.covering().items())[part::4]
    tensors = [op_programs.tensor_of(image)._replace(channels_last=seed % 3 == 0) for seed, image in programs]
    for (seed, image), got, want in zip(programs, compute(tensors, TritonBackend(), "cuda"), compute(tensors)):
        assert got.stride() == want.stride()
        off = (got.cpu().double() - want.double()).abs()
        if may_round_otherwise(image):
            assert (off > 0).double().mean() < 0.05, op_programs.story(seed, image)
        else:
            assert not off.nan_to_num().any(), op_programs.story(seed, image)


@needs_triton
@pytest.mark.cuda
@pytest.mark.interpreted
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int16, torch.int32, torch.int64])
def test_the_kernels_write_masks_of_every_dtype(dtype):
    plane = op_programs.RecordedImage.of(op_programs.snapshot(picture(9, 11, mode="L")), TENSOR, 1, 9, 11)
    scale = 1 if dtype.itemsize < 4 else 2**22 + 1  # Past what a float32 holds.
    plane = plane.lowered(*op_programs.arithmetic(lambda levels: ((levels.long() // 2 - 60) * scale).to(dtype)))
    padded = geometry.pad_with_value(plane, 0, 0, 2, 3, 1 if dtype == torch.bool else -100)
    (got,) = compute([op_programs.tensor_of(padded)], TritonBackend(), "cuda")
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
def test_the_kernels_compile_for_an_h100():
    command = [sys.executable, "-W", "ignore", Path(__file__).with_name("kernel_check.py"), "90"]
    result = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.cuda
def test_the_references_take_over_where_a_kernel_cannot_compile(monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(TritonBackend, "launch", fail)
    monkeypatch.setattr(choice, "backend_for", lambda device: choice.WithFallback(TritonBackend()))
    steps = [transforms.RandomResizedCrop(20), transforms.ColorJitter(0.4, 0.4, 0.4, 0.1), transforms.RandAugment(4)]
    with pytest.warns(UserWarning, match="C compiler") as caught:
        got, want, plan = both_ways(Pictures(transforms.Compose([*steps, transforms.ToTensor()]), repeat=6), "cuda")
    assert sum("Triton" in str(warning.message) for warning in caught) == 1
    assert "PyTorch" in str(plan)
    assert torch.equal(got.cpu(), want)
