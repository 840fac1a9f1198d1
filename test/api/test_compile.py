import copy
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch_mlir import ir

import ktir
from helpers.small_models import Counter, Mlp, gamma, mlp, rows
from ktir.dialect.module import STAGES
from ktir.tools import opt

HOST = "!torch.vtensor<[4],f16>"


@pytest.fixture(scope="module")
def program():
    return ktir.compile(*mlp())


def assert_close(ours, model, x):
    with torch.no_grad():
        reference = copy.deepcopy(model).float()(x.float())
    assert (ours.float() - reference).abs().max() <= 1e-2 * reference.abs().max()


def test_tensors_in_give_tensors_out_and_arrays_give_arrays(program):
    model, (x,) = mlp()
    assert_close(program(x), model, x)
    array = program(x.numpy())
    assert isinstance(array, np.ndarray)
    assert np.array_equal(array, program.check(x).detach().numpy())


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_passes_through_ktir_opt_and_resumes(program, stage, tmp_path):
    model, (x,) = mlp()
    before, after = tmp_path / "before.mlir", tmp_path / "after.mlir"
    before.write_text(program.ir(stage))
    assert opt.main([str(before), "-o", str(after)]) == 0
    resumed = ktir.compile(after)
    assert resumed.ir("loops") == program.ir("loops")
    assert torch.equal(resumed(x=x, **model.state_dict()), program(x))


def test_ktir_opt_runs_the_same_pipeline(program, tmp_path, capsys):
    (tmp_path / "torch.mlir").write_text(program.ir("torch"))
    assert opt.main([str(tmp_path / "torch.mlir"), "--compile-to=loops"]) == 0
    assert capsys.readouterr().out.strip() == program.ir("loops", pretty=True).strip()


def test_an_mlir_module_is_not_changed(program):
    from ktir.dialect.context import mlir_context

    with mlir_context():
        module = ir.Module.parse(program.ir("graph", pretty=False))
    assert ktir.compile(module).ir("loops") == program.ir("loops")
    assert str(module).strip() == program.ir("graph", pretty=False).strip()


def test_pinned_splits_survive_resuming():
    pinned = ktir.compile(*mlp(), splits={"up": {"m": 2, "n": 2}})
    [up] = [op for op in pinned.report().ops if op.module == "up" and op.macs]
    assert up.splits == {"b": 1, "m": 2, "n": 2, "k": 1}
    assert ktir.compile(pinned.ir("graph")).ir("loops") == pinned.ir("loops")


def test_resuming_may_change_only_what_is_undecided(program):
    assert ktir.compile(program.ir("graph"), cores=2).report().to_dict()["cores"] == 2
    with pytest.raises(ktir.Error, match="reached stage spmd with cores=32"):
        ktir.compile(program.ir("spmd"), cores=2)
    with pytest.raises(ktir.Error, match="needs stage graph, but the program began at spmd"):
        ktir.compile(program.ir("spmd")).ir("graph")


def test_without_args_each_new_shape_is_compiled_once():
    model, _ = mlp()
    lazy = ktir.compile(model)
    with pytest.raises(ktir.Error, match="shapes are not known yet"):
        lazy.report()
    seen = []
    for count in (4, 8, 4):
        assert_close(lazy(rows(count)), model, rows(count))
        seen.append(lazy.variant)
    assert seen[0] is seen[2] is not seen[1]


def test_an_exported_program_brings_its_own_shapes(program):
    model, args = mlp()
    assert torch.equal(ktir.compile(torch.export.export(model, args))(*args), program(*args))


def test_a_meta_model_is_reported_and_exported_but_not_run(program, tmp_path):
    with torch.device("meta"):
        model = Mlp().half()
    planned = ktir.compile(model, rows().to("meta"))
    assert planned.report().to_dict()["time_us"] == program.report().to_dict()["time_us"]
    planned.export_superdsc(tmp_path)
    assert ktir.superdsc.verify(tmp_path)
    with pytest.raises(ktir.Error, match="meta"):
        planned(rows())


def test_both_exports_are_written(program, tmp_path):
    program.export_superdsc(tmp_path / "superdsc", schema="classic")
    [result] = ktir.superdsc.run(tmp_path / "superdsc", rows().numpy())
    assert_close(torch.from_numpy(result), mlp()[0], rows())
    program.export_ktir(tmp_path / "ktir", (rows(),))
    names = [{file.stem for file in tmp_path.glob(f"ktir/*.{kind}")} for kind in ("mlir", "npz")]
    assert names[0] == names[1] != set()


def test_a_host_op_warns_once_at_the_callers_line_and_strict_refuses_it():
    with pytest.warns(ktir.HostOpWarning, match=r"lgamma.*small_models\.py:\d+") as caught:
        program = ktir.compile(*gamma())
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        assert_close(program(rows()), gamma()[0], rows())
    for source in (gamma(), [program.ir("spmd", locations=True)]):
        with pytest.raises(ktir.UnsupportedError, match=r"(?s)(?=.*lgamma).*small_models\.py:\d+"):
            ktir.compile(*source, strict=True)


