"""Kernels whose cores part ways or exchange data, and tiles that are not plain boxes."""

import numpy as np
import pytest

import ktir
from helpers.kernel_text import assert_gives, assert_maps, box, function, load, store, view

X = np.arange(24, dtype=np.float32).reshape(6, 4) + 1
T, ROW = "6x4xf32", "1x4xf32"
TENSOR = f"tensor<{ROW}>"
MINE, KEEP = load("%row", "%X", T, ROW, at="%core, 0"), store("%out", "%Y", T, ROW, at="%core, 0")
ZEROS = f"%zeros = arith.constant dense<0.0> : {TENSOR}\n"


def on_six(body, expected, x=X):
    assert_gives(MINE + ZEROS + body + "\n" + KEEP, x, np.asarray(expected, np.float32), "[6]")


def test_grid_dim_0_varies_fastest():
    body = "%i, %j = ktdp.get_compute_tile_id : index, index\n"
    assert_gives(
        body + load("%out", "%X", T, ROW, at="%i * 3 + %j, 0") + KEEP,
        X,
        X[[0, 3, 1, 4, 2, 5]],
        "[2, 3]",
    )


def test_each_core_has_its_own_trip_count():
    body = f"""%out = scf.for %i = %core to %c6 step %c1 iter_args(%sum = %zeros) -> {TENSOR} {{
          {load("%next", "%X", T, ROW, at="%i, 0")}
          %more = arith.addf %sum, %next : {TENSOR}
          scf.yield %more : {TENSOR}
        }}"""
    on_six(body, X[::-1].cumsum(0)[::-1])


def test_a_branch_on_loaded_data_is_taken_anew_on_each_run():
    body = f"""%first = tensor.extract %row[%c0, %c0] : {TENSOR}
        %limit = arith.constant 10.0 : f32
        %large = arith.cmpf ogt, %first, %limit : f32
        %out = scf.if %large -> {TENSOR} {{ scf.yield %row : {TENSOR} }}
          else {{ scf.yield %zeros : {TENSOR} }}
        """
    kernel = ktir.load_kernel(function(MINE + ZEROS + body + KEEP, T, T, "[6]"))
    for x in (X, X[::-1], X + 20):
        np.testing.assert_array_equal(kernel.run(x=x, y=X)["y"], x * (x[:, :1] > 10))


def test_a_while_loop():
    body = f"""%limit = arith.constant 30.0 : f32
        %out = scf.while (%a = %row) : ({TENSOR}) -> {TENSOR} {{
          %first = tensor.extract %a[%c0, %c0] : {TENSOR}
          %small = arith.cmpf olt, %first, %limit : f32
          scf.condition(%small) %a : {TENSOR}
        }} do {{
        ^bb0(%b: {TENSOR}):
          %twice = arith.addf %b, %b : {TENSOR}
          scf.yield %twice : {TENSOR}
        }}"""
    on_six(body, X * [[32], [8], [4], [4], [2], [2]])


def test_sizes_that_differ_between_cores():
    body = f"""%n = affine.min affine_map<(d0) -> (d0 + 1, 4)>(%core)
        %some = tensor.extract_slice %row[0, 0] [1, %n] [1, 1] : {TENSOR} to tensor<1x?xf32>
        %out = tensor.insert_slice %some into %zeros[0, 0] [1, %n] [1, 1]
          : tensor<1x?xf32> into {TENSOR}"""
    on_six(body, np.tril(X))


def test_a_ragged_edge_by_a_symbol():
    where = {
        "set": "affine_set<(i, j)[n] : (i == 0, j >= 0, j <= 3, j <= n)>",
        "symbols": "symbols(%core)",
    }
    assert_gives(MINE + store("%row", "%Y", T, ROW, at="%core, 0", **where), X, np.tril(X), "[6]")


def test_a_triangular_tile():
    lower = "affine_set<(i, j) : (i <= 5, j >= 0, j <= 3, j <= i)>"
    assert_gives(load("%in", "%X", T, set=lower) + store("%in", "%Y", T, set=lower), X, np.tril(X))


def test_a_strided_tile_is_packed():
    odd = "affine_set<(i, j) : (i >= 0, i <= 5, i mod 2 == 1, j >= 0, j <= 3)>"
    assert_maps(load("%out", "%X", T, "3x4xf32", set=odd), X, X[1::2])


def test_an_order_that_divides():
    order = "(i, j) -> (j * 2 + i floordiv 3, i mod 3)"
    assert_maps(load("%out", "%X", T, "8x3xf32", set=box(6, 4), order=order), X, X.T.reshape(8, 3))


