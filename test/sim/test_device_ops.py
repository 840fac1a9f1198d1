"""Each kind of device op, planned by hand, against NumPy: plain, replayed and checked."""

import numpy as np
import pytest

from helpers.planned import planning
from helpers.random_ops import DRAWN
from helpers.simulated import loops_text, simulator_of
from ktir.compute import Compute, Subscript, plain_access
from ktir.layout import UNIT, Layout
from ktir.machine.fold import Fold
from ktir.machine.formats import BF16, DL16, F16, F32, I32
from ktir.opfuncs import IDENTITY, OPFUNCS, RESTICKIFY, Kind
from ktir.support.host import ArrayTensor

MATRIX, ROWS, COLUMNS = plain_access((0, 1)), plain_access((0,)), plain_access((1,))
PRODUCT = plain_access((0, 2)), plain_access((2, 1))


def whole(*shape, dtype=np.float16):
    """Small integers, whose sums are exact."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def sparse(*shape, format=F16):
    return Layout.of(shape, format, (*range(len(shape)), UNIT))


def run(compute, layouts, arrays, fold=None, into=False, **upload):
    with planning() as plan:
        operands = zip(layouts, arrays, strict=False)
        values = [plan.upload(layout, dtype=array.dtype, **upload) for layout, array in operands]
        destination = values.pop() if into else None
        result = plan.compute(compute, values, layouts[-1], fold, into=destination)
        simulator = simulator_of(loops_text(plan.finish(result)))
    arguments = [ArrayTensor(array) for array in arrays]
    first, *others = (simulator.run(arguments, check)[0] for check in (False, False, True, True))
    for other in others:
        assert other.tobytes() == first.tobytes()
    return first


@pytest.mark.parametrize("opfunc", [f for f in DRAWN if f.kind is Kind.POINTWISE], ids=str)
def test_every_pointwise_op_rounds_once(opfunc):
    arrays = [np.roll(whole(24, 100), n) / np.float16(3) for n in range(opfunc.arity)]
    constants = (0.5, 1.0)[: len(opfunc.constants)]
    compute = Compute(opfunc, (24, 100), (MATRIX,) * opfunc.arity, MATRIX, constants=constants)
    layouts = [Layout.of((24, 100), F16)] * (opfunc.arity + 1)
    with np.errstate(all="ignore"):
        expected = opfunc.meaning(np, *(array.astype(np.float32) for array in arrays), *constants)
    result = run(compute, layouts, arrays, Fold(core=((1, 2), (0, 12))))
    np.testing.assert_array_equal(result, expected.astype(np.float16))


def test_operands_broadcast_along_and_across_sticks():
    row, column = whole(128), whole(6)
    compute = Compute(OPFUNCS["sub"], (6, 128), (COLUMNS, ROWS), MATRIX)
    layouts = Layout.of((128,), F16), sparse(6), Layout.of((6, 128), F16)
    result = run(compute, layouts, [row, column], Fold(core=((0, 3), (1, 2))))
    np.testing.assert_array_equal(result, row - column[:, None])


@pytest.mark.parametrize(
    "fold",
    [
        Fold(),
        Fold(core=((0, 8), (1, 4))),
        Fold(core=((1, 2), (0, 12))),
        Fold(core=((2, 3), (0, 4), (1, 2))),
        Fold(core=((2, 2), (0, 3)), time=((1, 2), (0, 2))),
    ],
    ids=str,
)
@pytest.mark.parametrize("format", [F16, BF16], ids=str)
def test_matmul_under_any_fold(fold, format):
    a, b = whole(24, 384, dtype=format.storage), whole(384, 256, dtype=format.storage)
    compute = Compute(OPFUNCS["batchmatmul"], (24, 256, 384), PRODUCT, MATRIX, (2,))
    layouts = [Layout.of(shape, format) for shape in (a.shape, b.shape, (24, 256))]
    expected = format.encode(a.astype(np.float32) @ b.astype(np.float32))
    np.testing.assert_array_equal(run(compute, layouts, [a, b], fold), expected)


def test_a_large_right_operand_is_widened_in_blocks():
    a, b = whole(2, 1, 320), whole(2, 320, 1984)
    maps = plain_access((0, 1, 3)), plain_access((0, 3, 2))
    compute = Compute(OPFUNCS["batchmatmul"], (2, 1, 1984, 320), maps, plain_access(range(3)), (3,))
    layouts = [Layout.of(shape, F16) for shape in (a.shape, b.shape, (2, 1, 1984))]
    np.testing.assert_array_equal(run(compute, layouts, [a, b]), a @ b)


@pytest.mark.parametrize("fold", [Fold(core=((0, 5),)), Fold(core=((1, 3), (0, 2)))], ids=str)
@pytest.mark.parametrize(("name", "mask"), [("sum", 0.0), ("max", -np.inf), ("min", np.inf)])
def test_reduction_along_a_ragged_stick(fold, name, mask):
    x = whole(10, 150) + np.float16(9 if name == "min" else -9)
    compute = Compute(OPFUNCS[name], x.shape, (MATRIX,), ROWS, (1,), mask=mask)
    result = run(compute, (Layout.of(x.shape, F16), sparse(10)), [x], fold)
    np.testing.assert_array_equal(result, getattr(x, name)(1))


def test_a_split_mean_is_scaled_once():
    x = whole(16, 100, dtype=np.float32)
    compute = Compute(OPFUNCS["mean"], x.shape, (MATRIX,), COLUMNS, (0,), constants=(1 / 16,))
    layouts = Layout.of(x.shape, F32), Layout.of((100,), F32)
    result = run(compute, layouts, [x], Fold(core=((0, 4), (1, 4))))
    np.testing.assert_array_equal(result, x.mean(0))


def test_restickify_keeps_every_bit():
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(128, 512)
    layouts = Layout.of(x.shape, F16), Layout.of(x.shape, F16, (1, 0))
    compute = Compute(RESTICKIFY, x.shape, (MATRIX,), MATRIX)
    assert run(compute, layouts, [x], Fold(core=((1, 8), (0, 2)))).tobytes() == x.tobytes()


def test_widening_from_dl16_staggers():
    x = np.random.default_rng(0).normal(size=(40, 100)).astype(np.float32) * 1e6
    layouts = Layout.of(x.shape, DL16), Layout.of(x.shape, F32, staggered=True)
    compute = Compute(OPFUNCS["dl16tofp32"], x.shape, (MATRIX,), MATRIX)
    result = run(compute, layouts, [x], Fold(core=((1, 2),)))
    np.testing.assert_array_equal(result, DL16.decode(DL16.encode(x)))


def test_convolution_slides_its_window():
    image, filters = whole(17, 64), whole(3, 64, 128)
    window = (Subscript(((0, 2), (3, 1))), Subscript.of(2))
    maps = window, plain_access((3, 2, 1))
    compute = Compute(OPFUNCS["conv2d"], (8, 128, 64, 3), maps, MATRIX, (2, 3))
    layouts = [Layout.of(shape, F16) for shape in (image.shape, filters.shape, (8, 128))]
    expected = sum(image[tap::2][:8] @ filters[tap] for tap in range(3))
    result = run(compute, layouts, [image, filters], Fold(core=((0, 4), (1, 2))))
    np.testing.assert_array_equal(result, expected)


def test_depthwise_convolution():
    image, filters = whole(10, 128), whole(3, 128)
    maps = (Subscript(((0, 1), (2, 1))), Subscript.of(1)), plain_access((2, 1))
    compute = Compute(OPFUNCS["depthwiseconv2dnative"], (8, 128, 3), maps, MATRIX, (2,))
    layouts = [Layout.of(shape, F16) for shape in (image.shape, filters.shape, (8, 128))]
    expected = sum(image[tap : tap + 8] * filters[tap] for tap in range(3))
    result = run(compute, layouts, [image, filters], Fold(core=((0, 2),)))
    np.testing.assert_array_equal(result, expected)


ROW_MAJOR = Layout.of((50, 128), F16).resized({}, (0, 1))
PICKED = (Subscript(indirect=True), Subscript.of(1))


def test_gather():
    table, rows = whole(50, 128), np.array([49, 3, 3, 0, 17, 8], np.int32)
    compute = Compute(IDENTITY, (6, 128), (PICKED,), MATRIX, index=ROWS)
    layouts = ROW_MAJOR, sparse(6, format=I32), Layout.of((6, 128), F16)
    result = run(compute, layouts, [table, rows], Fold(core=((1, 2), (0, 3))))
    np.testing.assert_array_equal(result, table[rows])


def test_scatter():
    new, rows, table = whole(4, 128), np.array([49, 3, 0, 17], np.int32), whole(50, 128)
    compute = Compute(IDENTITY, new.shape, (MATRIX,), PICKED, index=ROWS)
    layouts = Layout.of(new.shape, F16), sparse(4, format=I32), ROW_MAJOR
    result = run(compute, layouts, [new, rows, table], Fold(core=((0, 2),)), into=True)
    table[rows] = new
    np.testing.assert_array_equal(result, table)
