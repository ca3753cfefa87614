"""Searches generated training loops for a wrong batch: search_loops [COUNT] [SEED]. It exits 1 if it finds one."""

from __future__ import annotations

import sys
from typing import Any

import hypothesis
import loop_programs

_SHOWN = 8


def main(count: int = 10_000, seed: int = 0) -> None:
    tried, with_workers, failures = [0], [0], []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(loop_programs.programs)
    def search(program: Any) -> None:
        tried[0] += 1
        with_workers[0] += program[0]["workers"] > 0
        try:
            loop_programs.check(program)
        except Exception as error:
            failures.append((len(program[1]), str(program), f"{type(error).__name__}: {str(error)[-300:]}"))
        if tried[0] % 1000 == 0:
            print(f"{tried[0]:,} so far, {len(failures)} wrong", flush=True)

    search()
    for _, program, error in sorted(failures)[:_SHOWN]:
        print(program, error, sep="\n  ")
    print(f"{tried[0]:,} loops, {with_workers[0]:,} of them with workers: {len(failures)} wrong")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
