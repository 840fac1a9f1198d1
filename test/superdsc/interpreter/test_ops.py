"""Each OpFunc against PyTorch, and the features of the format that no public file shows."""

from itertools import cycle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ktir
from helpers.superdsc import (
    FP8,
    FP16,
    FP32,
    INDEX,
    SEGMENT,
    Tensor,
    broken_rules,
    coordinates,
    describe,
    dsc_of,
    indirect,
    rounded,
    save,
    shuffle,
    windowed,
)
from ktir.machine.backend_rules import Rule
from ktir.superdsc import Device
from ktir.superdsc.interpreter.opfuncs import OPFUNCS, Kind

ROWS = Tensor("mb out", "out")
SPARSE = Tensor("mb -out", "out")
SIZES = {"mb": 3, "out": 128}

POINTWISE = {
    "identity": torch.clone,
    "abs": torch.abs,
    "neg": torch.neg,
    "exp": torch.exp,
    "fastexp": torch.exp,
    "log": torch.log,
    "reciprocal": torch.reciprocal,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "floor": torch.floor,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "fastsigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelufwd": lambda x: F.gelu(x, approximate="tanh"),
    "mish": F.mish,
    "relufwd": F.relu,
    "relu6fwd": F.relu6,
    "clip": lambda x: x.clamp(-1, 2),
    "softplus": lambda x: F.softplus(x, 0.5, 2),
    "add": torch.add,
    "biasadd": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "realdiv": torch.div,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "equal": torch.eq,
    "notequal": torch.ne,
    "greaterequal": torch.ge,
    "lesserequal": torch.le,
    "greaterthan": torch.gt,
    "lesserthan": torch.lt,
    "where3": lambda test, a, b: torch.where(test != 0, a, b),
}
REDUCTIONS = {
    "sum": torch.sum,
    "mean": lambda x, dim: x.sum(dim) / 4,
    "max": torch.amax,
    "min": torch.amin,
    "absmax": lambda x, dim: x.abs().amax(dim),
}
CONSTANTS = {
    "clipMin": -1,
    "clipMax": 2,
    "softplusBeta": 0.5,
    "softplusThresh": 2,
    "scaling_factor": 0.25,
}


@pytest.fixture
def device():
    return Device()


@pytest.fixture
def run(device, tmp_path):
    def run(document, *broken):
        """A file that breaks the back end's rules still runs."""
        path = save(document, tmp_path / "op.json")
        assert broken_rules(path) == set(broken)
        device.run(path)

    return run


def normal(*shape, seed=0):
    return torch.from_numpy(rounded(np.random.default_rng(seed).normal(size=shape) * 3))


def assert_rounds_to(actual, expected):
    np.testing.assert_allclose(actual, expected.float(), rtol=1.01 * 2**-10, atol=1e-5)


def test_no_pointwise_opfunc_is_left_out():
    pointwise = {name for name, opfunc in OPFUNCS.items() if opfunc.kind is Kind.POINTWISE}
    assert pointwise == {*POINTWISE, "layernormscale", "layernormnorm", "fp32toint32"}


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise(name, device, run):
    arity = OPFUNCS[name].arity
    inputs = [normal(3, 128, seed=n).round() + 0.25 for n in range(arity)]
    if name == "where3":
        inputs[0] = inputs[0].relu()
    for n, values in enumerate(inputs):
        device.write(n * SEGMENT, values)
    run(describe(name, SIZES, *[ROWS] * (arity + 1), constants=CONSTANTS))
    assert_rounds_to(device.read(arity * SEGMENT, (3, 128)), POINTWISE[name](*inputs))


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name, device, run):
    x = normal(3, 128)
    device.write(0, x)
    run(describe(name, SIZES, ROWS, SPARSE, constants=CONSTANTS))
    assert_rounds_to(device.read(SEGMENT, (3,), stick=None), REDUCTIONS[name](x, 1))
    assert np.isnan(device.read(SEGMENT, (3, 64))[:, 1:]).all()
    run(describe(f"{name}nonstick", SIZES, ROWS, Tensor("out -mb", "out"), constants=CONSTANTS))
    assert_rounds_to(device.read(SEGMENT, (128,)), REDUCTIONS[name](x, 0))


