"""Looks among the programs of tests/image_programs.py for one whose batches change when it is wrapped."""

from __future__ import annotations

import argparse
import collections
import sys
import tempfile
from pathlib import Path

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings

from prefetch.images.record import recorder

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from image_programs import Program, check, programs, write_files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    usual = recorder.FEWEST_PIXELS_ON_CPU  # The programs' images are so tiny that few would be recorded.
    outcomes: collections.Counter[str] = collections.Counter()

    @seed(arguments.seed)
    @settings(
        max_examples=arguments.programs,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(programs())
    def search(program: Program) -> None:
        offload = True if outcomes.total() % 2 else "auto"
        recorder.FEWEST_PIXELS_ON_CPU = 0 if outcomes.total() % 4 else usual
        try:
            outcomes["the same" if check(program, root, offload=offload) else "refused by the stock loader"] += 1
        except Exception as error:
            outcomes["different"] += 1
            print(f"{type(error).__name__} with offload={offload!r}: {program}", flush=True)
        if outcomes.total() % 500 == 0:
            print(dict(outcomes), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        root = write_files(scratch)
        search()
    print(dict(outcomes))
    sys.exit(bool(outcomes["different"]))


if __name__ == "__main__":
    main()
