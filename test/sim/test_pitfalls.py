"""Valid KTIR that ktir-cpu silently answers wrongly. Each gets its answer or a clear error."""

import numpy as np
import pytest

import ktir
from helpers.kernel_text import assert_gives, assert_maps, box, function, load, store, view

X = np.arange(16, dtype=np.float32).reshape(4, 4) - 5
T, ROW = "4x4xf32", "1x4xf32"
TENSOR, EMPTY = f"tensor<{T}>", f"%empty = tensor.empty() : tensor<{T}>\n"
ZEROS = f"%zeros = arith.constant dense<0.0> : {TENSOR}\n"
COPY_ROW = load("%row", "%X", T, ROW, at="%core, %c0") + store(
    "%row", "%Y", T, ROW, at="%core, %c0"
)


def test_several_functions_in_one_module():
    negate = load("%a", "%X", T) + f"%b = arith.negf %a : {TENSOR}\n" + store("%b", "%Y", T)
    text = function(negate, T, T, name="negate") + function(COPY_ROW, T, T, "[4]", name="copy")
    with pytest.raises(ktir.Error, match=r"several functions; .* among @negate, @copy"):
        ktir.load_kernel(text)
    for name, expected in (("negate", -X), ("copy", X)):
        np.testing.assert_array_equal(ktir.load_kernel(text, name).run(x=X, y=0 * X)["y"], expected)


@pytest.mark.parametrize("grid", ["[4 : index]", "[1, 2, 1, 2]"])
def test_typed_and_high_rank_grids(grid):
    assert_gives(COPY_ROW, X, X, grid)


def test_an_expression_as_a_subscript():
    body = load("%row", "%X", T, ROW, at="%core + 1, 0") + store(
        "%row", "%Y", "3x4xf32", ROW, at="%core, 0"
    )
    assert_gives(body, X, X[1:], "[3]")


def test_a_numbered_value_in_an_indirect_subscript():
    rows = np.array([[3, 0, 2, 1], [1, 1, 0, 3]], np.int32)
    body = f"""
        %7 = arith.constant 1 : index
        %t = ktdp.construct_indirect_access_tile intermediate_variables(%i, %j)
          %X[(%i), ind(%X[%7, %j])]
          {{variables_space_set = {box(2, 4)},
            variables_space_order = affine_map<(i, j) -> (i, j)>}}
          : memref<2x4xi32>, memref<2x4xi32> -> !ktdp.access_tile<2x4xindex>
        %out = ktdp.load %t : !ktdp.access_tile<2x4xindex> -> tensor<2x4xi32>"""
    assert_maps(body, rows, rows[:, rows[1]])


def test_an_else_branch():
    body = f"""{load("%row", "%X", T, ROW, at="%core, 0")}
        %low = arith.cmpi ult, %core, %c3 : index
        scf.if %low {{
          {store("%row", "%Y", T, ROW, at="%core, 0")}
        }} else {{
          %negated = arith.negf %row : tensor<{ROW}>
          {store("%negated", "%Y", T, ROW, at="%core, 0")}
        }}"""
    assert_gives(body, X, X * np.float32([[1], [1], [1], [-1]]), "[4]")


def test_a_store_right_after_a_permutation():
    body = (
        f"%out = linalg.transpose ins(%in : {TENSOR}) outs(%empty : {TENSOR}) permutation = [1, 0]"
    )
    assert_maps(EMPTY + body, X, X.T)


def test_a_permuted_output_map():
    body = f"""%out = linalg.generic {{iterator_types = ["parallel", "parallel"],
          indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (j, i)>]}}
          ins(%in : {TENSOR}) outs(%empty : {TENSOR}) {{
        ^bb0(%a: f32, %b: f32):
          linalg.yield %a : f32
        }} -> {TENSOR}"""
    assert_maps(EMPTY + body, X, X.T)


def test_indexing_maps_on_a_matmul():
    body = f"""%out = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (k, m)>,
          affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>]
          ins(%in, %in : {TENSOR}, {TENSOR}) outs(%zeros : {TENSOR}) -> {TENSOR}"""
    assert_maps(ZEROS + body, X, X.T @ X)


