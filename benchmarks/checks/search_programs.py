"""Looks among the programs of tests/support/whole_programs.py for one whose batches change when it is wrapped.

With no GPU, those that draw a CUDA device run on the simulated one. With --costs it looks among those of counting.py
for one that takes more decodes, resizes or memory.
"""

from __future__ import annotations

import argparse
import collections
import gc
import sys
import traceback

import counting
import torch
import whole_programs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0, help="the first program's; each next one has the next")
    parser.add_argument("--costs", action="store_true")
    arguments = parser.parse_args()
    search = counting if arguments.costs else whole_programs
    torch.set_num_threads(1)
    gc.freeze()  # Or every collection walks through all the libraries, and makes each worker copy their pages.
    outcomes: collections.Counter[str] = collections.Counter()
    for seed in range(arguments.seed, arguments.seed + arguments.programs):
        try:
            outcomes[search.outcome(seed)] += 1
        except Exception:
            outcomes["different"] += 1
            print(f"seed {seed}: {search.program(seed)}\n{traceback.format_exc(limit=-2)}", flush=True)
        if outcomes.total() % 500 == 0:
            print(dict(outcomes), flush=True)
    print(dict(outcomes))
    sys.exit(bool(outcomes["different"]))


if __name__ == "__main__":
    main()
