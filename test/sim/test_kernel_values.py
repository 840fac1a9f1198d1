"""The `arith`, `math`, `tensor` and `linalg` ops in kernels, against NumPy."""

import math
import operator

import ml_dtypes
import numpy as np
import pytest

import ktir
from helpers.kernel_text import assert_gives, assert_maps, load, store, type_of

X = np.arange(24, dtype=np.float32).reshape(4, 6) - 7
TENSOR = "tensor<4x6xf32>"


def with_reversed(array):
    """Defines `%other`, which is a 1-D `%in` backwards."""
    type, size = f"tensor<{type_of(array)}>", len(array)
    return f"%other = tensor.extract_slice %in[{size - 1}] [{size}] [-1] : {type} to {type}\n"


INTEGERS = np.array([-7, 7, -2, 3, 1, 2, 2, 2], np.int32)


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("divsi", lambda a, b: int(a / b)),
        ("remsi", math.fmod),
        ("floordivsi", operator.floordiv),
        ("ceildivsi", lambda a, b: math.ceil(a / b)),
        ("divui", lambda a, b: (a % 2**32) // (b % 2**32)),
        ("remui", lambda a, b: (a % 2**32) % (b % 2**32)),
        ("ceildivui", lambda a, b: -(-(a % 2**32) // (b % 2**32))),
        ("maxui", lambda a, b: max(a % 2**32, b % 2**32)),
        ("minsi", min),
        ("xori", operator.xor),
    ],
)
def test_integer_arithmetic(name, meaning):
    pairs = zip(INTEGERS.tolist(), INTEGERS[::-1].tolist(), strict=True)
    expected = np.array([int(meaning(a, b)) for a, b in pairs]).astype(np.int32)
    body = f"%out = arith.{name} %in, %other : tensor<8xi32>"
    assert_maps(with_reversed(INTEGERS) + body, INTEGERS, expected)


@pytest.mark.parametrize("ordering", "ou")
@pytest.mark.parametrize("test", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_float_comparisons(ordering, test):
    x = np.array([1, np.nan, 2, 3, 1], np.float32)
    x = np.concatenate([x, [5, 0]]).astype(np.float32)
    expected = np.where(np.isnan(x + x[::-1]), ordering == "u", getattr(operator, test)(x, x[::-1]))
    body = f"%out = arith.cmpf {ordering}{test}, %in, %other : tensor<7xf32>"
    assert_maps(with_reversed(x) + body, x, expected)


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("erf", math.erf),
        ("exp2", lambda x: 2**x),
        ("atan", math.atan),
        ("rsqrt", lambda x: x**-0.5),
        ("round", lambda x: int(x + 0.5)),
        ("roundeven", round),
    ],
)
def test_math(name, meaning):
    x = np.array([0.5, 1.5, 2.5, 0.1], np.float32)
    expected = np.array([meaning(float(each)) for each in x], np.float32)
    assert_maps(f"%out = math.{name} %in : tensor<4xf32>", x, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        ("extui", np.int8([-1, 5]), np.int32([255, 5])),
        ("extsi", np.array([True, False]), np.int32([-1, 0])),
        ("trunci", np.int32([2, 3]), np.array([False, True])),
        ("trunci", np.int32([257, -1]), np.int8([1, -1])),
        ("uitofp", np.int8([-1, 5]), np.float16([255, 5])),
        ("fptosi", np.float16([-1.5, 2.75]), np.int16([-1, 2])),
        ("bitcast", np.float16([1, -2]), np.int16([0x3C00, -0x4000])),
        ("extf", np.float16([0.1, 3]), np.float16([0.1, 3]).astype(np.float64)),
        ("truncf", np.float64([0.1, 1e6]), np.float64([0.1, 1e6]).astype(ml_dtypes.bfloat16)),
    ],
)
def test_casts(op, x, expected):
    body = f"%out = arith.{op} %in : tensor<{type_of(x)}> to tensor<{type_of(expected)}>"
    assert_maps(body, x, expected)


def test_float16_arithmetic_rounds_at_every_op():
    x = np.float16([2048, 1, 0.1])
    body = """%one = arith.constant dense<1.0> : tensor<3xf16>
        %sum = arith.addf %in, %one : tensor<3xf16>
        %out = arith.subf %sum, %in : tensor<3xf16>"""
    assert_maps(body, x, x + np.float16(1) - x)


