"""The short way to launch a kernel, and the shuffle on a GPU."""

import subprocess
import sys

import pytest
import torch
from helpers import SUPPORT

from prefetch import _triton
from prefetch.epochs.permutation import permuted


def test_the_short_launch_path_tells_the_driver_what_the_public_one_does():
    if not pytest.importorskip("triton").__version__.startswith(_triton._KNOWN_RELEASES):
        pytest.skip("this Triton is launched by its public way")
    command = [sys.executable, SUPPORT / "triton_launch_check.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("has_triton", [True, False])
def test_the_shuffle_runs_on_its_own_gpu_with_or_without_triton(gpu, monkeypatch, has_triton):
    if not has_triton:
        monkeypatch.setattr(_triton, "why_not", lambda device: "no C compiler")
    got = permuted(3, 2, 300, 1000, 12345, torch.device("cuda", 1))
    assert (got.device.index, torch.cuda.current_device()) == (1, 0)
    assert (sum("permutation" in work.kernel for work in gpu.work), gpu.syncs) == (has_triton, [])
    assert torch.equal(got.cpu(), permuted(3, 2, 300, 1000, 12345, None))
