"""`python benchmarks search_loops` runs many more of the same."""

import loop_programs
from hypothesis import HealthCheck, given, settings


@settings(max_examples=200, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(loop_programs.programs)
def test_any_loop_gives_what_the_model_does(program):
    loop_programs.check(program)
