"""Random programs in PyTorch, the plain run, the checked run and the SuperDSC interpreter.

    KTIR_PROGRAMS=2000 pytest test/test_random_programs.py --hypothesis-seed=1

A failure prints the smallest program that Hypothesis can find with the same fault.
"""

import os

from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from support.random_calls import check
from support.random_lines import draw_program

LONG_RUN = os.environ.get("KTIR_PROGRAMS")


@settings(
    max_examples=int(LONG_RUN or 40),
    derandomize=not LONG_RUN,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.randoms(use_true_random=False))
def test_random_program(random):
    program = draw_program(random)
    note(repr(program))
    check(program)