def test_a_bfloat16_constant():
    expected = np.array([[1.5, -np.inf], [3e38, 1e-3]], ml_dtypes.bfloat16)
    body = "%out = arith.constant dense<[[1.5, 0xFF80], [3.0e38, 1.0e-3]]> : tensor<2x2xbf16>"
    assert_maps(body, X, expected)


def test_a_reshape_that_needs_a_copy():
    body = f"""%empty = tensor.empty() : tensor<6x4xf32>
        %t = linalg.transpose ins(%in : {TENSOR}) outs(%empty : tensor<6x4xf32>)
          permutation = [1, 0]
        %shape = tensor.from_elements %c3, %c8 : tensor<2xindex>
        %any = tensor.reshape %t(%shape) : (tensor<6x4xf32>, tensor<2xindex>) -> tensor<?x?xf32>
        %out = tensor.cast %any : tensor<?x?xf32> to tensor<3x8xf32>"""
    assert_maps(body, X, X.T.reshape(3, 8))


def test_slices_and_insertions_leave_their_operands_alone():
    body = f"""%column = tensor.extract_slice %in[1, %c5] [3, 1] [1, 1] : {TENSOR} to tensor<3xf32>
        %a = tensor.insert_slice %column into %in[0, 0] [1, 3] [1, 2] : tensor<3xf32> into {TENSOR}
        %corner = tensor.extract %in[%c0, %c0] : {TENSOR}
        %b = tensor.insert %corner into %a[%c3, %c3] : {TENSOR}
        %out = tensor.concat dim(0) %b, %in : ({TENSOR}, {TENSOR}) -> tensor<8x6xf32>"""
    changed = X.copy()
    changed[0, ::2], changed[3, 3] = X[1:, 5], X[0, 0]
    assert_maps(body, X, np.concatenate([changed, X]))


def test_pad_and_generate():
    body = f"""%out = tensor.pad %in low[1, 0] high[0, %c2] {{
        ^bb0(%i: index, %j: index):
          %n = arith.index_cast %j : index to i32
          %f = arith.sitofp %n : i32 to f32
          tensor.yield %f : f32
        }} : {TENSOR} to tensor<5x8xf32>"""
    expected = np.tile(np.arange(8, dtype=np.float32), (5, 1))
    expected[1:, :6] = X
    assert_maps(body, X, expected)


def test_a_generic_that_looks_values_up():
    body = f"""%out = linalg.generic {{iterator_types = ["parallel", "parallel"],
          indexing_maps = [affine_map<(i, j) -> (i, j)>]}} outs(%in : {TENSOR}) {{
        ^bb0(%a: f32):
          %i = linalg.index 0 : index
          %size = math.absf %a : f32
          %n = arith.fptosi %size : f32 to i32
          %k = arith.index_cast %n : i32 to index
          %j = arith.remui %k, %c6 : index
          %found = tensor.extract %in[%i, %j] : {TENSOR}
          linalg.yield %found : f32
        }} -> {TENSOR}"""
    assert_maps(body, X, np.take_along_axis(X, abs(X).astype(int) % 6, 1))


def test_a_generic_with_divisions_in_its_map():
    body = f"""%empty = tensor.empty() : tensor<24xf32>
        %out = linalg.generic {{iterator_types = ["parallel"],
          indexing_maps = [affine_map<(i) -> (i mod 4, i floordiv 4)>, affine_map<(i) -> (i)>]}}
          ins(%in : {TENSOR}) outs(%empty : tensor<24xf32>) {{
        ^bb0(%a: f32, %b: f32):
          linalg.yield %a : f32
        }} -> tensor<24xf32>"""
    assert_maps(body, X, X.T.ravel())


ARGMAX = f"""%none = arith.constant dense<0> : tensor<4xi64>
    %best, %out = linalg.generic {{iterator_types = ["parallel", "reduction"], indexing_maps = [
      affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>]}}
      ins(%in : {TENSOR}) outs(%start, %none : tensor<4xf32>, tensor<4xi64>) {{
    ^bb0(%a: f32, %most: f32, %at: i64):
      %j = linalg.index 1 : index
      %here = arith.index_cast %j : index to i64
      %more = arith.cmpf ogt, %a, %most : f32
      %value = arith.select %more, %a, %most : f32
      %place = arith.select %more, %here, %at : i64
      linalg.yield %value, %place : f32, i64
    }} -> (tensor<4xf32>, tensor<4xi64>)"""