def test_a_broadcast_counts_once_for_each_step_of_a_sum(device, run):
    device.write(0, x := normal(128))
    row = Tensor("out -mb", "out")
    run(describe("sumnonstick", SIZES, row, row))
    assert_rounds_to(device.read(SEGMENT, (128,)), 3 * x)


def test_a_mask_hides_padding_at_global_coordinates(device, run):
    device.write(0, x := normal(3, 100) - 20)
    split = Tensor("mb out", "out", steps={"out": 3 * 128})
    run(describe("max", SIZES, split, SPARSE, slices={"out": 2}))
    assert np.isnan(device.read(SEGMENT, (3,), stick=None)).all()
    mask = {
        "constants": {"samv-maskvalue": -65504},
        "coordinateMasking_": {"out": [[100, 20], [120, 8]]},
        "maskingConstId_": 0,
    }
    run(
        describe("max", SIZES, split, SPARSE, slices={"out": 2}, **mask),
        Rule.MASK_UNSPLIT,
        Rule.MASK_FORM,
    )
    assert_rounds_to(device.read(SEGMENT, (3,), stick=None), x.amax(1))


def test_only_the_last_core_of_a_split_reduction_stores(device, run):
    device.write(0, x := normal(3, 128))
    split = Tensor("mb out", "out", steps={"out": 3 * 128})
    run(
        describe("sum", SIZES, split, Tensor("mb -out", "out", lx=0), slices={"out": 2}),
        Rule.SPLIT_SUM_RESULT,
    )
    assert np.isnan(device.read(0, (3,), stick=None, core=0)).all()
    assert_rounds_to(device.read(0, (3,), stick=None, core=1), x.sum(1))


def test_each_core_reads_its_own_copy_of_a_shared_operand(device, run):
    a, b = normal(2, 2, 64), normal(2, 64, 64, seed=1)
    for core in range(2):
        device.write(0, a[core], core=core)
        device.write(1024, b[core], core=core)
    operands = Tensor("mb in", "in", lx=0), Tensor("in out", "out", lx=1024)
    result = Tensor("mb out", "out", steps={"mb": 2 * 128})
    sizes = {"mb": 4, "in": 64, "out": 64}
    run(describe("batchmatmul", sizes, *operands, result, slices={"mb": 2}))
    assert_rounds_to(device.read(2 * SEGMENT, (4, 64)), (a @ b).reshape(4, 64))


def test_tiles_that_are_not_unified_may_lie_anywhere(device, run):
    x, apart = normal(3, 1, 128), 2**30
    for core in range(3):
        device.write(core * apart, x[core])
    scattered = Tensor("mb out", "out", steps={"mb": apart}, node={"nonUnifiedAllocInHBM_": True})
    run(describe("neg", SIZES, scattered, scattered, slices={"mb": 3}))
    for core in range(3):
        assert_rounds_to(device.read(SEGMENT + core * apart, (1, 128)), -x[core])


def test_layer_norm_in_three_ops(device, run):
    x, weight, bias = normal(3, 128).round() + 1, normal(128, seed=1), normal(128, seed=2)
    for address, values in ((0, x), (3 * SEGMENT, weight), (4 * SEGMENT, bias)):
        device.write(address, values)
    moments, scale = (Tensor("mb -out", "out", lx=address) for address in (0, 1024))
    row = Tensor("out -mb", "out")
    run(describe("exx2", SIZES, ROWS, moments, constants={"exx2scale": 1 / 128}))
    run(describe("layernormscale", SIZES, moments, scale, constants={"eps": 0.5}))
    run(describe("layernormnorm", SIZES, ROWS, moments, scale, row, row, ROWS))
    expected = F.layer_norm(x, (128,), weight, bias, 0.5)
    np.testing.assert_allclose(device.read(5 * SEGMENT, (3, 128)), expected, atol=0.05)
    run(describe("exx2_zeromean", SIZES, ROWS, moments, constants={"exx2scale": 1 / 128}))
    expected = torch.stack([torch.zeros(3), x.square().mean(1)], 1)
    assert_rounds_to(device.read(0, (3, 2), core=0), expected)


