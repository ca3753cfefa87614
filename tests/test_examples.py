import os
import re
import runpy
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, SUPPORT

EXAMPLES = ROOT / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def on_a_gpu(*command):
    """Runs a script on the real GPU, or else on the simulated one."""
    launcher = [] if torch.cuda.is_available() else ["-m", "simulated_gpu"]
    path = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *launcher, *command]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": path})
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Triton cannot run" not in result.stderr
    return result.stdout


def figures(word, *command):
    """The number after `word` on each line that the example prints."""
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True, cwd=EXAMPLES)
    assert result.returncode == 0, result.stderr
    return [float(number) for number in re.findall(rf"{word} ([\d.]+)", result.stdout)]


def test_the_classifier_learns():
    assert figures("validation", "train_classifier.py")[-1] > 60


@pytest.mark.parametrize("extra", [[], ["--no-prefetch"]])
def test_the_classifier_takes_a_folder(folder, extra):
    assert len(figures("validation", "train_classifier.py", "--data", folder, "--epochs", "1", *extra)) == 1


@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["alone", "torchrun"])
def test_the_masked_model_learns(launcher):
    assert figures("loss", *launcher, "masked_sequences.py", "--epochs", "2")[-1] < 0.7  # Guessing gives 1.39.


def test_the_embedding_model_learns():
    assert figures("accuracy", "embedding_rows.py")[-1] > 90


def test_the_segmenter_learns(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["", "--epochs", "2", "--samples", "640", "--sheet", str(tmp_path / "sheet.png")])
    runpy.run_path(str(EXAMPLES / "train_segmenter.py"), run_name="__main__")
    before, *_, after = map(float, re.findall(r"IoU ([\d.]+)", capsys.readouterr().out))
    assert before < 0.25
    assert after > 0.4
    assert (tmp_path / "sheet.png").exists()


def test_the_generated_function_is_fitted():
    assert figures("loss", "generated_data.py")[-1] < 0.7  # The targets' variance is 3.5.


def test_the_classifier_learns_with_amp_on_the_cuda_path():
    printed = on_a_gpu(EXAMPLES / "train_classifier.py", "--workers", "1")
    assert "Triton" in printed
    assert float(re.findall(r"validation ([\d.]+)", printed)[-1]) > 60


def test_the_gpu_benchmark_prints_one_table_with_the_headline_first():
    lines = on_a_gpu(EXAMPLES.parent / "benchmarks" / "gpu.py", "--tiny").splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")][2:]
    assert {len(row) for row in rows} == {5}
    assert list(dict.fromkeys(row[0].split()[0] for row in rows))[:3] == ["Loader", "Training", "next()"]
    assert {"ours", "stock", "timm", "ours, decode=gpu", "ours, cache=device"} <= {row[1] for row in rows}
    assert torch.cuda.is_available() or {row[2] for row in rows} == {"ran"}
