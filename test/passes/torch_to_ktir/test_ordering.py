"""Sorts, medians, searches and histograms, which must equal PyTorch's exactly."""

from math import inf, nan

import pytest
import torch

import ktir
from helpers.runs import three_runs
from ktir.frontend.calling import trees


def awkward(*shape, dtype=torch.float16):
    """Ties, both zeros, infinities and NaN."""
    draw = torch.Generator().manual_seed(0)
    x = (torch.randn(shape, generator=draw) * 8).round().flatten()
    x[::7], x[::11], x[::13] = nan, inf, -inf
    return x.reshape(shape).to(dtype)


def noise(*shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype)


def assert_equal(ours, theirs):
    pairs = [trees.flatten(each)[0] for each in (ours, theirs)]
    torch.testing.assert_close(*pairs, rtol=0, atol=0, equal_nan=True)


def assert_exact(function, *inputs, **options):
    program = ktir.compile(function, inputs, strict=True, **options)
    assert_equal(program.check(*inputs), function(*inputs))
    return program


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_short_rows_are_sorted_stably(dtype):
    def function(x):
        return x.sort(stable=True), x.sort(dim=0, descending=True, stable=True), x.msort()

    assert_exact(function, awkward(9, 3, 70, dtype=dtype))


@pytest.mark.parametrize(("shape", "descending"), [((2100,), True), ((256, 130), False)])
def test_long_rows_go_through_the_network(shape, descending):
    def function(x):
        return x.sort(descending=descending, stable=True)

    x = awkward(*shape)
    program = ktir.compile(function, (x,), strict=True)
    assert_equal(program(x), function(x))
    assert max(op["trips"] for op in program.report().to_dict()["ops"]) > 1


def test_a_sort_keeps_the_sign_of_zero():
    x = torch.tensor([0.0, -0.0, 1, -0.0, 0.0]).half()
    ours = ktir.compile(lambda x: x.sort(descending=True).values, strict=True)(x)
    assert ours.signbit().tolist() == [False, False, True, True, False]


def test_an_export_sorts_too(tmp_path):
    x = awkward(3, 40).nan_to_num(0, 99, -99)
    program = ktir.compile(lambda x: x.sort(stable=True), (x,), strict=True)
    for values, positions in three_runs(program, (x,), tmp_path):
        assert_equal([values.half(), positions.long()], x.sort(stable=True))


def test_sorts_of_nothing_and_of_one_element():
    def function(x):
        return x[0, 0].sort(), x[:1].sort(0), x[:0].sort(), x[0, 0].median(0), x[:0].median()

    assert_exact(function, noise(2, 3))


def test_tokens_are_sorted_by_expert_on_the_device():
    def function(scores, rows, local):
        experts, order = scores.topk(2).indices.flatten().sort(stable=True)
        others = (scores > 0).argsort(stable=True), experts.median(), torch.isin(experts, local)
        return experts, rows[order // 2], others

    assert_exact(function, noise(12, 8), noise(12, 64), torch.tensor([2, 2**40, 5]))


@pytest.mark.filterwarnings("ignore::ktir.HostOpWarning")
def test_large_integers_are_sorted_by_the_host():
    def function(x, ids):
        return torch.where(x > 0, ids, 0).sort().values

    inputs = noise(9), 2**40 - torch.arange(9)
    assert_equal(ktir.compile(function)(*inputs), function(*inputs))


@pytest.mark.slow
def test_medians_and_kth_values():
    def function(x, y):
        medians = x.median(1), x.median(0, keepdim=True), x.nanmedian(1), x.nanmedian(), x.median()
        return medians, y.kthvalue(3, 0), y.kthvalue(1, keepdim=True), y.median()

    assert_exact(function, awkward(12, 6), noise(7, 10, dtype=torch.float32))
    assert_exact(torch.nanmedian, torch.full([5], nan))


@pytest.mark.parametrize("count", [1, 5, 100])
def test_searches(count):
    def function(x, edges, rows):
        return (
            torch.bucketize(x, edges),
            torch.bucketize(x, edges, right=True, out_int32=True),
            torch.bucketize(x, rows[0]),
            torch.searchsorted(edges, 0.25),
            torch.searchsorted(rows, x, side="right", sorter=rows.argsort()),
            torch.isin(x, edges),
            torch.isin(x, rows, invert=True),
        )

    edges = (noise(count) * 8).round().sort().values
    assert_exact(function, awkward(3, 70), edges, noise(3, count) * 8)


def test_histograms():
    def function(x, y):
        limited = x.histc(16, -8, 8), x.histc(7, -3.5, 2.25), y.histc(100, -1, 1)
        return limited, y.histc(10), y[:1, :1].histc(3), y[:0].histc(4)

    assert_exact(function, awkward(9, 70, dtype=torch.float32), noise(50, 60, dtype=torch.float32))


def test_a_histogram_of_one_value_that_is_too_large_to_take_a_step_of_1():
    values = torch.tensor([1e9, -1e30, 2**24, -(2**24), 2**24 - 1, 2**25 - 2])
    assert_exact(lambda x: [each.expand(3).histc(6) for each in x], values)


def test_a_histogram_without_limits_refuses_an_infinity():
    program = ktir.compile(lambda x: x.histc(4), (noise(9),), strict=True)
    with pytest.raises(ktir.Error, match="histc needs finite data"):
        program(awkward(9))


CASTS = {
    "float16": (torch.float16, lambda x: (x.long(), x.int() * 3)),
    "bfloat16": (torch.bfloat16, lambda x: x.clamp(-1023, 1023).long()),
    "bins": (torch.float32, lambda x: torch.arange(300.0).to(x)[x.clamp(0, 299.5).long()]),
}


@pytest.mark.parametrize("name", CASTS)
def test_small_floats_become_integers(name):
    dtype, function = CASTS[name]
    x = (noise(3, 70).float() * torch.logspace(-2, 4, 70)).to(dtype)
    assert_exact(function, x)
    program = ktir.compile(function, x)
    x[1, 5] = nan
    with pytest.raises(ktir.Error, match="NaN is cast to an integer"):
        program(x)
