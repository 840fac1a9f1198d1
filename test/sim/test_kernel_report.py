"""A kernel's report agrees with the plan that it was exported from, and with plain arithmetic."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional

import ktir
from helpers.kernel_text import function, load, store
from helpers.peer_kernels import ARGUMENTS, examples_folder
from ktir.tools import cli

CASES = {
    "add": (torch.add, (512, 1024), (1024,)),
    "masked mean": (lambda x: x.mean(-1), (512, 1000)),
    "softmax": (lambda x: x.softmax(-1), (512, 1024)),
    "cast": (lambda x: (x + x).float(), (512, 1024)),
    "matmul in blocks": (torch.mm, (512, 2048), (2048, 2048)),
    "split sums": (torch.mm, (8, 8192), (8192, 128)),
    "batched matmul": (torch.bmm, (64, 128, 64), (64, 64, 128)),
    "convolution": (functional.conv2d, (1, 64, 28, 28), (64, 64, 3, 3)),
}


@pytest.mark.parametrize("case", CASES)
def test_exported_kernels_cost_what_their_program_does(case, tmp_path):
    model, *shapes = CASES[case]
    program = ktir.compile(model, tuple(torch.empty(s, device="meta").half() for s in shapes))
    planned = program.report().to_dict()
    for intrinsics in ("math", "spyreop"):
        program.export_ktir(tmp_path, intrinsics=intrinsics)
        reports = [ktir.load_kernel(path).report() for path in tmp_path.glob("*.mlir")]
        assert sum(each.time_us for each in reports) == pytest.approx(planned["time_us"], rel=0.1)
        assert sum(each.ddr_bytes for each in reports) == planned["ddr_bytes"]
        for each in (each for each in reports if each.spilled):
            assert each.spilled.ddr_bytes > each.ddr_bytes


def test_int4_is_packed_and_unpacked_within_the_ops_that_use_it(tmp_path):
    model, x = torch.nn.Linear(512, 512, bias=False).half(), torch.zeros(2, 512).half()
    program = ktir.compile(model, (x,), quantize="int4")
    program.export_ktir(tmp_path)
    planned = {op["opfunc"]: op["time_us"] for op in program.report().to_dict()["ops"]}
    for opfunc in ("csqint4", "batchmatmulint4"):
        (path,) = tmp_path.glob(f"{opfunc}_*.mlir")
        assert ktir.load_kernel(path).report().time_us == pytest.approx(planned[opfunc], rel=0.1)


def rows_kernel(code):
    """Two cores take `%n` rows of 16 in turn. The code makes `%out` from the row `%in`."""
    row = {"type": "1x64xf16", "at": "%row, %c0"}
    body = f"""scf.for %row = %core to %n step %c2 {{
        {load("%in", "%X", "16x64xf16", **row)} {code}
        {store("%out", "%Y", "16x64xf16", **row)} }}"""
    return function(body, "16x64xf16", "16x64xf16", "[2]", ", %n: index")


SQUARE = "%out = arith.mulf %in, %in : tensor<1x64xf16>"
CUBE = f"{SQUARE.replace('%out', '%square')}\n{SQUARE.replace('%in,', '%square,')}"


def test_a_loop_around_one_op_is_that_op():
    report = ktir.load_kernel(rows_kernel(SQUARE)).report(n=5)
    assert (report.ddr_bytes, report.lx_peak_bytes) == (2 * 5 * 128, 0)
    assert [core.ddr_bytes for core in report.cores] == [2 * 3 * 128, 2 * 2 * 128]
    assert [(op.op, op.runs) for op in report.ops] == [("arith.mulf", 1)]


def test_a_loop_around_two_ops_runs_them_on_each_trip():
    report = ktir.load_kernel(rows_kernel(CUBE)).report(n=5)
    assert (report.ddr_bytes, report.lx_peak_bytes) == (2 * 5 * 128, 2 * 128)
    assert [op.runs for op in report.ops] == [3, 3]
    first, second = (core.time_us for core in report.cores)
    assert report.time_us == first and second == pytest.approx(first * 2 / 3, rel=0.05)


def test_the_target_sets_the_time():
    kernel = ktir.load_kernel(rows_kernel(SQUARE))
    slow = ktir.Target(calibration=ktir.Calibration(trip_ns=1200))
    assert kernel.report(slow, n=5).time_us == pytest.approx(kernel.report(n=5).time_us + 1)


def test_bad_arguments_are_refused():
    kernel = ktir.load_kernel(rows_kernel(SQUARE))
    with pytest.raises(ktir.Error, match="n is missing"):
        kernel.report()
    with pytest.raises(ktir.Error, match="grid of 2 cores, but the target has 1"):
        kernel.report(ktir.Target(cores=1), n=5)
    with pytest.raises(ktir.CheckError, match="outside its buffer"):
        kernel.report(x=np.zeros(64, np.float16), n=5)


def test_the_command_reports_on_a_kernel(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.mlir").write_text(rows_kernel(CUBE))
    np.savez("n.npz", n=5)
    assert cli.main(["report", "k.mlir", "-i", "n.npz", "--json"]) == 0
    expected = ktir.load_kernel("k.mlir").report(n=5).to_dict()
    assert json.loads(capsys.readouterr().out) == {"ok": True} | expected
    assert cli.main(["report", "k.mlir", "-i", "n.npz"]) == 0
    assert "core 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "ddr_bytes", "macs"),
    [
        ("triton-ktir/vector_add_ktir.mlir", 3 * 4096 * 2, 0),
        ("triton-ktir/matmul_fwd_ktir.mlir", 2 * (64 * 10240 + 2048 * 8192), 64 * 2048 * 8192),
        ("ktir/ffn_swiglu.mlir", 2 * (2 * 64 + 3 * 64 * 128), 3 * 64 * 128),
    ],
)
def test_examples_of_ktir_cpu(name, ddr_bytes, macs):
    pytest.importorskip("ktir_cpu")
    kernel = ktir.load_kernel(examples_folder() / name)
    given = zip(kernel.arguments, ARGUMENTS[name], strict=True)
    report = kernel.report(**{key: value for key, value in given if isinstance(value, int)})
    assert (report.ddr_bytes, report.macs) == (ddr_bytes, macs)
