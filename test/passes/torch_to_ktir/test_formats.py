"""Nothing is narrowed or approximated unasked, and the checker warns where there is no choice."""

import warnings
from math import inf

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ktir
import ktir.superdsc
from helpers.oracle import assert_matches, error, opfuncs

pytestmark = pytest.mark.filterwarnings("error::ktir.RangeWarning")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_float32_log_of_a_small_probability():
    assert_matches(lambda p: p.clamp(min=1e-12).log(), torch.tensor([0, 1e-10, 0.5, 1e20]))


@pytest.mark.parametrize(
    "x", [normal(4, 64).half() * 2e-5, normal(4, 64).half() + 1000, normal(4, 64).bfloat16() * 1e6]
)
def test_layer_norm_of_tiny_distant_and_huge_values(x, tmp_path):
    def norm(x):
        return F.layer_norm(x, (64,), eps=1e-12)

    program = assert_matches(norm, x)
    if x.abs().max() < 1:  # an export holds every 16-bit float as DL16
        program.export_superdsc(tmp_path)
        assert error(torch.as_tensor(ktir.superdsc.run(tmp_path, x)[0]), norm(x.float())) < 1e-2


def test_layer_norm_of_a_row_that_spans_more_than_float16_does():
    assert_matches(lambda x: F.layer_norm(x, (3,)), torch.tensor([[6e4, -6e4, -6e4]]).half())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("width", [100, 9000])
def test_equal_values_have_no_spread(dtype, width):
    def spreads(x):
        return F.layer_norm(x, (width,), eps=1e-12), F.group_norm(x[:, None], 1), x.std(-1)

    x = torch.tensor([[3333], [-60000], [0.3], [1.7]], dtype=dtype).repeat(1, width)
    assert not any(result.any() for result in ktir.compile(spreads, strict=True)(x))


def test_the_exact_gelu_is_the_tanh_form_only_under_fast_math(tmp_path):
    x = torch.linspace(-4, -2, 256).half()
    assert (ktir.compile(F.gelu)(x) - F.gelu(x.float())).abs().max() < 1.5e-4
    ktir.compile(F.gelu, (x,), fast_math=True).save(tmp_path)
    assert opfuncs(ktir.compile(ktir.load(tmp_path).ir("torch"))) == {"gelufwd": 1}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_attention_rows_that_a_mask_lowers_altogether(dtype):
    mask = torch.zeros(8, 8, dtype=dtype)
    mask[0], mask[1], mask[2], mask[3, 1:] = torch.finfo(dtype).min, -1e4, -inf, -inf
    inputs = normal(3, 1, 2, 8, 64).to(dtype)
    assert_matches(F.scaled_dot_product_attention, *inputs, mask, tolerance=2e-2)
    if dtype == torch.float16:
        mask = mask.float().masked_fill(mask == -1e4, torch.finfo(torch.float32).min)
        assert_matches(F.scaled_dot_product_attention, *inputs, mask)


def test_a_boolean_mask_hides_scores_that_overflow():
    query, key, value = normal(3, 1, 2, 8, 64).half()
    key[:, :, -1] = 6e4
    assert_matches(F.scaled_dot_product_attention, query, key, value, torch.arange(8)[None] < 7)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_floor_division_is_eager_pytorchs(dtype):
    def quotients(x):
        return x // 0.1, x // -0.3, x.div(x[7], rounding_mode="floor"), 3 // x

    x = (torch.arange(-40, 40) / 10).to(dtype)
    torch.testing.assert_close(
        ktir.compile(quotients, strict=True)(x), quotients(x), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("mode", "shape"),
    [
        *((mode, (1, 2, 4, 9)) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")),
        *((mode, (1, 2, 4)) for mode in ("nearest", "linear")),
        *((mode, (1, 1, 4, 3, 2)) for mode in ("nearest", "trilinear")),
        ("nearest", (1, 1, 4, 90)),
    ],
)
def test_fractional_factors_are_eager_pytorchs(mode, shape):
    def resized(x):
        factors = [(1.2, 1.7, 2.2), (2.2, 0.7, 1.1)]
        return [F.interpolate(x, scale_factor=each[: x.ndim - 2], mode=mode) for each in factors]

    assert_matches(resized, normal(*shape), tolerance=0 if "nearest" in mode else 1e-5, cores=1)


@pytest.mark.parametrize(
    ("inputs", "weights", "message"),
    [
        (1e12, 1e-4, "saturates"),
        (1e-12, 1e6, "flush"),
        (1e6, 1e-12, "flush"),
        (1e6, 1e6, "saturates"),
    ],
)
def test_a_matmul_in_dl16_warns_of_its_range(inputs, weights, message):
    layer, x = nn.Linear(70, 8, bias=False).bfloat16(), normal(4, 70).bfloat16() * inputs
    layer.weight.data *= weights
    program = ktir.compile(nn.Sequential(layer), (x,), numerics="dl16")
    program(x)
    with warnings.catch_warnings(record=True, action="always") as caught:
        program.check(x)
    (warning,) = (str(each.message) for each in caught if each.category is ktir.RangeWarning)
    assert "(0): 'batchmatmul'" in warning and message in warning


def test_negligible_values_flush_without_a_warning():
    assert_matches(lambda x, v: (x * 30).softmax(-1) @ v, normal(4, 70), normal(70, 8))
    assert_matches(lambda x: F.layer_norm(x, (70,)), normal(4, 70).half() * 1e-4)


@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("factor", [100_000, 1e5])
def test_a_factor_with_no_dims_may_be_beyond_float16(factor, fast_math):
    def scale(small, large, factor):
        return small * factor, large / factor

    args = torch.tensor([0.5, -1e-3]).half(), torch.tensor([6e4, -50]).half(), torch.tensor(factor)
    found = ktir.compile(scale, strict=True, fast_math=fast_math).check(*args)
    torch.testing.assert_close(found, scale(*args), rtol=2.5e-3, atol=0)
