"""Narrow matmuls as PyTorch spells them, against exact references, in all three runs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ktir
import ktir.superdsc
from helpers.oracle import error, opfuncs
from helpers.quantized import FLOAT8, TOPS, dl16
from helpers.traffic import exported_traffic

SHAPES = [(5, 200, 70), (1, 128, 64), (3, 1, 1), (33, 577, 130)]
"""(M, K, N): ragged in every dim, odd along each packed one, and with dims of size 1."""


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def runs(tmp_path):
    """The results of the plain run, the checked run and the SuperDSC interpreter."""

    def run(program, *args):
        program.export_superdsc(tmp_path / "export")
        assert exported_traffic(tmp_path / "export") == program.report().to_dict()["ddr_bytes"]
        (exported,) = ktir.superdsc.run(tmp_path / "export", *args)
        results = program(*args), program.check(*args), torch.tensor(exported.astype(np.float32))
        return [result.float() for result in results]

    return run


def integers(*shape, top=127):
    return torch.randint(-top, top + 1, shape, dtype=torch.int8)


def eighths(*shape):
    """Their products and sums are exact in float32, in any order."""
    return (torch.randint(-15, 16, shape) / 8).to(FLOAT8)


def exact_product(a, b):
    return dl16(a.double() @ b.double())


@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
def test_int8_from_the_host(m, k, n, runs):
    a, b = integers(m, k), integers(n, k)
    a[0], b[0] = -128, -128
    program = ktir.compile(lambda a, b: torch._int_mm(a, b.T), (a, b), strict=True, fast_math=True)
    assert opfuncs(program) == {"batchmatmulint8": 1}
    for result in runs(program, a, b):
        assert torch.equal(result, exact_product(a, b.T))


@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
def test_int8_quantised_on_the_device(m, k, n, runs):
    def quantise(x):
        return x.round().clamp(-100, 100).to(torch.int8)

    a, b = (integers(*shape).half() * torch.randint(1, 3, shape) / 2 for shape in ((m, k), (n, k)))
    program = ktir.compile(
        lambda a, b: torch._int_mm(quantise(a), quantise(b).T), (a, b), strict=True, fast_math=True
    )
    assert opfuncs(program).keys() - {"identity"} == {
        *("clip", "csqint8ch", "csqint8wt", "batchmatmulint8")
    }
    for result in runs(program, a, b):
        assert torch.equal(result, exact_product(quantise(a), quantise(b).T))


@pytest.mark.parametrize(("m", "k", "n"), [(5, 200, 70), (3, 1, 1), (2, 1024, 3), (3, 4097, 5)])
def test_int8_sums_are_exact_by_default(m, k, n, tmp_path):
    def model(a, b):
        sums = torch._int_mm(a, b.T)
        return sums, sums.float() * 0.5

    a, b = integers(m, k), integers(n, k)
    a[:2], b[0], b[-1] = -128, -128, 127
    a[1, 0] = 127  # which makes a long sum odd, and too large for float32
    program = ktir.compile(model, (a, b), strict=True)
    assert "sum" in opfuncs(program) or k == 1
    program.export_superdsc(tmp_path)
    for results in program(a, b), program.check(a, b), ktir.superdsc.run(tmp_path, a, b):
        for result, expected in zip(results, model(a, b), strict=True):
            np.testing.assert_array_equal(np.asarray(result), expected.numpy(), strict=True)


@pytest.mark.filterwarnings("ignore::ktir.HostOpWarning")
@pytest.mark.parametrize("k", [200, 2100])
def test_integer_arithmetic_on_int8_sums_stays_exact(k):
    weight, x = integers(k, 8).abs(), integers(4, k).abs().half()

    def model(x):
        return (torch._int_mm(x.to(torch.int8), weight) * 3 + 1).float() * 0.5

    assert torch.equal(ktir.compile(model, strict=k == 200)(x), model(x))


def test_a_lower_precision_allows_the_int8_matrix_unit():
    a, b = integers(4, 64), integers(64, 64)
    torch.set_float32_matmul_precision("high")
    try:
        program = ktir.compile(lambda a, b: torch._int_mm(a, b), (a, b))
        assert opfuncs(program) == {"batchmatmulint8": 1}
    finally:
        torch.set_float32_matmul_precision("highest")


def test_float32_is_rounded_to_float8_once(runs):
    values = torch.arange(0x7F, dtype=torch.uint8).view(FLOAT8).float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.stack([ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1]), values[1:]])
    x = torch.cat([x, -x, torch.randn(8, 126) * 8.0 ** torch.randint(-4, 3, (8, 126))])
    x[-1, :3] = torch.tensor([torch.nan, 460.0, 0.0])
    for result in runs(ktir.compile(lambda x: x.to(FLOAT8).float(), (x,), strict=True), x):
        torch.testing.assert_close(result, x.to(FLOAT8).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
def test_float8(m, k, n, on_device, runs):
    def model(a, b):
        one = torch.ones(())
        return torch._scaled_mm(a.to(FLOAT8), b.to(FLOAT8).T, one, one, out_dtype=torch.float32)

    a, b = (x.half() if on_device else x for x in (eighths(m, k), eighths(n, k)))
    program = ktir.compile(model, (a, b), strict=True)
    assert ({"qfp8ch", "qfp8wt"} <= opfuncs(program).keys()) == on_device
    for result in runs(program, a, b):
        assert torch.equal(result, exact_product(a, b.T))


@pytest.mark.parametrize("planner", ["joint", "baseline"])
@pytest.mark.parametrize("scheme", TOPS)
@pytest.mark.parametrize(("m", "k", "n"), [(5, 200, 70), (1, 128, 64), (33, 577, 130)])
def test_a_layer_whose_scales_are_one(m, k, n, scheme, planner, runs):
    def whole(*shape):
        values = integers(*shape, top=min(TOPS[scheme], 16)).float()
        values[:, -1] = TOPS[scheme]
        return values

    layer, x = nn.Linear(k, n, bias=False), whole(m, k)
    layer.weight.data = whole(n, k)
    if scheme == "int4":  # Each group peaks at -8, and DL16 holds the sums of each half.
        layer.weight.data = integers(n, k, top=2).float()
        layer.weight.data[:, ::128] = -8
    program = ktir.compile(layer, (x,), quantize=scheme, planner=planner, strict=True)
    assert opfuncs(program)[f"batchmatmul{scheme}"] == 1
    for result in runs(program, x):
        assert torch.equal(result, exact_product(x, layer.weight.T))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_dynamically_quantised_layer_as_people_write_it(dtype):
    weight, scales = integers(90, 300), (torch.rand(90) / 100).to(dtype)

    def layer(x):
        peaks = x.abs().amax(-1, keepdim=True) / 127
        rows = torch.clamp(torch.round(x / peaks), -128, 127).to(torch.int8)
        sums = torch._int_mm(rows.reshape(-1, 300), weight.T).reshape(2, 7, 90)
        return (sums.float() * peaks * scales).to(dtype)

    x = torch.randn(2, 7, 300, dtype=dtype)
    assert error(ktir.compile(layer, strict=True).check(x), layer(x)) < 2e-3


def test_a_cast_to_int8_truncates():
    x, weight = torch.randn(4, 64).half() * 20, integers(64, 64)
    program = ktir.compile(lambda x: (x.to(torch.int8), torch._int_mm(x.to(torch.int8), weight)))
    cast, product = program.check(x)
    assert torch.equal(cast, x.to(torch.int8))
    assert torch.equal(product, torch._int_mm(cast, weight))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shapes", [((), ()), ((1,), (1, 1)), ((9, 1), (1, 80))])
def test_scales_and_bias(shapes, dtype):
    def model(a, b, row, column, bias):
        return torch._scaled_mm(a, b.T, row, column, bias, out_dtype=dtype)

    a, b = (torch.randn(rows, 144).to(FLOAT8) for rows in (9, 80))
    args = a, b, torch.rand(shapes[0]), torch.rand(shapes[1]), torch.randn(80, dtype=dtype)
    expected = a.float() @ b.float().T * args[2] * args[3] + args[4]
    result = ktir.compile(model, strict=True).check(*args)
    assert result.dtype == dtype
    assert error(result, expected) < (6e-3 if dtype == torch.bfloat16 else 3e-3)


@pytest.mark.parametrize("shape", [(), (3, 5, 130)])
def test_a_round_trip_through_float8_rounds_and_saturates(shape):
    x = (torch.randn(shape) * 8.0 ** torch.randint(-4, 4, shape)).half()
    program = ktir.compile(lambda x: (x.to(FLOAT8), x.to(FLOAT8).float()), strict=True)
    narrow, wide = program.check(x)
    assert narrow.dtype == FLOAT8
    assert torch.equal(narrow.float(), wide)
    assert torch.equal(wide, x.clamp(-448, 448).to(FLOAT8).float())


def test_every_float8_code_widens_exactly(runs):
    codes = torch.arange(256, dtype=torch.uint8).repeat(64, 1)
    x = torch.where(codes == 0xFF, 0x7F, codes).view(FLOAT8)  # 0xFF is the interpreter's poison
    for result in runs(ktir.compile(lambda x: x.half(), (x,), strict=True), x):
        torch.testing.assert_close(result, x.float(), rtol=0, atol=0, equal_nan=True)


class Float8Linear(nn.Module):
    def __init__(self, k, n, dtype=FLOAT8):
        super().__init__()
        self.register_buffer("weight", torch.randn(n, k).to(dtype))
        self.register_buffer("scales", torch.rand(n, 1).half())

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype) * self.scales)


def test_float8_weights_are_widened_on_the_device(runs):
    layer, x = Float8Linear(200, 70), torch.randn(3, 200).half()
    program = ktir.compile(layer, (x,), strict=True)
    assert opfuncs(program) == {"fp8todl16": 1, "mul": 1, "batchmatmul": 1}
    for result in runs(program, x):
        assert error(result, x.float() @ (layer.weight.float() * layer.scales).T) < 3e-3


@pytest.mark.parametrize(("k", "n"), [(4096, 4096), (4096, 12800), (12800, 4096)])
def test_float8_weights_cross_the_bus_once_and_narrow(k, n):
    with torch.device("meta"):
        report = ktir.compile(Float8Linear(k, n), (torch.empty(1, k).half(),)).report().to_dict()
    assert report["ddr_bytes"] < 1.1 * k * n


def _scaled(dtype, scales=((), ()), result=torch.float16):
    a, rows, columns = torch.ones(128, 256).to(dtype), *map(torch.ones, scales)
    return lambda x: torch._scaled_mm(x.to(FLOAT8), a.T, rows.t(), columns, out_dtype=result)


def test_scaling_by_recipe():
    def model(a, b, rows, columns):
        kind = F.ScalingType.RowWise
        return F.scaled_mm(a, b.T, rows, kind, columns, kind, output_dtype=torch.bfloat16)

    a, b, rows, columns = eighths(16, 32), eighths(48, 32), torch.rand(16, 1), torch.rand(1, 48)
    result = ktir.compile(model, strict=True)(a, b, rows, columns)
    assert error(result, a.float() @ b.float().T * rows * columns) < 6e-3


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (_scaled(torch.float8_e5m2), "an operand of float8_e5m2"),
        (_scaled(FLOAT8, result=torch.float8_e5m2), "a result of float8_e5m2"),
        (_scaled(FLOAT8, ((2, 128), (2, 128))), r"scales of float32 and shape \[128, 2\]"),
        (Float8Linear(256, 64, torch.float8_e5m2), "a weight of float8_e5m2"),
        (lambda x: torch._int_mm(x.to(torch.uint8), integers(256, 64)), "an operand of uint8"),
    ],
)
@pytest.mark.filterwarnings("ignore::ktir.HostOpWarning")
def test_other_types_get_an_error_that_lists_ours(model, cause):
    with pytest.raises(ktir.UnsupportedError, match=f"{cause}.*_int_mm.*float8_e4m3fn.*int4"):
        ktir.compile(model, (torch.ones(128, 256).half(),))


class Int8Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", integers(1088, 1088))

    def forward(self, x):
        sums = torch._int_mm(x.round().clamp(-127, 127).to(torch.int8), self.weight)
        return sums.float() / 2048


def test_long_int8_sums_are_exact_in_repeated_layers():
    model, x = nn.Sequential(*(Int8Layer() for _ in range(3))), torch.randn(2, 1088) * 50
    assert torch.equal(ktir.compile(model, strict=True)(x), model(x))
