"""A slice of the search in whole_programs.py."""

import collections

import pytest
import whole_programs


@pytest.mark.parametrize("first", range(0, 160, 20))
def test_generated_programs_give_the_unwrapped_loaders_batches(first):
    outcomes = collections.Counter()
    for seed in range(first, first + 20):
        try:
            outcomes[whole_programs.outcome(seed)] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}: {whole_programs.program(seed)}") from error
    assert outcomes["moved"] >= 12