def test_a_reduction_with_two_results():
    x = np.sin(X)
    assert_maps("%start = arith.constant dense<-9.0> : tensor<4xf32>\n" + ARGMAX, x, x.argmax(1))


def test_such_a_reduction_must_start_from_something():
    with pytest.raises(ktir.Error, match=r"'linalg\.generic' op reduces into tensor\.empty"):
        assert_maps("%start = tensor.empty() : tensor<4xf32>\n" + ARGMAX, X, X.argmax(1))


def test_named_ops():
    x = X.reshape(2, 3, 4)
    body = """%e = tensor.empty() : tensor<2x4x3xf32>
        %t = linalg.transpose ins(%in : tensor<2x3x4xf32>) outs(%e : tensor<2x4x3xf32>)
          permutation = [0, 2, 1]
        %ones = arith.constant dense<1.0> : tensor<2x3x3xf32>
        %p = linalg.batch_matmul ins(%in, %t : tensor<2x3x4xf32>, tensor<2x4x3xf32>)
          outs(%ones : tensor<2x3x3xf32>) -> tensor<2x3x3xf32>
        %v = arith.constant dense<[1.0, 2.0, 4.0]> : tensor<3xf32>
        %b = linalg.broadcast ins(%v : tensor<3xf32>) outs(%ones : tensor<2x3x3xf32>)
          dimensions = [0, 2]
        %out = linalg.div ins(%p, %b : tensor<2x3x3xf32>, tensor<2x3x3xf32>)
          outs(%ones : tensor<2x3x3xf32>) -> tensor<2x3x3xf32>"""
    assert_maps(body, x, (x @ x.transpose(0, 2, 1) + 1) / np.float32([[1], [2], [4]]))


def test_a_convolution():
    body = f"""%taps = arith.constant dense<[[1.0, -2.0]]> : tensor<1x2xf32>
        %zeros = arith.constant dense<0.0> : tensor<4x5xf32>
        %out = linalg.conv_2d ins(%in, %taps : {TENSOR}, tensor<1x2xf32>)
          outs(%zeros : tensor<4x5xf32>) -> tensor<4x5xf32>"""
    assert_maps(body, X, X[:, :-1] - 2 * X[:, 1:])


def test_an_integer_matmul():
    x = (X[:, :4] * 7).astype(np.int8)
    body = """%zeros = arith.constant dense<0> : tensor<4x4xi32>
        %out = linalg.matmul ins(%in, %in : tensor<4x4xi8>, tensor<4x4xi8>)
          outs(%zeros : tensor<4x4xi32>) -> tensor<4x4xi32>"""
    assert_maps(body, x, x.astype(np.int32) @ x.astype(np.int32))


ROWS = np.arange(32, dtype=np.float32).reshape(4, 8) / 4


def test_softmax():
    body = "%out = linalg.softmax dimension(0) ins(%in : T) outs(%in : T) -> T"
    expected = np.exp(ROWS) / np.exp(ROWS).sum(0)
    assert_maps(body.replace("T", "tensor<4x8xf32>"), ROWS + 100, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "loop", ["scf.parallel (%i) = (%c0) to (%c4) step (%c1)", "scf.forall (%i) in (4)"]
)
def test_parallel_loops(loop):
    row = load("%row", "%X", "4x8xf32", "1x8xf32", at="%i, 0")
    row += store("%row", "%Y", "4x8xf32", "1x8xf32", at="3 - %i, 0")
    assert_gives(f"{loop} {{ {row} }}", ROWS, ROWS[::-1])


def test_cores_take_their_own_cases_of_a_switch():
    body = load("%row", "%X", "4x8xf32", "1x8xf32", at="%core, 0")
    body += """%out = scf.index_switch %core -> tensor<1x8xf32>
        case 2 { %n = arith.negf %row : tensor<1x8xf32> scf.yield %n : tensor<1x8xf32> }
        default { scf.yield %row : tensor<1x8xf32> }\n"""
    body += store("%out", "%Y", "4x8xf32", "1x8xf32", at="%core, 0")
    assert_gives(body, ROWS, ROWS * np.float32([[1], [1], [-1], [1]]), grid="[4]")