def test_a_loaded_value_outlives_a_store_to_its_memory():
    body = load("%first", "%X", T, ROW) + load("%last", "%X", T, ROW, at="5, 0")
    body += store("%last", "%X", T, ROW) + store("%first", "%X", T, ROW, at="5, 0")
    assert_maps(body + load("%out", "%X", T), X, X[[5, 1, 2, 3, 4, 0]])


def test_a_distributed_view_across_lpddr5_and_another_cores_lx():
    half = "3x4xf32"
    body = view("%top", "%x", half) + view(
        "%lx", "%c0", half, "memory_space<ct_local, ct_id = 5>", (3, 0)
    )
    body += f"""%both = ktdp.construct_distributed_memory_view
        (%top, %lx : memref<{half}>, memref<{half}>) : memref<{T}>\n"""
    body += load("%start", "%X", T, half) + store("%start", "%both", T, half, at="3, 0")
    assert_maps(body + load("%out", "%both", T, "4x4xf32", at="1, 0"), X, X[[1, 2, 0, 1]])


def exchange(members, groups, delivery):
    future = f"!ktdp.tile_future<({TENSOR}), groups = {box(groups)}>"
    return f"""%future = ktdp.inter_tile_produce
          producer_tiles_per_group = affine_set<(c)[g] : ({members})> -> {future} {{
        ^bb0(%group: index):
          ktdp.yield_partial %row : {TENSOR}
        }}
        %out = {delivery.replace("FUTURE", future)}"""


def reduction(members, groups, consumers=None, combine="%c = arith.addf %a, %b"):
    delivery = f"""ktdp.inter_tile_reduce(%future)
          consumer_tiles_per_group = affine_set<(c)[g] : ({consumers or members})>,
          identity(%zeros : {TENSOR}) : FUTURE -> {TENSOR} {{
        ^bb0(%a: {TENSOR}, %b: {TENSOR}):
          {combine} : {TENSOR}
          ktdp.yield_reduced %c : {TENSOR}
        }}"""
    return exchange(members, groups, delivery)


PAIRS = "c >= 2 * g, c <= 2 * g + 1"


@pytest.mark.parametrize(
    ("members", "groups"),
    [
        (PAIRS, [0, 0, 1, 1, 2, 2]),
        ("(c - g) mod 3 == 0, c >= 0, c <= 5", [0, 1, 2] * 2),
        ("c >= 4 * g, c <= 4 * g + 3, c <= 5", [0, 0, 0, 0, 1, 1]),
    ],
    ids=["adjacent", "strided", "unequal"],
)
def test_all_reduce(members, groups):
    on_six(reduction(members, max(groups) + 1), [X[np.equal(groups, g)].sum(0) for g in groups])


def test_a_combiner_of_several_ops():
    combine = f"%more = arith.cmpf ogt, %a, %b : {TENSOR}\n"
    combine += "%c = arith.select %more, %a, %b : tensor<1x4xi1>, "
    on_six(reduction(PAIRS, 3, combine=combine).replace(",  : ", ", "), X[[1, 1, 3, 3, 5, 5]])


def test_consume_delivers_unchanged():
    delivery = f"""ktdp.inter_tile_consume(%future)
        consumer_tiles_per_group = affine_set<(c)[g] : ({PAIRS})> : FUTURE -> {TENSOR}"""
    on_six(exchange("c == 5 - g", 3, delivery), X[[5, 5, 4, 4, 3, 3]])


def test_only_consumers_have_the_result():
    with pytest.raises(ktir.CheckError, match=r"on cores 1, 3, 5 .* never delivered"):
        kernel = function(
            MINE + ZEROS + reduction(PAIRS, 3, "c == 2 * g") + "\n" + KEEP, T, T, "[6]"
        )
        ktir.load_kernel(kernel).check(x=X, y=X)


def test_an_exchange_orders_a_load_before_a_store():
    """Each core overwrites the row that another has read, which is safe only within a group."""

    def check(members):
        body = MINE + ZEROS + reduction(members, 3) + "\n%other = arith.xori %core, %c1 : index\n"
        body += store("%out", "%X", T, ROW, at="%other, 0")
        ktir.load_kernel(function(body, T, T, "[6]")).check(x=X, y=X)

    check(PAIRS)
    with pytest.raises(ktir.CheckError, match="has a race"):
        check("(c - g) mod 3 == 0, c >= 0, c <= 5")


def test_waiting_for_a_core_that_never_produces():
    body = f"%low = arith.cmpi ult, %core, %c5 : index\nscf.if %low {{ {reduction(PAIRS, 3)} }}"
    with pytest.raises(ktir.Error, match="on core 4 waits for core 5"):
        ktir.load_kernel(function(MINE + ZEROS + body, T, T, "[6]")).run(x=X, y=X)
