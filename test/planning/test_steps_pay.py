"""For each step of the planner, a workload that is illegal or much slower without it.

Reordering dims for the span limit has its workload in test_awkward_plans.py.
"""

import pytest
import torch
import torch.nn.functional as F

import ktir
from helpers.workloads import meta


def concatenation(x, y):
    return torch.cat([x.exp(), y.tanh()])


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def self_attention(x, q, k, v):
    """As written, V is projected while the scores are live."""
    return ((x @ q) @ (x @ k).mT).softmax(-1) @ (x @ v)


def feed_forward(x, up, down):
    return F.layer_norm(x + F.gelu(x @ up) @ down, x.shape[-1:])


# step: (function, shapes, most modelled microseconds)
WORKLOADS = {
    "absorbing copies": (concatenation, [(4096, 4096)] * 2, 1350),  # 1,737 without
    "ordering dims": (torch.bmm, [(32, 512, 128), (32, 128, 512)], 225),  # 441 without
    "ordering ops": (self_attention, [(8192, 128), *[(128, 128)] * 3], 2050),  # 3,362 without
    "a beam of folds": (feed_forward, [(1500, 384), (384, 1536), (1536, 384)], 104),  # 131 without
    "trying default sticks": (attention, [(1, 4, 100, 32)] * 3, 5.1),  # 8.8 without
}


@pytest.mark.parametrize("step", WORKLOADS)
def test_a_step_saves_time(step):
    function, shapes, most_us = WORKLOADS[step]
    args = tuple(meta(*shape) for shape in shapes)
    program = ktir.compile(function, args, fast_math=True, strict=True)
    assert program.report().to_dict()["time_us"] <= most_us


def test_an_indexed_dim_is_put_outermost():
    """It is the longest dim, which would otherwise go innermost."""
    table, rows = (torch.arange(200 * 128) % 251).reshape(200, 128).half(), torch.tensor([199, 3])
    program = ktir.compile(lambda table, rows: table[rows], (table, rows), strict=True)
    assert torch.equal(program.check(table, rows), table[rows])


def test_a_destination_that_is_read_later_is_copied():
    def function(x, y):
        old = -x
        new = old.clone()
        new[3:5] = y
        return new + old

    x, y = torch.ones(8, 128).half(), torch.full((2, 128), 5).half()
    assert torch.equal(ktir.compile(function, (x, y), strict=True).check(x, y), function(x, y))
