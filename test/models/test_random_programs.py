"""Random programs in PyTorch, the plain run, the checked run and the SuperDSC interpreter.

    KTIR_PROGRAMS=2000 pytest test/models/test_random_programs.py --hypothesis-seed=1

A failure prints the smallest program that Hypothesis can find with the same fault.
"""

import os

from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from helpers.random_breaks import GraphBreaks, HiddenWrites
from helpers.random_calls import check
from helpers.random_experts import RandomExperts
from helpers.random_lines import draw_program

LONG_RUN = os.environ.get("KTIR_PROGRAMS")


def runs(share):
    """Settings that draw one program for each `share` that the run has."""
    return settings(
        max_examples=max(int(LONG_RUN or 40) // share, 1),
        derandomize=not LONG_RUN,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@runs(1)
@given(st.randoms(use_true_random=False))
def test_random_program(random):
    program = draw_program(random)
    note(repr(program))
    check(program)


@runs(3)
@given(st.randoms(use_true_random=False))
def test_views_across_graph_breaks(random):
    program = GraphBreaks.draw(random)
    note(repr(program))
    program.check()


@runs(8)
@given(st.randoms(use_true_random=False))
def test_mixtures_of_experts(random):
    program = RandomExperts.draw(random)
    note(repr(program))
    program.check()


@runs(5)
@given(st.randoms(use_true_random=False))
def test_writes_through_data_between_calls(random):
    program = HiddenWrites.draw(random)
    note(repr(program))
    program.check()
