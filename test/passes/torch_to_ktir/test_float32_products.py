"""Float32 products are exact by default, and where they may be rounded, keep their range."""

import pytest
import torch
import torch.nn.functional as F

import ktir
from helpers.precision import matmul_precision
from helpers.runs import assert_runs_match
from helpers.workloads import meta

pytestmark = pytest.mark.filterwarnings("error::ktir.RangeWarning")

SMALL = ktir.Target(cores=4, lx_bytes=1 << 16)
MATRIX_UNIT = {"batchmatmul", "conv2d"}


def gradients(x, weight, grad):
    settings = None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False]
    return torch.ops.aten.convolution_backward(grad, x, weight, *settings)[:2]


def attention(value, query, key):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


PRODUCTS = {
    "one block": (torch.mm, [(5, 8), (8, 20)]),
    "blocks with ragged ends": (F.linear, [(65, 100), (129, 100)]),
    "long sums": (torch.matmul, [(3, 9, 1100), (1100, 40)]),
    "broadcast batches": (torch.matmul, [(2, 1, 3, 17, 40), (4, 1, 40, 33)]),
    "matrix by vector": (torch.mv, [(700, 90), (90,)]),
    "dot": (torch.dot, [(3000,), (3000,)]),
    "einsum": (lambda a, b: torch.einsum("bij,jbk->kbi", a, b), [(3, 7, 50), (50, 3, 9)]),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), [(2, 64, 5, 5), (8, 64, 3, 3)]),
    "grouped convolution": (lambda x, w: F.conv1d(x, w, groups=2), [(2, 6, 20), (4, 3, 5)]),
    "long filter": (F.conv1d, [(1, 1, 200), (2, 1, 70)]),
    "convolution backward": (gradients, [(2, 4, 6, 6), (5, 4, 3, 3), (2, 5, 6, 6)]),
    "attention": (attention, [(1, 2, 20, 16)] * 3),
    "attention in blocks": (attention, [(1, 1, 200, 32)] * 3),
}


def operands(shapes):
    noise = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=noise) for shape in shapes]


def opfuncs(program):
    return {op.opfunc for op in program.report().ops}


@pytest.mark.parametrize("name", PRODUCTS)
def test_they_are_exact_by_default(name, tmp_path):
    function, shapes = PRODUCTS[name]
    first, *others = operands(shapes)
    args = (first * 1e12, *others)
    program = ktir.compile(function, args, target=SMALL, strict=True)
    assert not opfuncs(program) & {*MATRIX_UNIT, "fp32todl16"}
    assert_runs_match(program, function, args, tmp_path, tolerance=5e-6)


@matmul_precision("high")
@pytest.mark.parametrize("scale", [1e-20, 1e20])
@pytest.mark.parametrize("name", PRODUCTS)
def test_rounded_ones_neither_saturate_nor_flush(name, scale, tmp_path):
    function, shapes = PRODUCTS[name]
    first, *others = operands(shapes)
    args = (first * scale, *others)
    program = ktir.compile(function, args, target=SMALL, strict=True)
    assert opfuncs(program) & MATRIX_UNIT
    assert_runs_match(program, function, args, tmp_path, tolerance=5e-3)


@pytest.mark.parametrize("is_weight", [False, True])
def test_each_row_and_column_has_a_scale_that_rounds_nothing(is_weight):
    noise = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-7, 8, (6, 16), generator=noise).float() for _ in "ab")
    a *= 2.0 ** torch.tensor([[-60], [-30], [0], [0], [30], [60]])
    b *= 2.0 ** torch.tensor([[50], [-50], [0], [1], [2], [3]])
    a[2] = 0
    function, args = ((lambda a: a @ b.T), (a,)) if is_weight else (F.linear, (a, b))
    program = ktir.compile(function, args, fast_math=True)
    assert "batchmatmul" in opfuncs(program)
    assert torch.equal(program.check(*args), a @ b.T)


def test_a_product_that_picks_features_keeps_every_bit():
    (x,) = operands([(256, 3)])
    pick = torch.eye(3)[:, [0, 0, 2, 1]]
    assert torch.equal(ktir.compile(lambda x: x @ pick)(x), x[:, [0, 0, 2, 1]])


def test_distances_between_far_points():
    points = operands([(40, 8)])[0] + 100
    ours = ktir.compile(torch.cdist, strict=True)(points, points + 1)
    torch.testing.assert_close(ours, torch.cdist(points, points + 1), rtol=0, atol=2e-2)


@pytest.mark.parametrize("options", [{}, {"planner": "baseline"}, {"lx_planning": False}], ids=str)
def test_neither_the_terms_nor_a_stick_for_each_sum_are_stored(options):
    args = (meta(4096, 4096).float(),) * 2
    report = ktir.compile(torch.mm, args, **options).report().to_dict()
    assert report["memory_bytes"] < 3 * report["min_ddr_bytes"]
    assert report["floor_us"] == pytest.approx(4096**3 / (1140 * 32) / 1000)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(128, 768, 768), (64, 256, 64)])
def test_the_terms_stay_in_lx_and_are_simulated_as_a_product(rows, depth, columns):
    program = ktir.compile(F.linear, (meta(rows, depth).float(), meta(columns, depth).float()))
    assert [op.memory[-1] for op in program.report().ops if op.opfunc == "mul"] == ["lx"]
    assert 'ktir.opfunc = "mul"' not in program.ir("loops", pretty=False)


def test_long_attention_in_bfloat16_keeps_its_range():
    value, *others = (x.bfloat16() for x in operands([(1, 1, 200, 32)] * 3))
    args = (value * 1e12, *others)
    expected = attention(*(x.float() for x in args))
    ours = ktir.compile(attention, args, target=SMALL).check(*args)
    torch.testing.assert_close(ours.float(), expected, rtol=0, atol=2e-2 * expected.abs().max())


@pytest.mark.parametrize("depth", [2, 16])
def test_a_short_sum_is_exact_and_leaves_no_sum_a_stick_of_its_own(depth, tmp_path):
    a, b = operands([(3, 37, depth), (depth, 130)])
    program = ktir.compile(torch.matmul, (a, b), target=SMALL, strict=True)
    assert_runs_match(program, torch.matmul, (a, b), tmp_path, 1e-6)
    assert not any("130" in line and "sparse" in line for line in program.ir("sticks").splitlines())
