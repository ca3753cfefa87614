import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import Pictures, both_ways
from torchvision import transforms

from prefetch.images.backends import choice
from prefetch.images.backends.triton import TritonBackend


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("check", ["interpret", "compile"])
def test_kernels_without_a_gpu(check):
    environment = {**os.environ, "TRITON_INTERPRET": str(int(check == "interpret"))}
    command = [sys.executable, "-W", "ignore", Path(__file__).with_name("kernel_check.py"), check]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_references_take_over_where_triton_cannot_compile(monkeypatch, device):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(TritonBackend, "launch", fail)
    monkeypatch.setattr(choice, "backend_for", lambda device: choice.WithFallback(TritonBackend()))
    steps = [transforms.RandomResizedCrop(20), transforms.ColorJitter(0.4, 0.4, 0.4, 0.1), transforms.RandAugment(4)]
    with pytest.warns(UserWarning, match="C compiler") as caught:
        got, want, plan = both_ways(Pictures(transforms.Compose([*steps, transforms.ToTensor()]), repeat=6), device)
    assert sum("Triton" in str(warning.message) for warning in caught) == 1
    assert "PyTorch" in str(plan)
    assert torch.equal(got.cpu(), want)
