import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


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


def test_the_generated_function_is_fitted():
    assert figures("loss", "generated_data.py")[-1] < 0.7  # The targets' variance is 3.5.