def test_one_initial_value_in_two_matmuls():
    square = f"linalg.matmul ins(%in, %in : {TENSOR}, {TENSOR}) outs(%in : {TENSOR}) -> {TENSOR}\n"
    body = f"%a = {square}%b = {square}%out = arith.addf %a, %b : {TENSOR}"
    assert_maps(body, X, 2 * (X @ X + X))


def test_a_float16_matmul_into_float32():
    halves = "tensor<4x4xf16>"
    body = f"""%out = linalg.matmul ins(%in, %in : {halves}, {halves})
        outs(%zeros : {TENSOR}) -> {TENSOR}"""
    assert_maps(ZEROS + body, (X * 101).astype(np.float16), X @ X * 101**2)


def test_float32_scalars_keep_their_precision():
    body = f"""
        %n = arith.constant 4097 : i32
        %large = arith.sitofp %n : i32 to f32
        %scale = arith.mulf %tiny, %large : f32
        %out = linalg.map ins(%in : {TENSOR}) outs(%empty : {TENSOR}) (%a: f32, %b: f32) {{
          %scaled = arith.mulf %a, %scale : f32
          linalg.yield %scaled : f32
        }}"""
    expected = X * (np.float32(1e-12) * 4097)
    assert_maps(EMPTY + body, X, expected, scalars=", %tiny: f32", tiny=1e-12)


@pytest.mark.parametrize("literal", [str(X.tolist()), f'"0x{X.tobytes().hex()}"'])
def test_nested_and_hexadecimal_constants(literal):
    assert_maps(f"%out = arith.constant dense<{literal}> : {TENSOR}", X, X)


def test_a_maximum_into_an_empty_tensor():
    body = f"""%empty = tensor.empty() : tensor<4xf32>
        %out = linalg.reduce {{ arith.maximumf }} ins(%in : {TENSOR}) outs(%empty : tensor<4xf32>)
          dimensions = [1]"""
    assert_maps(body, X, X.max(1))


def test_a_tile_order_that_is_not_its_own_inverse():
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    where = {"set": box(2, 3, 4), "order": "(a, b, c) -> (b, c, a)"}
    body = load("%out", "%X", "2x3x4xf32", "3x4x2xf32", **where) + store("%out", "%Y", "3x4x2xf32")
    assert_gives(body, x, x.transpose(1, 2, 0))


def test_an_access_out_of_range():
    with pytest.raises(
        ktir.Error, match="accesses positions 1 to 4 of dim 1, outside its size of 4"
    ):
        assert_maps(load("%out", "%X", T, at="0, 1"), X, X)


@pytest.mark.parametrize("space", ["spyre_memory_space<LX>", "memory_space<ct_local>"])
def test_each_core_has_an_lx_of_its_own_from_address_zero(space):
    body = view("%lx", "%c0", ROW, space) + load("%row", "%X", T, ROW, at="%core, 0")
    body += store("%row", "%lx", ROW) + load("%other", "%X", T) + load("%back", "%lx", ROW)
    assert_gives(body + store("%back", "%Y", T, ROW, at="%core, 0"), X, X, "[4]")


def test_scratch_at_a_constant_address():
    body = view("%scratch", "%c8", T)
    for row in range(4):
        body += load(f"%r{row}", "%X", T, ROW, at=f"{row}, 0")
        body += store(f"%r{row}", "%scratch", T, ROW, at=f"{3 - row}, 0")
    assert_maps(body + load("%out", "%scratch", T), X, X[::-1])


def test_loading_what_another_core_stores():
    body = (
        COPY_ROW
        + load("%last", "%Y", T, ROW, at="3, 0")
        + store("%last", "%X", T, ROW, at="%core, 0")
    )
    kernel = ktir.load_kernel(function(body, T, T, "[4]"))
    np.testing.assert_array_equal(kernel.run(x=X, y=0 * X)["x"], X[[3] * 4])
    with pytest.raises(
        ktir.CheckError, match=r"core 0 reads %y \[0x30, 0x40\), which core 3 writes"
    ):
        kernel.check(x=X, y=0 * X)
