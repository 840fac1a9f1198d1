import json
import os
import pty
import re
import subprocess
import sys
from importlib.metadata import PackageNotFoundError
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import ktir
from helpers import small_models
from helpers.reference import reference_path
from helpers.small_models import mlp, rows
from ktir.frontend import sources
from ktir.support.arrays import converted, read_arrays, write_arrays
from ktir.tools import cli

MODELS = small_models.__file__
MLP = f"{MODELS}:mlp"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `ktir` in an empty folder, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = cli.main(arguments)
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_every_kind_of_model_gives_the_same_bits(command, suffix):
    model, _ = mlp()
    x = rows(4, seed=1)
    write_arrays(f"x{suffix}", {"x": x.numpy()})
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    assert command("compile", MLP, "-i", f"x{suffix}", "-o", "saved")[0] == 0
    Path("spmd.mlir").write_text(command("compile", "saved", "--print-ir", "spmd")[1])
    weights = {name: weight.numpy() for name, weight in model.state_dict().items()}
    write_arrays(f"all{suffix}", {"x": x.numpy(), **weights})
    expected = ktir.compile(model, x)(x.numpy())
    for source, inputs in [(MLP, "x"), ("model.pt2", "x"), ("saved", "x"), ("spmd.mlir", "all")]:
        status, out, err = command("run", source, "-i", inputs + suffix, "-o", f"y{suffix}")
        assert (status, err) == (0, "") and "[4, 64]" in out
        assert np.array_equal(read_arrays(f"y{suffix}")["output"], expected)


LOOKUP = """
import torch

class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.arange(512).reshape(8, 64).half())

    def forward(self, ids, x):
        return self.table.gather(0, ids[:, None].expand(-1, 64)) + x

def bare():
    return Lookup()

def model():
    return Lookup(), (torch.arange(2), torch.ones(2, 64).half())
"""


def test_float64_and_int32_suit_every_kind_of_model(command):
    Path("lookup.py").write_text(LOOKUP)
    example = sources.from_factory("lookup.py", "model")
    torch.export.save(torch.export.export(example.model, example.args), "lookup.pt2")
    Path("lookup.pt2").rename("LOOKUP.PT2")
    command("compile", "lookup.py:model", "-o", "saved")
    Path("GRAPH.MLIR").write_text(command("compile", "saved", "--print-ir", "graph")[1])
    ids, x, table = np.array([5, 1], np.int32), np.full((2, 64), 0.5), np.arange(512).reshape(8, 64)
    np.savez("named.npz", x=x.astype(">f8"), ids=ids)
    np.savez("placed.npz", ids, x)
    np.savez("all.npz", x=x, ids=ids, table=table)
    models = ("lookup.py:model", "lookup.py:bare", "LOOKUP.PT2", "saved")
    for source, inputs in [
        *product(models, ("named.npz", "placed.npz")),
        ("GRAPH.MLIR", "all.npz"),
    ]:
        assert command("run", source, "-i", inputs, "-o", "Y.NPZ")[0] == 0, source
        found = read_arrays("Y.NPZ")["output"]
        assert found.dtype == np.float16 and np.array_equal(found, table[ids] + x), source


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([2**31], "int32"), ([-1], "uint64"), ([0.5], "int64"), ([2], "bool"), ([2049], "float16")],
)
def test_a_conversion_never_changes_an_integer(values, dtype):
    with pytest.raises(ktir.Error, match=f"cannot hold its value {values[0]}"):
        converted(np.array(values), np.dtype(dtype), "x")


def test_arguments_and_results_may_have_any_structure(command):
    Path("nested.py").write_text("""
import dataclasses, types, torch
Out = dataclasses.make_dataclass("Out", ["y", "more"])
def forward(batch):
    x = batch["x"]
    return Out(x * 2, [types.SimpleNamespace(z=x + 1), None])
def model(): return forward, ({"x": torch.ones(4, 64).half()},)
def clash(): return (lambda x: {"a.b": x * 2, "a": {"b": x + 1}}), torch.ones(4, 64).half()
""")
    np.savez("in.npz", **{"batch.x": np.full((4, 64), 3.0)})
    command("compile", "nested.py:model", "-o", "saved")
    for source in ("nested.py:model", "saved"):
        assert command("run", source, "-i", "in.npz", "-o", "out.npz")[0] == 0
        assert {k: v.mean() for k, v in read_arrays("out.npz").items()} == {"y": 6, "more.0.z": 4}
    assert "both be named a.b" in command("run", "nested.py:clash")[2]


def test_a_float32_model_is_told_how_to_become_float16(command):
    assert "--dtype float16" in command("compile", MLP, "--dtype", "float32")[1]
    assert "--dtype float16" not in command("compile", MLP)[1]


def test_a_json_file_may_have_any_case(command):
    command("compile", MLP, "--superdsc", "bundles")
    Path("bundles/bundle_0/sdsc_0.json").rename("OP.JSON")
    assert ktir.superdsc.verify("OP.JSON") == [Path("OP.JSON")]


