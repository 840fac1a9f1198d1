"""Gains and multipliers in weights, feed-forward layers in parts, and heads that share a stick."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ktir
from helpers.runs import assert_runs_match


def checked(model, args, folder, **options):
    model = model.half().requires_grad_(False)
    program = ktir.compile(model, args, strict=True, **options)
    assert_runs_match(program, copy.deepcopy(model).float(), args, folder, 1e-2)
    return program.report().ops


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.gain = nn.Parameter(torch.rand(70) + 0.5)
        self.gate, self.up, self.down = (
            nn.Linear(70, width),
            nn.Linear(70, width),
            nn.Linear(width, 70),
        )

    def forward(self, x):
        x = self.gain * x
        return self.down(F.silu(self.gate(x)) * self.up(x)) * 0.22


@pytest.mark.parametrize("numerics", ["ieee", "dl16"])
def test_gains_and_multipliers_are_folded_only_under_fast_math(numerics, tmp_path):
    model, args = FeedForward(96), (torch.randn(33, 70).half(),)
    for fast_math, count in (False, 3), (True, 1):
        ops = checked(model, args, tmp_path, fast_math=fast_math, numerics=numerics)
        assert [op.opfunc for op in ops].count("mul") == count


@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("op", [torch.mul, torch.add, torch.sub])
def test_a_number_may_come_first(op, fast_math):
    x = torch.arange(8.0).half()
    assert ktir.compile(lambda x: op(5, x), (x,), fast_math=fast_math)(x).equal(op(5, x))


class Scaled(nn.Module):
    def __init__(self, gain, size, factor):
        super().__init__()
        torch.manual_seed(0)
        self.gain = nn.Parameter((torch.rand(256) + 1) * gain) if gain else None
        self.weight, self.factor = nn.Parameter(torch.randn(70, 256) * size), factor

    def forward(self, x):
        if self.gain is None:
            return F.linear(x, self.weight) * self.factor
        return F.linear(x * self.gain, self.weight)


@pytest.mark.parametrize(
    ("gain", "size", "factor", "spread"),
    [(1e-5, 0.03, 1, 3000), (2e4, 3, 1, 1e-3), (None, 1e-5, 1 / 16, 3000), (None, 5e3, 16, 1e-3)],
)
def test_a_folded_weight_may_leave_the_range_of_float16(gain, size, factor, spread, tmp_path):
    model, args = Scaled(gain, size, factor), ((torch.randn(9, 256) * spread).half(),)
    assert "mul" not in [op.opfunc for op in checked(model, args, tmp_path, fast_math=True)]


@pytest.mark.parametrize("fast_math", [False, True])
def test_a_layer_too_wide_for_lx_is_taken_in_parts(fast_math, tmp_path):
    target, args = ktir.Target(cores=4, lx_bytes=1 << 16), (torch.randn(2, 15, 70).half(),)
    ops = checked(FeedForward(1024), args, tmp_path, target=target, fast_math=fast_math)
    assert [op.opfunc for op in ops].count("batchmatmul") == 12


class Heads(nn.Module):
    def __init__(self, width, **options):
        super().__init__()
        torch.manual_seed(0)
        self.width, self.options = width, options
        self.projections = nn.ModuleList(nn.Linear(40, 128) for _ in "qkv")

    def forward(self, x, memory, mask):
        pairs = zip(self.projections, (x, memory, memory), strict=True)
        q, k, v = (each(x).unflatten(-1, (-1, self.width)).transpose(1, 2) for each, x in pairs)
        mask = None if self.options else mask[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, mask, **self.options)


@pytest.mark.parametrize(("width", "options"), [(32, {}), (16, {"is_causal": True, "scale": 0.4})])
def test_narrow_heads_attend_over_whole_sticks(width, options, tmp_path):
    mask = torch.arange(70) < torch.tensor([[70], [9]])
    args = torch.randn(2, 13, 40).half() * 2, torch.randn(2, 70, 40).half() * 2, mask
    ops = checked(Heads(width, **options), args, tmp_path, fast_math=True)
    assert not any(width in op.sizes for op in ops if op.opfunc == "batchmatmul")
