import re
import runpy
import sys
from pathlib import Path


def test_the_example_segmenter_learns(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["", "--epochs", "2", "--samples", "640", "--sheet", str(tmp_path / "sheet.png")])
    runpy.run_path(str(Path(__file__).parent.parent / "examples" / "train_segmenter.py"), run_name="__main__")
    before, *_, after = map(float, re.findall(r"IoU ([\d.]+)", capsys.readouterr().out))
    assert before < 0.25
    assert after > 0.4
    assert (tmp_path / "sheet.png").exists()