def test_the_environment_sets_defaults_only(monkeypatch):
    monkeypatch.setenv("SENCORES", "3")
    monkeypatch.setenv("LX_PLANNING", "0")
    report = ktir.compile(*mlp()).report().to_dict()
    assert (report["cores"], report["lx_peak_bytes"]) == (3, 0)
    report = ktir.compile(*mlp(), cores=1, lx_planning=True).report().to_dict()
    assert report["cores"] == 1 and report["lx_peak_bytes"] > 0


def test_a_target_with_little_lx_is_obeyed():
    program = ktir.compile(*mlp(), cores=1, target=ktir.Target(lx_bytes=2048))
    assert program.report().to_dict()["lx_peak_bytes"] <= 2048
    assert_close(program.check(rows()), mlp()[0], rows())


@pytest.mark.parametrize(
    ("name", "value"),
    [("SENCORES", text) for text in ("0", "33", "many", "-1", "1.5")] + [("LX_PLANNING", "maybe")],
)
def test_a_bad_environment_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ktir.Error, match=f"{name} must be .* '{value}'"):
        ktir.compile(Mlp())


@pytest.mark.parametrize(
    "option",
    [
        {"cores": 0},
        {"cores": 33},
        {"cores": "4"},
        {"lx_planning": "yes"},
        {"planner": "best"},
        {"numerics": "fp8"},
        {"splits": {"*": {"q": 2}}},
        {"splits": {"*": {"m": 0}}},
        {"splits": ["*"]},
        {"target": 32},
        {"passes": ["cse"]},
        {"kwargs": [1]},
        {"dtype": "half"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ktir.Error, match=next(iter(option)).removesuffix("s")):
        ktir.compile(*mlp(), **option)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (42, "cannot compile a int"),
        ("missing.mlir", "cannot read missing.mlir"),
        ("module {", "<text>:1"),
        ("module {}", "needs a function @main"),
        ("func.func @main(%x: i32) { return }", "expects a host tensor"),
        (
            f"func.func @main(%x: {HOST} {{ktir.kind = [1]}}) {{ return }}",
            "input, weight or buffer",
        ),
        (f'func.func @main(%x: {HOST}, %y: {HOST} {{ktir.name = "arg0"}}) {{ return }}', "two arg"),
        ("module {" * 20_000, "nest more than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_model_is_refused(source, message):
    with pytest.raises(ktir.Error, match=message):
        ktir.compile(source)


def test_bad_calls_are_refused(program):
    resumed = ktir.compile(ktir.compile(torch.exp, rows()).ir("loops"))
    for args in [(), (rows(4),), (rows().float(),), ("text",), (rows(), rows())]:
        for callee in (program, resumed):
            with pytest.raises(ktir.Error):
                callee(*args)
    with pytest.raises(ktir.Error, match="stage must be one of"):
        program.ir("final")


def test_threads_share_a_program_and_compile_side_by_side():
    model, _ = mlp()
    inputs = [rows(4 + 4 * (seed % 2), seed) for seed in range(24)]
    shared, alone = ktir.compile(model), ktir.compile(model)
    with ThreadPoolExecutor(6) as pool:
        other = pool.submit(ktir.compile, torch.exp, rows())
        results = list(pool.map(shared, inputs))
    assert all(torch.equal(y, alone(x)) for x, y in zip(inputs, results, strict=True))
    assert torch.allclose(other.result()(rows()), rows().exp(), rtol=2e-3)


def test_threads_lose_no_update_to_state():
    ones = torch.ones(8, 64, dtype=torch.float16)
    program = ktir.compile(Counter(), ones)
    with ThreadPoolExecutor(6) as pool:
        totals = [int(total[0, 0]) for total in pool.map(program, [ones] * 30)]
    assert sorted(totals) == list(range(2, 62, 2))


def torch_state():
    return (
        torch.get_rng_state().tolist(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.compiler.is_compiling(),
        torch.backends.mkldnn.enabled,
        torch.backends.mha.get_fastpath_enabled(),
        np.geterr(),
    )


def test_compiling_leaves_torch_and_the_model_as_they_were():
    model, x = Mlp().train(), rows().float()
    weights, before = copy.deepcopy(model.state_dict()), torch_state()
    ktir.compile(model, x, dtype=torch.float16)(x)
    with pytest.raises(ktir.Error):
        ktir.compile(model, x[:, :3])
    assert torch_state() == before
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_planned_mlir_compiles_and_runs_without_torch(tmp_path):
    (tmp_path / "exp.mlir").write_text(ktir.compile(torch.exp, rows()).ir("graph"))
    script = f"""
import sys, numpy, ktir
from ktir.tools import opt
assert opt.main(["--list-passes"]) == 0
program = ktir.compile({str(tmp_path / "exp.mlir")!r})
assert (program(numpy.zeros((8, 64), "float16")) == 1).all() and str(program.report())
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_a_forward_may_be_replaced_by_its_program_but_a_trace_cannot_call_one():
    model, x = torch.nn.Linear(32, 8).half(), torch.ones(2, 32).half()
    expected, forward = model(x), model.forward
    model.forward = ktir.compile(model)
    with pytest.raises(ktir.UnsupportedError, match="calls a compiled program"):
        model(x)
    model.forward = ktir.compile(forward)
    for each in model, torch.compile(model, backend="eager"):
        torch.testing.assert_close(each(x), expected, atol=1e-2, rtol=0)