def test_compile_exports_with_the_given_options(command):
    flags = ["--superdsc", "bundles", "--ktir", "kernels", "--cores", "2", "--no-lx-planning"]
    status, out, _ = command("compile", MLP, *flags, "--json")
    fields = json.loads(out)
    assert (status, fields["cores"], fields["lx_peak_bytes"]) == (0, 2, 0)
    assert ktir.superdsc.verify("bundles") and list(Path("kernels").glob("*.mlir"))


def test_report_writes_a_page_unless_it_serves_a_script(command):
    assert json.loads(command("report", MLP, "--json")[1])["ops"] and not os.listdir()
    status, out, _ = command("report", MLP)
    assert status == 0 and "Modelled time" in out and os.listdir() == ["report.html"]


def test_verify_has_a_status_for_wrong_numbers(command):
    status, out, _ = command("verify", MLP)
    assert status == 0 and "no fault" in out and "within the threshold" in out
    status, out, _ = command("verify", f"{MODELS}:overflowing", "--json")
    assert (status, json.loads(out)["ok"], json.loads(out)["first_module"]) == (3, False, "1")


def test_verify_reports_a_fault_in_edited_ir(command):
    text = ktir.compile(torch.exp, rows()).ir("loops", pretty=False)
    Path("idle.mlir").write_text("\n".join(x for x in text.split("\n") if "ktir.launch" not in x))
    np.savez("x.npz", rows().numpy())
    status, out, _ = command("verify", "idle.mlir", "-i", "x.npz")
    assert status == 3 and "The checker found a fault" in out


def test_an_upstream_kernel_is_run_and_compared(command):
    kernel = reference_path("ktir/kernels/stick_scale_shift.mlir")
    vectors = read_arrays(kernel.with_suffix(".npz"))
    for side in ("in", "out"):
        chosen = {k.removeprefix(f"{side}_"): v for k, v in vectors.items() if k.startswith(side)}
        write_arrays(f"{side}.npz", chosen)
    assert command("verify", str(kernel), "-i", "in.npz", "--expect", "out.npz")[0] == 0
    assert command("verify", str(kernel), "-i", "in.npz", "--expect", "in.npz")[0] == 3
    write_arrays("wide.npz", {k: v.astype(np.float64) for k, v in read_arrays("in.npz").items()})
    assert command("verify", str(kernel), "-i", "wide.npz", "--expect", "out.npz")[0] == 0


@pytest.mark.slow
def test_a_hugging_face_folder_is_verified_and_planned_from_its_config(command):
    import transformers

    config = transformers.BertConfig(
        vocab_size=99,
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=64,
    )
    transformers.BertModel(config).save_pretrained("bert")
    status, out, _ = command("verify", "bert", "--seq", "8", "--batch", "2", "--json")
    assert status == 0 and json.loads(out)["modules"]
    weights = read_arrays("bert/model.safetensors")
    write_arrays("bert/model.safetensors", {k: v for k, v in weights.items() if "pooler" not in k})
    assert "warning: bert lacks 2 weights, such as pooler" in command("compile", "bert")[2]
    Path("bert/model.safetensors").unlink()
    assert json.loads(command("report", "bert", "--meta", "--json")[1])["macs"] > 0
    assert "only 512 positions" in command("report", "bert", "--meta", "--seq", "513")[2]
    assert re.search("cannot load bert.*no weights.*--meta", command("report", "bert")[2])


