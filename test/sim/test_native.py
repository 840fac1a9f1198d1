"""Compiled formulas and matrix products against NumPy, on a tape of their own."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from ktir.sim import contraction
from ktir.sim.elements import BF16, BOOL, DL16, F16, F32, FP8, WHOLE, element_of
from ktir.sim.grid import grids
from ktir.sim.memory import Allocation, Memory, Place, Workspace
from ktir.sim.native import products
from ktir.sim.native.functions import OURS, TEMPLATES
from ktir.sim.native.jobs import joined
from ktir.sim.pointers import Binding, Reach
from ktir.sim.steps import bound
from ktir.sim.tape import Tape
from ktir.sim.tensors import Strided

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SPECIAL = np.array([0.0, -0.0, 1.0, -2.5, 1e-40, 3e38, np.inf, -np.inf, np.nan], np.float32)


@pytest.fixture
def tape(monkeypatch):
    monkeypatch.setattr(products, "LEAST_WORK", 1)
    return Tape(Workspace(), next(grids(())), None, is_hot=True)


def tensor(array, element=None):
    """A view in the array's own memory order."""
    base = array if array.base is None else array.base
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Strided(Place.of(base), 0, array.shape, strides, element or element_of(array.dtype))


def played(tape, value, dtype=np.float32):
    result = np.zeros(value.shape, dtype)
    tape.copy(value, tensor(result))
    del value
    tape.finish()
    tape.play()
    return result


@pytest.mark.parametrize("function", [f for f in TEMPLATES if f is not np.where], ids=str)
def test_exact_functions_on_every_pair_of_special_values(tape, function):
    operands = [SPECIAL[:, None].copy(), SPECIAL[None].copy()][: function.nin]
    expected = function(*operands)
    value = tape.apply(function, [tensor(x) for x in operands], element_of(expected.dtype))
    assert not tape.steps
    np.testing.assert_array_equal(played(tape, value, expected.dtype), expected)


