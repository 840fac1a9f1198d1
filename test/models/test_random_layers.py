"""Random programs that repeat a layer, in PyTorch and in each way that ktir can run them.

KTIR_PROGRAMS=2000 pytest test/models/test_random_layers.py
"""

import os
from random import Random

import pytest

import ktir
from helpers.random_calls import check, module_of
from helpers.random_layers import DIFFERENCES, draw_layers

SEEDS = range(int(os.environ.get("KTIR_PROGRAMS") or 20) // len(DIFFERENCES))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_random_layers(difference, seed):
    program = draw_layers(Random(f"{difference} {seed}"), difference)
    print(program)
    check(program)


@pytest.mark.slow
def test_drawn_layers_become_functions():
    """Otherwise the test above would try nothing but inline ops."""
    with_calls = 0
    for seed, difference in enumerate(DIFFERENCES):
        module, inputs, _ = module_of(draw_layers(Random(seed), difference))
        with_calls += "call @layer" in ktir.compile(module, tuple(inputs.values())).ir()
    assert with_calls > len(DIFFERENCES) / 2
