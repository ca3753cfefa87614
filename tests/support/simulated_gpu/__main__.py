"""Runs a script on the simulated GPU."""

import argparse
import os
import runpy
import sys

from . import running

parser = argparse.ArgumentParser(prog="python -m simulated_gpu", description=__doc__)
parser.add_argument("script")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
sys.argv = [options.script, *options.arguments]
sys.path.insert(0, os.path.dirname(os.path.abspath(options.script)))
with running() as gpu:
    runpy.run_path(options.script, run_name="__main__")
counts = ", ".join(f"{gpu.counts[call]} {call}s" for call in ("page-lock", "upload", "op"))
print(f"Simulated GPU: {counts}, {gpu.counts['launch']} Triton launches, no faults.", file=sys.stderr)
