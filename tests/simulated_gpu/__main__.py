"""Runs a script on the simulated GPU."""

import argparse
import os
import runpy
import sys

from . import running

parser = argparse.ArgumentParser(prog="python -m simulated_gpu", description=__doc__)
parser.add_argument("--interpret", action="store_true", help="run the image and JPEG kernels in Triton's interpreter")
parser.add_argument("--interpret-first", type=int, default=0, metavar="N", help="or only the first N ops")
parser.add_argument("script")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
sys.argv = [options.script, *options.arguments]
sys.path.insert(0, os.path.dirname(os.path.abspath(options.script)))
with running(interprets=options.interpret or options.interpret_first) as gpu:
    if not gpu.interprets:  # The JPEG kernels take the interpreter seconds an image.
        import scan_batches

        scan_batches.launches.decode = scan_batches.by_reference()
    runpy.run_path(options.script, run_name="__main__")
counts = ", ".join(f"{gpu.counts[call]} {call}s" for call in ("page-lock", "upload", "op"))
print(f"Simulated GPU: {counts}, {gpu.counts['launch']} Triton launches, no faults.", file=sys.stderr)