def test_a_host_op_is_one_line_of_warning(command):
    status, _, err = command("compile", f"{MODELS}:gamma")
    assert status == 0 and err.startswith("ktir: warning:") and err.count("\n") == 1
    status, _, err = command("compile", f"{MODELS}:gamma", "--strict")
    assert status == 1 and "aten.lgamma" in err


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "required: COMMAND"),
        (["run", MLP, "--turbo"], 2, "unrecognized arguments: --turbo"),
        (["run", MLP, "--planner", "best"], 2, "invalid choice"),
        (["run", MLP, "--seq", "0"], 2, "positive whole number"),
        (["run", MLP, "--splits", "{"], 2, "expected JSON"),
        (["verify", MLP, "--threshold", "nan"], 2, "not negative"),
        (["run", MLP, "--cores", "33"], 1, "between 1 and 32"),
        (["run", MLP, "--meta"], 1, "only to Hugging Face"),
        (["run", MLP, "--passes", "unknown"], 1, "no plugin defines"),
        (["run", MLP, "-o", "y.txt"], 1, "must end in .npz"),
        (["run", MLP, "-i", "missing.npz"], 1, "cannot read missing.npz"),
        (["run", MLP, "-i", "junk.npz"], 1, "cannot read junk.npz"),
        (["run", MLP, "-i", "junk.safetensors"], 1, "cannot read junk.safetensors"),
        (["run", MLP, "-i", "pickled.npz"], 1, "cannot read pickled.npz"),
        (["run", MLP, "-i", "misnamed.npz"], 1, "do not fit the model"),
        (["run", "missing.mlir"], 1, "no such file"),
        (["run", "openai/whisper-tiny"], 1, "write hf:openai/whisper-tiny"),
        (["run", MLP, "-i", "huge.npz"], 1, "float16, which cannot hold its value 1000000.0"),
        (["run", "missing.py:model"], 1, "no such file"),
        (["run", f"{MODELS}:absent"], 1, "no function named 'absent'"),
        (["run", f"{MODELS}:rows"], 1, "must return a model"),
        (["run", f"{MODELS}:Mlp"], 1, "no example arguments"),
        (["run", "junk.py:model"], 1, "raised NameError"),
        (["run", "junk.py"], 1, "FILE.py:FACTORY"),
        (["run", "junk.pt2"], 1, "cannot read junk.pt2"),
        (["run", "junk.mlir"], 1, "junk.mlir:1:1"),
        (["run", "."], 1, "cannot tell what . is"),
        (["compile", MLP, "-o", "junk.py"], 1, "it is a file"),
        (["compile", MLP, "--print-ir", "last"], 1, "stage must be one of"),
    ],
)
def test_bad_input_gets_one_line(command, arguments, status, message):
    for suffix in ("npz", "safetensors", "py", "pt2", "mlir"):
        Path(f"junk.{suffix}").write_text("junk")
    np.savez("pickled.npz", x=np.array([{}]))
    np.savez("huge.npz", x=np.full((8, 64), 1e6))
    np.savez("misnamed.npz", y=rows().numpy())
    found, out, err = command(*arguments)
    assert (found, out) == (status, "")
    assert message in err and err.count("\n") == 1 and "KTIR_TRACEBACK" not in err


def test_an_interrupt_is_silent(command):
    Path("slow.py").write_text("def model(): raise KeyboardInterrupt")
    assert command("run", "slow.py:model") == (130, "", "")


def test_a_saved_program_says_which_inputs_it_needs(command):
    command("compile", MLP, "-o", "saved")
    np.savez("short.npz", x=rows(4).numpy())
    assert "needs --inputs with x (float16[8, 64])" in command("run", "saved")[2]
    assert "x must be float16[8, 64], but is" in command("run", "saved", "-i", "short.npz")[2]
    assert "already compiled" in command("run", "saved", "--cores", "2")[2]


def test_an_error_is_json_too(command, monkeypatch):
    monkeypatch.setenv("SENCORES", "lots")
    status, out, _ = command("compile", MLP, "--json")
    assert status == 1 and "SENCORES" in json.loads(out)["message"]


def test_progress_shows_on_a_terminal(tmp_path):
    (tmp_path / "exp.mlir").write_text(ktir.compile(torch.exp, rows()).ir("graph"))
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "ktir.tools.cli", "compile", "exp.mlir", "--json"]
    environment = os.environ | {"TERM": "xterm"}
    out = subprocess.check_output(arguments, cwd=tmp_path, stderr=theirs, env=environment)
    os.set_blocking(ours, False)
    assert json.loads(out)["ok"] and b"Compiling to stage" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)


@pytest.mark.models
def test_real_checkpoints(command):
    status, out, err = command("verify", "hf:sentence-transformers/all-MiniLM-L6-v2", "--json")
    assert (status, json.loads(out)["first_module"]) == (0, None), err
    status, out, err = command("report", "hf:HuggingFaceTB/SmolLM2-135M-Instruct", "--meta")
    assert status == 0 and "lm_head" in out and "lm_head" in Path("report.html").read_text(), err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_target_is_read_from_a_file(command, encoding, monkeypatch):
    monkeypatch.setenv("SENCORES", "4")
    fields = {"launch_gap_ns": 7000, "calibration": {"trip_ns": 1e6}}
    Path("card.json").write_text(json.dumps(fields), encoding)
    report = json.loads(command("compile", MLP, "--target", "card.json", "--json")[1])
    assert (report["gap_us"], report["cores"]) == (7 * report["launches"], 4)
    assert report["time_us"] > 1000


@pytest.mark.parametrize(
    "text", ["", "[]", '{"gap": 1}', '{"launch_gap_ns": -1}', '{"calibration": {"overlap": "4"}}']
)
def test_a_wrong_target_is_named(command, text):
    Path("card.json").write_text(text)
    status, _, err = command("compile", MLP, "--target", "card.json")
    assert status == 1 and "cannot read the target card.json: " in err


@pytest.mark.parametrize("found", [PackageNotFoundError(), "0.1.0"])
def test_serve_gives_the_steps_to_install_vllm(command, monkeypatch, found):
    monkeypatch.setattr("ktir.integrations.vllm.install.version", Mock(side_effect=[found]))
    status, _, errors = command("serve", "some/model", "--cards", "2", "--port", "8001")
    assert status == 1 and "make vllm" in errors and "-m ktir.integrations.vllm.install" in errors