@pytest.mark.parametrize("function", OURS, ids=str)
def test_exp_and_tanh_are_within_three_units_in_the_last_place(tape, function):
    every_binade = (np.arange(1 << 20, dtype=np.uint32) * 4096 + 77).view(np.float32)
    x = np.concatenate([every_binade, np.linspace(-110, 95, 1 << 18, dtype=np.float32), SPECIAL])
    ours, exact = played(tape, tape.apply(function, [tensor(x)], F32)), function(x.astype(float))
    rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(ours[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(ours[finite]), np.signbit(rounded[finite]))
    assert (abs(ours - exact) / np.spacing(abs(rounded)))[finite].max() <= 3


def test_a_chain_and_its_store_are_one_step(tape):
    x = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float16)
    value = tape.apply(np.multiply, [tensor(x), tensor(x)], F16)
    value = tape.apply(np.where, [tape.apply(np.less, [tensor(x), value], BOOL), value, value], F32)
    value = tape.apply(np.add, [value, np.float32(0.1)], F32)
    result = np.zeros(x.shape, np.float16)
    tape.copy(value, tensor(result))
    del value
    tape.finish()
    tape.play()
    assert len(tape.steps) == 1
    np.testing.assert_array_equal(result, ((x * x).astype("f") + np.float32(0.1)).astype(x.dtype))


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_in_any_order_with_broadcasts_and_kept_values(tape, seed):
    random = np.random.default_rng(seed)
    side = int(random.choice([5, 16, 48]))
    values = []
    for element in random.choice([F16, BF16, DL16, F32], 3):
        shape = [(side, side), (side, 1), (1, side), (side, side)][random.integers(4)]
        stored = element.encode(random.normal(size=shape).astype(np.float32)).copy()
        values.append((tensor(stored, element), element.decode(stored)))
    for _ in range(8):
        (a, x), (b, y) = (values[n] for n in random.integers(len(values), size=2))
        if random.random() < 0.25:
            a, x = a.viewed(a.shape[::-1], a.strides[::-1]), x.T
        function = random.choice([np.add, np.subtract, np.multiply, np.maximum])
        element = random.choice([F32, F32, F16])
        values.append((tape.apply(function, [a, b], element), element.round(function(x, y))))
        del a, b, values[random.integers(len(values) - 1)]
    results = [np.zeros(expected.shape, np.float32) for _, expected in values]
    for (value, _), result in zip(values[::-1], results[::-1], strict=True):
        tape.copy(value, tensor(result))
    tape.finish()
    tape.play()
    for (_, expected), result in zip(values, results, strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("shift", [0, 16, 48, 256])
def test_a_store_may_be_aimed_over_its_own_operand(tape, shift):
    memory = np.arange(512, dtype=np.float32)
    buffer = Allocation(Memory(Place.of(memory)), 0, memory.nbytes, F32)
    read, written = Binding(buffer), Binding(buffer, 1024)
    for binding in (read, written):
        binding.reach(Reach(0, 1024, None, tape.grid))
    source, target = (Strided(place, 0, (256,), (1,), F32) for place in (read, written))
    tape.copy(tape.apply(np.negative, [source], F32), target)
    tape.finish()
    written.aim(buffer, shift * 4)
    tape.play()
    np.testing.assert_array_equal(memory[shift : shift + 256], -np.arange(256))


@pytest.mark.parametrize(
    ("batch", "rows", "terms", "columns", "dtype"),
    [
        (1, 1, 1, 64, "e"),
        (2, 3, 400, 128, "e"),
        (1, 4, 17, 64, "f"),
        (3, 7, 800, 192, "e"),
        (1, 253, 96, 64, "e"),
        (1, 600, 389, 256, "f"),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_products_of_whole_numbers_are_exact(tape, batch, rows, terms, columns, dtype, transposed):
    random = np.random.default_rng(0)
    a = random.integers(-8, 9, (batch, terms, rows, 1)).astype(dtype)
    a = a.transpose(0, 2, 1, 3) if transposed else a.transpose(0, 2, 1, 3).copy()
    b = random.integers(-8, 9, (batch, 1, terms, columns)).astype(dtype)
    left, right = (tape.spread(tensor(x), (batch, rows, terms, columns)) for x in (a, b))
    assert products.can_multiply(left, right, (-2,), (-3,), (-1,))
    ours = played(tape, tape.contract(left, right, (-2,)).sliced(-2, 0, 1))
    np.testing.assert_array_equal(ours[:, :, 0], a[..., 0].astype(int) @ b[:, 0].astype(int))


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize(("element", "side_by_side"), [(WHOLE, 2), (WHOLE, 4), (FP8, 2), (F16, 2)])
def test_products_read_interleaved_weights_where_they_lie(tape, rows, element, side_by_side):
    random, shape = np.random.default_rng(0), (rows, 400, 128, side_by_side)
    a = random.integers(-8, 9, (rows, 400, 1, side_by_side))
    b = random.integers(-8, 9, (1, *shape[1:]))
    left, right = (
        tape.spread(replace(tensor(x.astype(element.storage)), element=element), shape)
        for x in (a, b)
    )
    assert products.can_multiply(left, right, (-3, -1), (-4,), (-2,))
    ours = played(tape, tape.contract(left, right, (-3, -1)).sliced(-3, 0, 1).sliced(-1, 0, 1))
    np.testing.assert_array_equal(ours[:, 0, :, 0], np.einsum("rki,kci->rc", a[:, :, 0], b[0]))


@pytest.mark.parametrize("dtype", ["e", "f"])
@pytest.mark.parametrize(("rows", "width"), [(1, 16), (2, 16), (50, 16), (50, 64)])
def test_numpy_alone_gives_the_same_bits(tape, monkeypatch, dtype, rows, width):
    monkeypatch.setattr(products, "strip_width", lambda: width)
    random = np.random.default_rng(0)
    a, b = (random.normal(size=s).astype(dtype) for s in ((rows, 900, 1), (1, 900, 128)))

    def run():
        own = Tape(Workspace(), tape.grid, None, is_hot=True)
        left, right = (own.spread(tensor(x), (rows, 900, 128)) for x in (a, b))
        sums = own.contract(left, right, (-2,)).sliced(-2, 0, 1)
        small = own.apply(np.tanh, [own.apply(np.divide, [sums, np.float32(30)], F32)], F32)
        return played(own, own.apply(np.multiply, [own.apply(np.exp, [sums], F32), small], F32))

    compiled = run()
    monkeypatch.setenv("KTIR_NATIVE", "0")
    assert run().tobytes() == compiled.tobytes()


@pytest.mark.parametrize(
    ("rows", "columns", "terms"), [(1, 32, 7), (5, 64, 416), (96, 7, 13), (2, 96, 1 << 13)]
)
@pytest.mark.parametrize("block", [1 << 13, 1 << 20], ids=["lone columns", "whole"])
def test_numpy_gives_the_same_bits_for_a_matrix_that_is_copied_into_sticks(
    tape, monkeypatch, rows, columns, terms, block
):
    monkeypatch.setattr(contraction, "BLOCK_ELEMENTS", (block, block))
    random = np.random.default_rng(0)
    a, b = (random.normal(size=s).astype("f") for s in ((rows, 1, terms), (1, columns, terms)))

    def run():
        own = Tape(Workspace(), tape.grid, None)
        left, right = (own.spread(tensor(x), (rows, columns, terms)) for x in (a, b))
        return played(own, own.contract(left, right, (-1,)).sliced(-1, 0, 1))

    compiled = run()
    monkeypatch.setenv("KTIR_NATIVE", "0")
    np.testing.assert_array_equal(run(), compiled)


def test_a_product_has_the_same_bits_whether_or_not_its_operand_was_in_a_fused_op(tape):
    random = np.random.default_rng(0)
    a, b = (random.normal(size=s).astype("e") for s in ((4, 400, 1), (1, 400, 32)))

    def run(is_hot):
        own, matrix = Tape(Workspace(), tape.grid, None, is_hot), tensor(b)
        own.apply(np.negative, [matrix], F16)
        left, right = (own.spread(x, (4, 400, 32)) for x in (tensor(a), matrix))
        return played(own, own.contract(left, right, (-2,)).sliced(-2, 0, 1))

    np.testing.assert_array_equal(run(is_hot=False), run(is_hot=True))


@pytest.mark.parametrize("native", ["1", "0"])
@pytest.mark.parametrize(("rows", "columns"), [(5, 32), (96, 7), (8, 160), (64, 64)])
def test_products_of_operands_that_both_lie_along_the_sum(tape, monkeypatch, native, rows, columns):
    monkeypatch.setenv("KTIR_NATIVE", native)
    random, shape = np.random.default_rng(0), (2, rows, columns, 416)
    a = random.integers(-8, 9, (2, rows, 1, 416)).astype("f")
    b = random.integers(-8, 9, (2, 1, columns, 416)).astype("f")
    left, right = (tape.spread(tensor(x), shape) for x in (a, b))
    ours = played(tape, tape.contract(left, right, (-1,)).sliced(-1, 0, 1))
    np.testing.assert_array_equal(ours[..., 0], a[:, :, 0] @ b[:, 0].swapaxes(1, 2))


@pytest.mark.parametrize("other", [(3, 8, 4), (3, 1, 1), (1, 1, 1), (1, 8, 1), (3, 1, 4)])
def test_a_formula_takes_its_vectors_from_several_short_axes(tape, other):
    random = np.random.default_rng(0)
    x, y = (random.normal(size=shape).astype("f") for shape in ((3, 8, 4), other))
    ours = played(tape, tape.apply(np.subtract, [tensor(x), tensor(y)], F32))
    np.testing.assert_array_equal(ours, x - y)


def test_joined_steps_keep_their_order_among_steps_in_python(tape):
    x, y = np.zeros(1 << 17, np.float32), np.zeros(1 << 17, np.float32)
    for n in range(600):
        tape.copy(tape.apply(np.add, [tensor(x), np.float32(1)], F32), tensor(y))
        if n % 250 == 0:
            tape.record(partial(np.negative, y, out=y))
        x, y = y, x
    tape.finish()
    steps = list(joined(bound(tape.steps)))
    for step in steps:
        step()
    assert len(steps) < 20
    np.testing.assert_array_equal(x, (-(-(-1 + 250) + 250) + 99))


@pytest.mark.parametrize(("wanted", "most"), [("1", 1), ("0", 1), ("4,2", 16), ("999", 16)])
def test_the_threads_follow_the_variable_that_pytorch_reads(wanted, most):
    code = "from ktir.sim.native import threads as t; print(t.THREADS, t._CPUS)"
    environment = os.environ | {"OMP_NUM_THREADS": wanted}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment)
    threads, cores = map(int, printed.split())
    assert threads == min(cores, most)


def test_a_float32_product_is_within_two_units_of_rounding(tape):
    random = np.random.default_rng(0)
    a, b = (random.normal(size=shape).astype("f") for shape in ((64, 1536, 1), (1, 1536, 64)))
    left, right = (tape.spread(tensor(x), (64, 1536, 64)) for x in (a, b))
    ours = played(tape, tape.contract(left, right, (-2,)).sliced(-2, 0, 1))[:, 0]
    exact = a[..., 0].astype(float) @ b[0]
    assert np.linalg.norm(ours - exact) < 2 * np.finfo("f").eps * np.linalg.norm(exact)
