"""The rules for ops that the device has no OpFunc for, against PyTorch."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

import ktir
from helpers.oracle import assert_matches

EVERY_FLOAT16 = torch.arange(-(2**15), 2**15).short().view(torch.float16).reshape(256, 256)
AWKWARD = torch.tensor([0, 1e-3, 0.1, 0.5, 1, 1.5, 2, 3, 7.25, 40, 1000, inf]).half()
AWKWARD = torch.cat([AWKWARD, -AWKWARD, torch.tensor([nan]).half()])


def assert_each_close(names, *inputs, rtol, atol=0.0):
    """Element by element, so that a large result cannot hide the error in a small one."""

    def function(*tensors):
        return {name: getattr(torch, name)(*tensors) for name in names.split()}

    ours = ktir.compile(function, inputs, strict=True)(*inputs)
    exact = function(*(x.double() for x in inputs))
    expected = {name: exact[name].to(ours[name].dtype) for name in exact}
    torch.testing.assert_close(ours, expected, rtol=rtol, atol=atol, equal_nan=True)


def test_rounding_is_exact_on_every_float16():
    assert_each_close("ceil trunc round frac sign", EVERY_FLOAT16, rtol=0)
    assert_each_close("signbit", EVERY_FLOAT16.nan_to_num(0, inf, -inf), rtol=0)


@pytest.mark.parametrize(
    "names",
    [
        "exp2 expm1 log2 log10 log1p",
        "sinh cosh asinh acosh atanh",
        "asin acos atan erfc erfinv",
        "sin cos",
    ],
)
def test_functions_are_within_two_steps_on_every_float16(names):
    assert_each_close(names, EVERY_FLOAT16, rtol=2e-3, atol=2e-6)


def test_float32_keeps_its_range_and_precision():
    x = torch.logspace(-30, 30, 500)
    assert_each_close("log2 log1p asinh atan", x, rtol=1e-4)
    assert_each_close("sin cos", torch.linspace(-4e5, 4e5, 999), rtol=0, atol=2e-5)
    assert ktir.compile(torch.sin, (x,))(x).abs().max() <= 1.0001


def test_pairs_of_zeros_infinities_and_nans():
    a, b = torch.meshgrid(AWKWARD, AWKWARD, indexing="ij")
    assert_each_close("fmax fmin fmod", a.clamp(-40, 40), b.where(b.abs() != 1e-3, 9), rtol=0)
    assert_each_close("atan2 logaddexp", a, b, rtol=2e-3, atol=1e-6)
    assert_each_close("copysign", a, b.nan_to_num(1, inf, -inf), rtol=0)
    assert_each_close("pow hypot", a.nan_to_num(nan), b.nan_to_num(nan), rtol=2e-3, atol=1e-7)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).half()


ROWS = torch.tensor([[2, 0, 1, 1], [0, 2, 2, 0]])
EXACT = {
    "sign": (lambda x: (x.sign(), x.nan_to_num(3, 4, 5)), AWKWARD),
    "running_extremes": (lambda x: (*x.cummax(1), *x.cummin(0)), normal(5, 70).round()),
    "count": (lambda x: (x > 0).cumsum(1), normal(2, 3000)),
    "rank_0_scan": (lambda x: (x.cumsum(0), x.prod(), *x.cummax(0)), normal()),
    "diagonals": (lambda x: (x.diagonal(1, 2, 0), x[0].diag(-1)), normal(3, 4, 5)),
    "unfold": (lambda x: (x.unfold(1, 3, 2), x.unfold(-1, 5, 1)), normal(2, 9, 5)),
    "take": (lambda x, i: x.take(i - 1), normal(3, 5), ROWS),
    "scatter": (lambda x, i: x.scatter(0, i, -x[1:]), normal(3, 4), ROWS),
    "diagonal_scatter": (lambda x: x.diagonal_scatter(-x[0, :3], 1), normal(3, 4)),
    "masked_scatter": (lambda x, m: x[0].masked_scatter(m, -x), normal(2, 4), ROWS > 0),
    "crop_then_wrap": (lambda x: F.pad(x, (2, -1, -1, 1), "circular"), normal(2, 4, 5)),
    "pooled_positions": (
        lambda x: F.max_pool2d(x, (3, 2), 2, 1, (1, 2), ceil_mode=True, return_indices=True),
        normal(2, 3, 7, 8).round(),
    ),
    "adaptive_positions": (
        lambda x: F.adaptive_max_pool2d(x, (3, 5), return_indices=True),
        normal(3, 7, 4).round(),
    ),
    "nearest": (
        lambda x: (F.interpolate(x, (7, 4)), F.interpolate(x, scale_factor=1.7)),
        normal(1, 3, 4, 5),
    ),
}
ROUNDED = {
    "quotients": lambda x: (x // 0.25, x.div(x[0], rounding_mode="trunc"), x.round(decimals=1)),
    "remainders": lambda x: (x % 0.75, x % -0.75, 3 % x),
    "powers": lambda x: (2**x, x.abs() ** x[0], (x * 0.5).clamp(-1, 1).tan()),
    "scans": lambda x: (x.cumsum(1), x.cumprod(0), x.logcumsumexp(-1)),
    "products": lambda x: (x.prod(0), (x * 0.1 + 1).prod(1, True), (x * 0.01 + 1).prod()),
}


@pytest.mark.parametrize("name", EXACT)
def test_moves_and_choices_are_exact(name):
    assert_matches(*EXACT[name], tolerance=0)


@pytest.mark.parametrize("name", ROUNDED)
def test_arithmetic(name):
    assert_matches(ROUNDED[name], normal(5, 70))


def test_a_float32_remainder_is_left_to_the_host():
    with pytest.raises(ktir.UnsupportedError, match="remainder of float32"):
        ktir.compile(lambda x: x % 3, (torch.ones(4),), strict=True)


def test_an_op_that_sees_strides_is_refused():
    with pytest.raises(ktir.UnsupportedError, match=r"as_strided.*lies in memory"):
        ktir.compile(lambda x: x.as_strided((2, 2), (1, 2)), (normal(3, 3),))
