"""Sums and scans whose operands are never stored whole, in all three executors."""

import pytest
import torch

import ktir
from helpers.runs import assert_runs_match
from helpers.workloads import mamba_layer, meta

SMALL = ktir.Target(cores=2, lx_bytes=1 << 15)

LOOPED = {
    "sum": (lambda a, b: (a[:, None] - b[None]).abs().sum(-1), [(3, 1000), (5, 1000)]),
    "sum of rows": (lambda a, b: (a[:, None] + b[:, :, None]).sum(0), [(777, 70), (777, 3)]),
    "max": (lambda a, b: (a[:, None] * b[None]).amax(-1), [(3, 1000), (5, 1000)]),
    "matmul": (lambda a, b: a.tanh() @ (b * 0.5)[7:], [(2, 9, 900), (907, 70)]),
    "scan": (lambda a, b: (a[:, :, None] * b[:, None]).cumsum(0), [(9, 64), (9, 70)]),
    "scan of sticks": (lambda a, b: (a + b).cumprod(-1), [(4100, 8), (8,)]),
    "running maximum": (lambda a, b: (a + b).cummax(1)[0], [(60, 8, 70), (70,)]),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", LOOPED)
def test_a_time_loop_carries_the_total(name, dtype, tmp_path):
    (function, shapes), noise = LOOPED[name], torch.Generator().manual_seed(0)
    args = tuple(torch.randn(shape, generator=noise).to(dtype) for shape in shapes)
    program = ktir.compile(function, args, target=SMALL, strict=True)
    assert "ktir.time_loop" in program.ir("sticks")
    assert_runs_match(program, function, args, tmp_path, tolerance=1e-2)


def test_a_long_sum_keeps_its_small_terms_in_dl16():
    x = torch.full((2, 300_000), 0.25).half()
    program = ktir.compile(lambda x: (x * x).sum(-1), (x,), target=SMALL, numerics="dl16")
    torch.testing.assert_close(program(x), torch.full((2,), 18_750.0).half(), rtol=2e-3, atol=0)


@pytest.mark.parametrize("dims", [(-1,), (0,), (0, 3)])
def test_a_summed_product_is_a_matmul(dims, tmp_path):
    def function(a, b):
        return (a[:, :, None] * b[:, None]).sum(dims, keepdim=True)

    torch.manual_seed(0)
    args = torch.randn(3, 5, 70).half(), torch.randn(3, 66, 70).half()
    program = ktir.compile(function, args, strict=True)
    assert "mul" not in {op.opfunc for op in program.report().ops}
    assert_runs_match(program, function, args, tmp_path, tolerance=5e-3)


def test_a_summed_product_in_float32_is_not_narrowed():
    a, b = torch.full((4, 8), 1 + 2.0**-14), torch.ones(5, 8)
    program = ktir.compile(lambda a, b: (a[:, None] * b[None]).sum(-1), (a, b))
    assert torch.equal(program(a, b), a @ b.T)


def test_the_product_is_not_stored():
    args = meta(8, 1 << 25), meta(8, 1 << 25)
    program = ktir.compile(lambda a, b: (a[:, None] - b[None]).abs().amax(-1), args)
    report = program.report().to_dict()
    assert report["ddr_bytes"] < 1.05 * report["min_ddr_bytes"]


@pytest.mark.slow
def test_a_state_space_layer_fits_at_full_context():
    report = ktir.compile(*mamba_layer(32768), strict=True).report().to_dict()
    assert report["memory_bytes"] < 8e9
