"""`python -m prefetch` and install(), in processes of their own, beside plain `python`."""

import os
import subprocess
import sys
import textwrap
import zipapp

import pytest

import prefetch

OURS = ["-m", "prefetch"]

LOOKS_AROUND = """
import atexit, sys
main = sys.modules["__main__"]
def show():
    print(sys.argv, sys.path, main is sys.modules["__main__"], "torch" in sys.modules, "numpy" in sys.modules)
print(sorted(globals()), __name__, __file__, __package__, getattr(__spec__, "name", None), type(__loader__).__name__)
show()
atexit.register(show)
def fail():
    raise KeyError("here")
"""

TRAINS = """
import hashlib, os, subprocess, sys
os.environ["OMP_NUM_THREADS"] = "1"
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms as T

def train(rank=0):
    torch.manual_seed(rank)
    photos = datasets.ImageFolder(sys.argv[1], T.Compose([T.RandomResizedCrop(16), T.ToTensor()]))
    batches = iter(DataLoader(photos, 8, shuffle=True, num_workers=1))
    global kept  # Until Python shuts down.
    kept = batches
    data = b"".join(images.numpy().tobytes() for images, _ in batches)
    served = type(batches).__module__.startswith("prefetch")
    os.write(1, f"{hashlib.md5(data).hexdigest()} {torch.rand(1)} {torch.get_num_threads()} {served}\\n".encode())
"""

FORKS = "torch.multiprocessing.set_start_method('fork')\n"  # For a script with no main guard.

# They must neither hold up the exit nor spoil it.
STUCK = """
import threading, time
inside = threading.Event()
stuck = DataLoader([1], collate_fn=lambda samples: inside.set() or threading.Event().wait())
threading.Thread(target=list, args=[stuck], daemon=True).start()
inside.wait()
def spin():
    while True:
        for _ in DataLoader([0.2] * 99, collate_fn=lambda samples: time.sleep(*samples), num_workers=1):
            inside.set()
inside.clear()
threading.Thread(target=spin, daemon=True).start()
inside.wait()
"""


def python(folder, *command, **settings):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **settings}
    return subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, cwd=folder, env=env)


def script(folder, text, name="train.py"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(textwrap.dedent(text), encoding="utf-8")
    return name


def without_summary(result):
    errors = [line for line in result.stderr.splitlines() if not line.startswith("cuda-prefetch: ")]
    return result.returncode, result.stdout, errors


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "sys.exit('no')", "fail()", "raise KeyboardInterrupt", "def ("])
@pytest.mark.parametrize("how", ["src/train.py", "-m src.train", "src", "src.zip"])
def test_the_script_sees_what_python_would_have_shown_it(tmp_path, how, ending):
    for name in ("src/train.py", "src/__main__.py"):
        script(tmp_path, LOOKS_AROUND + ending, name)
    zipapp.create_archive(tmp_path / "src", tmp_path / "src.zip")
    command = [*how.split(), "--cache", "x", "-m", "--help", "--", "a b"]
    assert without_summary(python(tmp_path, *OURS, *command)) == without_summary(python(tmp_path, *command))


def test_the_scripts_own_excepthook_gets_its_own_frames(tmp_path):
    name = script(tmp_path, "import sys, traceback\nsys.excepthook = lambda *e: traceback.print_tb(e[2])\n1 / 0")
    assert without_summary(python(tmp_path, *OURS, name)) == without_summary(python(tmp_path, name))


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        (["--help"], 0, "--compare"),
        ([], 2, "name the script"),
        (["missing.py"], 2, "there is no file 'missing.py'"),
        (["-m", "missing"], 1, "No module named missing"),
        (["--cache", "everywhere", "train.py"], 2, "invalid choice"),
        (["train.py"], 0, "iterated no DataLoader"),
        (["--compare", "train.py"], 1, "nothing was compared"),
        (["--compare", "exits.py"], 1, "nothing was compared"),
    ],
)
def test_what_the_command_line_says(tmp_path, command, code, words):
    script(tmp_path, "")
    script(tmp_path, "import os, sys; os.system(sys.executable + ' -m this'); sys.exit(0)", "exits.py")
    result = python(tmp_path, *OURS, *command)
    assert (result.returncode, words in result.stdout + result.stderr) == (code, True)


def test_install_refuses_an_unknown_option():
    for name in ("cache", "decode"):
        with pytest.raises(ValueError, match=f"{name} must be one of"):
            prefetch.install(**{name: "tape"})
    assert "CUDA_PREFETCH_INSTALL" not in os.environ


def test_a_child_keeps_its_own_sitecustomize_and_path(tmp_path):
    script(tmp_path, "print('customised')", "site/sitecustomize.py")
    child = "import sys; print(sys.path, sys.modules['sitecustomize'].__file__)"
    name = script(tmp_path, f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {child!r}])")
    stock, ours = (python(tmp_path, *way, name, PYTHONPATH=str(tmp_path / "site")) for way in ([], OURS))
    assert without_summary(ours) == without_summary(stock)
    assert stock.stdout.count("customised") == 2


def test_every_process_is_served_and_one_rank_speaks(tmp_path, folder):
    main = """
if __name__ == "__main__":
    train(0), train(1)
    if len(sys.argv) > 2:
        torch.multiprocessing.spawn(train, nprocs=2)
        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""
    name = script(tmp_path, TRAINS + main)
    stock, ours = python(tmp_path, name, folder), python(tmp_path, "-W", "error::UserWarning", *OURS, name, folder, 2)
    assert ours.returncode == 0, ours.stderr
    assert sorted(ours.stdout.splitlines()) == sorted(stock.stdout.replace("1 False", "1 True").splitlines() * 3)
    lines = [line.partition(". The loop waited")[0] for line in ours.stderr.splitlines()]
    moved = "cuda-prefetch:   Moved to native code: RandomResizedCrop, ToTensor."
    heads = [f"cuda-prefetch: DataLoader(ImageFolder of 24): {count} batches, 1 worker" for count in (3, 3, 6)]
    assert lines == [line for head in heads for line in (head, moved)]


def test_under_torchrun_one_rank_speaks(tmp_path, folder):
    name = script(tmp_path, TRAINS + FORKS + "train(int(os.environ['RANK']))")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = python(tmp_path, *torchrun, *OURS, "--cache", "host", name, folder)
    assert (result.returncode, result.stdout.count("True"), result.stderr.count("Moved to")) == (0, 2, 1), result.stderr


def test_install_before_torch_and_compare(tmp_path, folder):
    name = script(
        tmp_path,
        "import sys, prefetch\nprefetch.install()\nassert 'torch' not in sys.modules" + TRAINS + FORKS + "train()",
    )
    script(tmp_path, (tmp_path / name).read_text(encoding="utf-8") + STUCK)
    result = python(tmp_path, name, folder)
    assert (result.returncode, result.stdout.endswith(" 1 True\n")) == (0, True)
    result = python(tmp_path, *OURS, "--compare", name, folder)
    assert (result.returncode, result.stdout.partition(".")[0]) == (0, "All 3 batches are identical")
    assert "True" not in result.stdout  # The script went no further.