@pytest.mark.parametrize("name", ["topkvalue", "topkindex"])
def test_topk(name, device, run):
    x = normal(9, 64).argsort(dim=0).float()
    device.write(0, x)
    operands = Tensor("mb out -x", "out"), Tensor("x out -mb", "out")
    run(describe(name, {"mb": 9, "x": 4, "out": 64}, *operands))
    assert_rounds_to(device.read(SEGMENT, (4, 64)), x.topk(4, dim=0)[name == "topkindex"])


def test_widening_staggers_and_narrowing_undoes_it(device, run):
    x = np.arange(384).reshape(3, 128)
    device.write(0, x)
    wide = Tensor("mb out", "out", FP32, lx=0)
    run(describe("dl16tofp32", SIZES, ROWS, wide))
    stored = device.read(0, (3, 128), format=FP32, core=0)
    assert stored[0, :9].tolist() == [0, 1, 2, 3, 8, 9, 10, 11, 16]
    assert stored[0, 32:37].tolist() == [4, 5, 6, 7, 12]
    run(describe("fp32todl16", SIZES, wide, ROWS))
    assert np.array_equal(device.read(SEGMENT, (3, 128)), x)


def test_a_move_keeps_the_bits_of_integers_labelled_as_floats(device, run):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (32, 64))
    device.write(0, x, format="IEEE_INT32")
    operands = Tensor("mb out", "out", FP32), Tensor("mb out", "mb", FP32)
    run(describe("ReStickifyOpHBM", {"mb": 32, "out": 64}, *operands))
    assert np.array_equal(device.read(SEGMENT, (32, 64), stick=0, format="IEEE_INT32"), x)


@pytest.mark.parametrize("format", [FP16, FP32])
def test_a_restickify_between_sparse_and_dense_moves_whole_planes(format, device, run):
    lanes = 64 if format == FP16 else 32
    device.write(0, x := normal(128), stick=None, format=format)
    sparse, dense = Tensor("mb x", "x", format), Tensor("mb x", "mb", format)
    run(describe("ReStickifyOpHBM", {"mb": 128, "x": lanes}, sparse, dense))
    planes = device.read(SEGMENT, (lanes, 128), order=(1, 0), format=format)
    assert np.array_equal(planes[0], x) and np.isnan(planes[1:]).all()
    device.write(0, -planes, order=(1, 0), format=format)
    run(describe("ReStickifyOpHBM", {"mb": 128, "x": lanes}, dense, sparse))
    assert np.array_equal(device.read(SEGMENT, (128,), stick=None, format=format), -x)


def test_fp8_is_quantised_as_the_matmul_reads_it(device, run):
    x, w = normal(1, 128).round().clamp(-8, 8), normal(128, 128, seed=1).round().clamp(-8, 8)
    row, kernel = Tensor("mb in", "in", FP8, lx=0), Tensor("in out", "in out", FP8, lx=1024)
    kernel.node = coordinates(
        **{"in": [(128, 1), (128, 1), (1, 128)], "out": [(128, 1), (16, 64), (8, 2), (1, 1)]}
    )
    device.write(0, x)
    run(describe("qfp8ch", {"mb": 1, "in": 128}, Tensor("mb in", "in"), row))
    device.write(0, w)
    run(
        describe("qfp8wt", {"in": 128, "out": 128}, Tensor("in out", "out"), kernel),
        Rule.FP8_WEIGHT_FOLD,
    )
    row.node = coordinates(**{"in": [(128, 1), (128, 1), (8, 8), (64, 2), (1, 8)]})
    run(
        describe("batchmatmulfp8", {"mb": 1, "in": 128, "out": 128}, row, kernel, ROWS),
        Rule.FP8_WEIGHT_FOLD,
    )
    assert_rounds_to(device.read(2 * SEGMENT, (1, 128)), x @ w)


