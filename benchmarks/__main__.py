"""Runs one of the benchmarks: python benchmarks NAME [ARGUMENTS]. With no name, it lists them."""

from __future__ import annotations

import ast
import runpy
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_SCRIPTS = {
    path.stem: path for pattern in ("gpu.py", "speed/*.py", "checks/*.py") for path in sorted(_HERE.glob(pattern))
}

if len(sys.argv) < 2 or sys.argv[1] not in _SCRIPTS:
    summaries = {name: (ast.get_docstring(ast.parse(path.read_text())) or "") for name, path in _SCRIPTS.items()}
    sys.exit("\n".join([__doc__, "", *(f"{name:26}{text.splitlines()[0]}" for name, text in summaries.items())]))
sys.path.append(str(_HERE.parent / "tests" / "support"))
_module = ".".join(_SCRIPTS[sys.argv.pop(1)].relative_to(_HERE).with_suffix("").parts)
runpy.run_module(_module, run_name="__main__", alter_sys=True)
