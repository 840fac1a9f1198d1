"""`ktir diff`."""

import json

import pytest
import torch

import ktir
from helpers import models, small_models
from helpers.small_models import mlp
from ktir.tools.cli import main


@pytest.fixture
def diff(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status, out = main(["diff", *arguments]), capsys.readouterr().out
        return status, json.loads(out) if "--json" in arguments else out

    return run


@pytest.mark.parametrize("stage", [None, "graph", "scratchpad"])
def test_a_change_is_put_down_to_its_module(diff, tmp_path, stage):
    narrow = {"quantize": "int8", "quantize_exclude": ["up"]}
    programs = ktir.compile(*mlp()), ktir.compile(*mlp(), **narrow)
    for name, program in zip(("a.mlir", "b.mlir"), programs, strict=True):
        if stage:
            (tmp_path / name).write_text(program.ir(stage, locations=True))
        else:
            program.save(name)
    status, found = diff("a.mlir", "b.mlir", "--json")
    (entry,) = found["entries"]
    a, b = (program.report().to_dict()["time_us"] for program in programs)
    assert (status, entry["a"]["time_us"], entry["b"]["time_us"]) == (0, a, b)
    assert sum(module["delta_us"] for module in entry["modules"]) == pytest.approx(b - a)
    first = entry["modules"][0]
    assert first["module"] == "down" and any("batchmatmulint8" in op for op in first["added"])
    assert any(op.startswith("batchmatmul ") for op in first["removed"])
    assert " down " in diff("a.mlir", "b.mlir")[1]
    assert "No module's ops differ" in diff("b.mlir", "b.mlir")[1]


def test_ir_without_paths_is_compared_as_a_whole(diff, tmp_path, capsys):
    for name, flags in ("bare.mlir", []), ("whole.mlir", ["--mlir-print-debuginfo"]):
        main(["compile", f"{small_models.__file__}:mlp", "--print-ir", "spmd", *flags])
        (tmp_path / name).write_text(capsys.readouterr().out)
    (entry,) = diff("bare.mlir", "whole.mlir", "--json")[1]["entries"]
    assert [(x["module"], x["delta_us"]) for x in entry["modules"]] == [("", 0)]
    assert "no module paths" in entry["notes"][0]
    assert not diff("whole.mlir", "whole.mlir", "--json")[1]["entries"][0]["notes"]


@pytest.mark.slow
@torch.no_grad()
def test_entry_points_are_paired_by_name_and_layers_share_a_row(diff):
    model, inputs = models.tiny("llama")
    for name, cores, tokens in ("a", 2, 2), ("b", 1, 1):
        generator = ktir.compile_generator(model, 64, cores=cores)
        generator.generate(inputs["input_ids"][:1, :4], max_new_tokens=tokens)
        generator.program.save(name)
    found = diff("a", "b", "--json")[1]
    assert ([x["name"] for x in found["entries"]], found["unmatched"]) == (["prefill"], ["decode"])
    assert "layers.*.mlp" in diff("a", "b")[1]


def test_unlike_modules_of_a_sequence_have_their_own_rows(diff):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Sigmoid()).half()
    for name, cores in ("a", 1), ("b", 2):
        ktir.compile(model, (torch.ones(4, 64).half(),), cores=cores).save(name)
    rows = {line.split()[0]: line for line in diff("a", "b")[1].splitlines() if line.strip()}
    assert "*" not in rows and {"0", "1"} <= rows.keys()


def test_other_files_are_refused(diff, tmp_path):
    (tmp_path / "notes.txt").write_text("")
    assert "is not a saved program" in diff("notes.txt", "notes.txt", "--json")[1]["message"]
    assert "no such file" in diff("absent", "absent", "--json")[1]["message"]