WINDOWED = {
    "maxpoolfwd": lambda x, w, s, d: F.max_pool2d(x, (3, 2), s, dilation=d),
    "avgpoolfwd": lambda x, w, s, d: F.conv2d(x, torch.ones(64, 1, 3, 2) / 4, None, s, 0, d, 64),
    "depthwiseconv2dnative": lambda x, w, s, d: F.conv2d(x, w[:, None], None, s, 0, d, 64),
    "conv2d": lambda x, w, s, d: F.conv2d(x, w, None, s, 0, d),
}
SHAPE_RULES = {
    "avgpoolfwd": [Rule.POOL_SHAPE],
    "depthwiseconv2dnative": [Rule.DEPTHWISE_SHAPE],
    "conv2d": [Rule.CONV_SHAPE],
}


@pytest.mark.parametrize("step", [1, 2], ids=["plain", "strided and dilated"])
@pytest.mark.parametrize("name", WINDOWED)
def test_windows_split_over_two_cores(name, step, device, run):
    mixes = name == "conv2d"
    x = normal(64, 5 * step + 1, 4 * step + 1).round()
    w = normal(*[64] * (1 + mixes), 3, 2, seed=1).round()
    device.write(0, x, order=(0, 2, 1), stick=0)
    device.write(SEGMENT, w, order=(0, 1, 3, 2) if mixes else (0, 2, 1), stick=0)
    broken = SHAPE_RULES.get(name, []) if step > 1 else []
    run(windowed(name, (3, 2), step, step, slices={"i": 2}), *broken)
    actual = device.read(OPFUNCS[name].arity * SEGMENT, (64, 4, 4), order=(0, 2, 1), stick=0)
    assert_rounds_to(actual, WINDOWED[name](x, w, step, step))


INDICES = pytest.mark.parametrize(
    ("count", "dense", "cores"),
    [(64, True, 2), (5, True, 1), (8, True, 2), (1, True, 1), (6, False, 2)],
)


def write_rows(device, count, dense):
    rows = np.random.default_rng(0).permutation(100)[:count]
    device.write(0, rows, stick=0 if dense else None, format=INDEX)
    return rows


@INDICES
def test_gather(count, dense, cores, device, run):
    rows = write_rows(device, count, dense)
    device.write(SEGMENT, table := normal(100, 128), order=(1, 0))
    run(indirect(count, dense, slices={"mb": cores}))
    assert_rounds_to(device.read(2 * SEGMENT, (count, 128)), table[rows])


@INDICES
def test_scatter_keeps_the_other_rows(count, dense, cores, device, run):
    rows = write_rows(device, count, dense)
    device.write(SEGMENT, x := normal(count, 128, seed=1))
    device.write(2 * SEGMENT, table := normal(100, 128), order=(1, 0))
    run(indirect(count, dense, scatter=True, slices={"mb": cores}))
    table[rows] = x
    assert_rounds_to(device.read(2 * SEGMENT, (100, 128), order=(1, 0)), table)


def test_a_single_index_has_its_dim_innermost(device, run):
    rows = write_rows(device, 1, dense=True)
    device.write(SEGMENT, table := normal(100, 128), order=(1, 0))
    document = indirect(1)
    dsc_of(document)["scheduleTree_"][1] |= {
        "layoutDimOrder_": ["mb", "out"],
        "maxDimSizes_": [1, -1],
    }
    run(document)
    assert_rounds_to(device.read(2 * SEGMENT, (1, 128)), table[rows])


def test_an_index_that_nothing_wrote_is_named(run):
    with pytest.raises(ktir.CheckError, match=r"scheduleTree_\[1\]: index 4294967295"):
        run(indirect())


@pytest.mark.parametrize(
    ("source", "destination", "cores"),
    [((4, 2), (2, 4), 8), ((8, 1), (2, 1), 8), ((2, 1), (2, 1), 6), ((1, 1), (3, 2), 12)],
    ids=["exchange", "all-gather", "broadcast", "scatter twice"],
)
def test_a_shuffle_fills_each_destination(source, destination, cores, device, run):
    def tiles(split):
        return [tile for rows in x.chunk(split[0]) for tile in rows.chunk(split[1], 1)]

    x = normal(96, 256)
    for core, tile in enumerate(tiles(source)):
        device.write(0, tile, core=core)
    run(shuffle(source, destination, cores))
    for core, tile in zip(range(cores), cycle(tiles(destination))):
        assert np.array_equal(device.read(2**17, tile.shape, core=core), tile)
