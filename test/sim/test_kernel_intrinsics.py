"""The `spyreop` ops and DF16 in kernels, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import ktir
from helpers.kernel_text import assert_maps, function, load, store

DF16 = "!spyreop.df16"
X = np.array([-9, -2.5, -1, 0, 0.25, 1, 3, 12], np.float32)


def mapping(code, type, size=8):
    """Makes `%out` from `%in`. The code makes `%r` from an element `%a` and its mirror `%b`."""
    tensor = f"tensor<{size}x{type}>"
    return f"""
        %blank = tensor.empty() : {tensor}
        %mirror = tensor.extract_slice %in[{size - 1}] [{size}] [-1] : {tensor} to {tensor}
        %out = linalg.map ins(%in, %mirror : {tensor}, {tensor}) outs(%blank : {tensor})
          (%a: {type}, %b: {type}, %unused: {type}) {{
            {code}
            linalg.yield %r : {type}
          }}
    """


def df16_kernel(code):
    type = f"8x{DF16}"
    body = load("%in", "%X", type) + mapping(code, DF16) + store("%out", "%Y", type)
    return ktir.load_kernel(function(body, type, type))


@pytest.mark.parametrize(
    ("op", "meaning"),
    [
        ("exp %b", lambda a, b: b.exp().half()),
        ("sqrt %a", lambda a, b: a.sqrt()),
        ("rsqrt %a", lambda a, b: a.rsqrt()),
        ("reciprocal %a", lambda a, b: 1 / a),
        ("realdiv %a, %b", torch.div),
        ("sigmoid %a", lambda a, b: a.sigmoid()),
        ("silu %a", lambda a, b: functional.silu(a)),
        ("gelu %a", lambda a, b: functional.gelu(a, approximate="tanh")),
        ("softplus %a beta 0.5 threshold 1.0", lambda a, b: functional.softplus(a, 0.5, 1)),
        ("select %a, %a, %b", lambda a, b: torch.where(a != 0, a, b)),
        ("constant 1.5", lambda a, b: torch.full_like(a, 1.5)),
    ],
)
def test_functions(op, meaning):
    expected = meaning(torch.tensor(X), torch.tensor(X).flip(0)).half().numpy()
    assert_maps(
        mapping(f"%r = spyreop.{op} : f16", "f16"), X.astype(np.float16), expected, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("predicate", "meaning"),
    [
        *(("equal", np.equal), ("notequal", np.not_equal)),
        *(("greaterthan", np.greater), ("greaterequal", np.greater_equal)),
        *(("lesserthan", np.less), ("lesserequal", np.less_equal)),
    ],
)
def test_comparisons_give_one_or_zero(predicate, meaning):
    x = np.array([1, 2, 5, np.nan, 0, 3, 2, 4], np.float32)
    code = f"%r = spyreop.compare <{predicate}> %a, %b : f32"
    assert_maps(mapping(code, "f32"), x, meaning(x, x[::-1]).astype(np.float32))


@pytest.mark.parametrize(
    ("op", "bits", "meaning"),
    [
        ("addi32toi32 %a, %b", 32, lambda a, b: a + b),
        ("addi64toi64 %a, %b", 64, lambda a, b: a + b),
        ("muli32toi32 %a, %b", 32, lambda a, b: a * b),
        ("idx32toaddr %a base %b stride %a", 32, lambda a, b: b + a * a),
    ],
)
def test_integers_wrap(op, bits, meaning):
    x = np.array([2**31 - 1, -7, 3, 70000, 90000, 0, 5, 2], np.int64)
    x, expected = (each.astype(f"int{bits}") for each in (x, meaning(x, x[::-1])))
    assert_maps(mapping(f"%r = spyreop.{op}", f"i{bits}"), x, expected)


def test_the_three_stages_of_a_layer_norm():
    x = np.random.default_rng(0).normal(1, 0.05, (4, 6)).astype(np.float32)
    body = """
        %row = tensor.empty() : tensor<4xf32>
        %m, %s = linalg.generic {iterator_types = ["parallel", "reduction"], indexing_maps = [
            affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>]}
            ins(%in : tensor<4x6xf32>) outs(%row, %row : tensor<4xf32>, tensor<4xf32>) {
          ^bb0(%a: f32, %unused: f32, %unused_too: f32):
            %mean, %squares = spyreop.exx2 %a : f32
            linalg.yield %mean, %squares : f32, f32
        } -> (tensor<4xf32>, tensor<4xf32>)
        %w = arith.constant 2.0 : f32
        %b = arith.constant 5.0 : f32
        %out = linalg.generic {iterator_types = ["parallel", "parallel"], indexing_maps = [
            affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>]}
            ins(%m, %s : tensor<4xf32>, tensor<4xf32>) outs(%in : tensor<4x6xf32>) {
          ^bb0(%mean: f32, %squares: f32, %a: f32):
            %scale = spyreop.layernormscale %mean squares %squares : f32
            %r = spyreop.layernormnorm %a squares %mean scale %scale weight %w bias %b : f32
            linalg.yield %r : f32
        } -> tensor<4x6xf32>
    """
    assert_maps(body, x, functional.layer_norm(torch.tensor(x), [6]).numpy() * 2 + 5, rtol=5e-4)


def test_exx2_needs_a_reduction():
    with pytest.raises(ktir.Error, match=r"'spyreop\.exx2' op must be the whole body"):
        assert_maps(mapping("%r, %s = spyreop.exx2 %a : f32", "f32"), X, X)


def test_df16_has_nine_bits_of_fraction_and_more_range_than_float16():
    kernel = df16_kernel(f"%r = spyreop.exp %a : {DF16}")
    fraction, exponent = np.frexp(np.exp(X))
    expected = np.ldexp(np.round(fraction * 1024) / 1024, exponent)
    for run in (kernel.run, kernel.run, kernel.check):
        results = run(x=X.astype(np.float16), y=np.zeros(8, np.float32))
        np.testing.assert_array_equal(results["y"], expected)
        np.testing.assert_array_equal(results["x"], X, strict=True)


def test_df16_arithmetic_rounds_at_each_op():
    kernel = df16_kernel(f"""
        %big = arith.constant 1024.0 : {DF16}
        %splat = arith.constant dense<1024.0> : tensor<{DF16}>
        %same = tensor.extract %splat[] : tensor<{DF16}>
        %sum = arith.addf %a, %big : {DF16}
        %r = arith.subf %sum, %same : {DF16}
    """)
    np.testing.assert_array_equal(kernel.run(x=X, y=X)["y"], [-9, -2, -1, 0, 0, 2, 4, 12])


def test_df16_may_be_passed_as_bits():
    kernel, bits = df16_kernel(f"%r = spyreop.sqrt %a : {DF16}"), np.full(8, 0x2600, np.uint16)
    assert kernel.run(x=bits, y=bits)["y"].tolist() == [0x3200] * 8  # the root of 2**-12
    with pytest.raises(ktir.Error, match=r"views %x .* which holds i32, as DF16"):
        kernel.run(x=bits.astype(np.int32), y=bits)


def test_a_device_does_not_disturb_its_kernel():
    body = load("%in", "%X", "8xf32") + store("%in", "%Y", "8xf32")
    text = 'ktdf_arch.device @d import("absent.mlir")\n' + function(body, "8xf32", "8xf32")
    np.testing.assert_array_equal(ktir.load_kernel(text).run(x=X, y=X * 0)["y"], X)


def casting(kind, source, result, written="(i) -> (i)", shape="8"):
    """Makes `%out` from `%in` with a `numeric_cast`, whose result has the map `written`."""
    return f"""
        %blank = tensor.empty() : tensor<{shape}x{result}>
        %out = linalg.generic {{iterator_types = ["parallel"],
            indexing_maps = [affine_map<(i) -> (i)>, affine_map<{written}>]}}
            ins(%in : tensor<8x{source}>) outs(%blank : tensor<{shape}x{result}>) {{
          ^bb0(%a: {source}, %unused: {result}):
            %cast = spyreop.numeric_cast %a {{kind = "{kind}"}} : {source} -> {result}
            %r = spyreop.identity %cast : {result}
            linalg.yield %r : {result}
        }} -> tensor<{shape}x{result}>
    """


def test_a_numeric_cast_rounds():
    assert_maps(casting("fp32todl16", "f32", "f16"), X / 3, (X / 3).astype(np.float16))


def test_a_numeric_cast_staggers_through_its_result_map():
    code = casting("dl16tofp32", "f16", "f32", "(i) -> (i mod 2, i floordiv 2)", "2x4")
    assert_maps(code, X.astype(np.float16), X.reshape(4, 2).T.copy())


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (casting("dl16tofp32", "f32", "f16"), "expects f16 -> f32 for dl16tofp32, but has f32"),
        (casting("other", "f32", "f16"), "expects a kind of dl16tofp32 or fp32todl16"),
        (casting("fp32todl16", "f32", "f16", "(i) -> (i mod 4)"), "two points to one element"),
    ],
    ids=["direction", "kind", "map"],
)
def test_a_wrong_numeric_cast_is_refused(code, message):
    with pytest.raises(ktir.Error, match=message):
        assert_maps(code, X, X.astype(np.float16))
