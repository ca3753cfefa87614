"""The command line. It runs a script or a module in this process, as `python` itself would."""

from __future__ import annotations

import argparse
import builtins
import contextlib
import io
import os
import pkgutil
import runpy
import sys
import tempfile
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any

from .._errors import without_our_frames
from .._version import __version__
from . import installing
from .choices import CACHES, DECODERS, Choices

_USAGE = "python -m prefetch [options] (script.py | -m module) [its arguments ...]"
_ABOUT = """Runs a PyTorch program with no edit, and speeds up each of its DataLoaders. The batches stay the same.
At exit, a few lines on stderr say what moved, what did not, and how long the loop waited."""
_EXAMPLES = """examples:
  python -m prefetch train.py --epochs 90
  python -m prefetch -m package.train
  torchrun --nproc-per-node 8 -m prefetch train.py"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m prefetch", _USAGE, _ABOUT, _EXAMPLES, [], argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add(
        "--compare",
        action="store_true",
        help="check the first loader against the stock one and exit, with 1 if they differ",
    )
    add("--cache", choices=CACHES, help="keep decoded images there")
    add("--decode", choices=DECODERS, default="cpu", help="where JPEGs are decoded (default: cpu)")
    add("--version", action="version", version=f"cuda-prefetch {__version__}")
    add("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main() -> None:
    parser = _parser()
    given = parser.parse_args()
    program = given.program[given.program[:1] == ["--"] :]
    if not program:
        parser.error("name the script to run, or a module after -m")
    if not (given.is_module or os.path.exists(program[0])):
        parser.error(f"there is no file {program[0]!r}. To run a module, put -m before its name")
    with tempfile.NamedTemporaryFile("r", prefix="prefetch-") if given.compare else contextlib.nullcontext() as file:
        installing.install_with(Choices(given.cache, given.decode, file.name if file else ""))
        _run(program, is_module=given.is_module, goes_on=given.compare)
        verdicts = file.read() if file else ""
    if given.compare and not verdicts:
        sys.exit("cuda-prefetch: the script iterated no DataLoader, so nothing was compared.")
    if "1" in verdicts:  # A child's, or one that the script has caught.
        sys.exit(1)
    if not (given.compare or installing.has_met_a_loader() or os.times().children_user):
        print("cuda-prefetch: the script iterated no DataLoader, so nothing was sped up.", file=sys.stderr)


def _run(program: list[str], *, is_module: bool, goes_on: bool) -> None:
    """If it `goes_on`, it returns even when the script exits with 0."""
    _ours.append(sys.modules["__main__"])
    script, pid = ModuleType("__main__"), os.getpid()
    sys.modules["__main__"] = script
    vars(script).update({"__annotations__": {}} if sys.version_info < (3, 14) else {}, __builtins__=builtins)
    try:
        _run_module(program) if is_module else _run_path(program, script)
    except SystemExit as ending:
        if ending.code or not goes_on or pid != os.getpid():
            raise
    except BaseException:
        _leave_out_our_frames()
        raise


_ours: list[ModuleType] = []  # The __main__ that is running this.
# What `python -m` calls. run_module() would undo its changes to sys at the end, before the exit handlers have run.
_run_as_main: Any = vars(runpy)["_run_module_as_main"]


def _run_module(program: list[str]) -> None:
    sys.argv = ["-m", *program[1:]]
    _run_as_main(program[0])


def _run_path(program: list[str], script: ModuleType) -> None:
    sys.argv, path = program, os.path.join(os.getcwd(), program[0])
    has_folder_first = not getattr(sys.flags, "safe_path", sys.flags.isolated)
    if pkgutil.get_importer(path) is not None:  # A folder or a zip file, with a __main__.py.
        sys.path[:has_folder_first] = [path]
        return _run_as_main("__main__", False)
    if has_folder_first:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    vars(script).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with io.open_code(path) as file:
        source = file.read()
    return exec(compile(source, path, "exec", dont_inherit=True), vars(script))


def _leave_out_our_frames() -> None:
    """From the exception that is on its way out, so that Python still chooses the exit code."""
    theirs = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        entry = trace
        while entry is not None:
            if entry.tb_frame.f_globals is globals():
                trace = entry.tb_next
            entry = entry.tb_next
        sys.excepthook, trace = theirs, without_our_frames(trace)
        theirs(kind, error.with_traceback(trace), trace)

    sys.excepthook = hook
