"""The work divisions that Torch-Spyre's July rules are known to give."""

import pytest

from ktir.compute import Compute, plain_access
from ktir.layout import UNIT, Layout
from ktir.machine.formats import F16
from ktir.machine.geometry import geometry_of
from ktir.opfuncs import OPFUNCS
from ktir.planning.folds import baseline
from ktir.planning.folds.spans import overlong, split_for_span
from ktir.target import Target

JULY = Target(span_bytes=2**28)


def pointwise(*shape):
    every = plain_access(range(len(shape)))
    compute = Compute(OPFUNCS["add"], shape, (every, every), every)
    return geometry_of(compute, (Layout.of(shape, F16),) * 3)


def summed(shape, dim):
    kept = 1 - dim
    compute = Compute(OPFUNCS["sum"], shape, (plain_access([0, 1]),), plain_access([kept]), (dim,))
    result = Layout.of([shape[kept]], F16, (0, UNIT) if dim == 1 else None)
    return geometry_of(compute, (Layout.of(shape, F16), result))


def matmul(m, k, n):
    a, b, c = map(plain_access, ([0, 2], [2, 1], [0, 1]))
    compute = Compute(OPFUNCS["batchmatmul"], (m, n, k), (a, b), c, (2,))
    return geometry_of(compute, tuple(Layout.of(s, F16) for s in ((m, k), (k, n), (m, n))))


@pytest.mark.parametrize(
    ("op", "splits"),
    [
        (pointwise(512, 1024), (32, 1)),
        (pointwise(8, 4096), (1, 32)),
        (pointwise(48, 256), (24, 1)),
        (pointwise(67, 256), (1, 4)),
        (summed((2048, 2048), 0), (1, 32)),
        (summed((4, 4096), 1), (4, 8)),
        (matmul(8192, 32768, 4096), (16, 1, 2)),
        (matmul(512, 4096, 4096), (4, 8, 1)),
        (matmul(64, 4096, 12800), (4, 8, 1)),
        (matmul(512, 4096, 1024), (8, 4, 1)),
        (matmul(8, 1024, 1024), (1, 8, 4)),
    ],
    ids=lambda value: str(getattr(value, "sizes", "")),
)
def test_known_splits(op, splits):
    fold = baseline.planned(op, None, JULY).fold
    assert tuple(map(fold.split, range(len(splits)))) == splits
    assert fold.trips == 1


def test_a_span_that_all_cores_cannot_meet_is_tiled():
    op = pointwise(32, 8192, 17408)
    split = geometry_of(op.compute, op.layouts, baseline.distribute(op, None, JULY))
    assert split.fold.core == ((1, 32),)
    assert split.first.span == 285_212_672
    planned = baseline.planned(op, None, JULY)
    assert planned.fold.trips > 1 and not overlong(planned, JULY)


def test_a_prime_count_of_sticks_has_no_split_but_can_be_padded_and_tiled():
    op = matmul(1, 4096, 769 * 64)
    assert split_for_span(op, JULY) is None
    planned = baseline.planned(op, None, JULY)
    assert (planned.fold.time, planned.extents[1]) == (((1, 2),), 770 * 64)
