"""Runs a script, or with -m a module, on the simulated GPU."""

import argparse
import os
import runpy
import sys

from . import running

parser = argparse.ArgumentParser(prog="python -m simulated_gpu", description=__doc__)
parser.add_argument("-m", dest="is_module", action="store_true")
parser.add_argument("script")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
sys.argv = [options.script, *options.arguments]
with running() as gpu:
    if options.is_module:
        runpy.run_module(options.script, run_name="__main__")
    else:
        sys.path.insert(0, os.path.dirname(os.path.abspath(options.script)))
        runpy.run_path(options.script, run_name="__main__")
counts = ", ".join(f"{gpu.counts[call]} {call}s" for call in ("page-lock", "upload", "op"))
print(f"Simulated GPU: {counts}, {gpu.counts['launch']} Triton launches, no faults.", file=sys.stderr)
