"""Whatever number in a program is wrong, the simulator gives an answer or a `ktir.Error`."""

import contextlib
import os
import re
from random import Random

import numpy as np
import pytest
import torch

import ktir
from helpers.simulated import simulate

MUTANTS = int(os.environ.get("KTIR_TEST_DRAWS", 6)) * 10


def mutant(text, random):
    """A number that is no part of a name or a type becomes a near one, or an extreme one."""
    found = random.choice(list(re.finditer(r"(?<=[ \[(])\d+(?=[ ,\])>])", text)))
    number = int(found[0])
    changed = random.choice(
        [0, -1, number + 1, number - 1, number * 2, number + 64, 1 << 40, (1 << 63) - 1]
    )
    return text[: found.start()] + str(changed) + text[found.end() :]


def model(table, rows, weights):
    return (torch.nn.functional.embedding(rows, table) @ weights).softmax(-1)


@pytest.mark.slow
def test_no_number_in_a_loop_nest_crashes_the_simulator():
    numbers, random = np.random.default_rng(0), Random(0)
    table, weights = (numbers.normal(size=s).astype(np.float16) for s in ((9, 200), (200, 70)))
    arrays = table, np.array([8, 0, 3]), weights
    text = ktir.compile(model, tuple(map(torch.from_numpy, arrays)), cores=6).ir(
        "loops", pretty=False
    )
    (expected,), caught = simulate(text, *arrays, check=True), 0
    for _ in range(MUTANTS):
        changed = mutant(text, random)
        with contextlib.suppress(ktir.Error):
            simulate(changed, *arrays)
        try:
            caught += not np.array_equal(simulate(changed, *arrays, check=True)[0], expected)
        except ktir.Error:
            caught += 1
    assert caught > MUTANTS // 2
