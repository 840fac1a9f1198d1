"""Whole models: the export is valid, runs from its files alone, and moves what the report says."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

import ktir
import ktir.superdsc
from helpers import models, small_models
from helpers.schemas import check_export
from helpers.traffic import exported_traffic
from ktir.superdsc.emit import SCHEMAS


def compiled(model, inputs):
    """The program, its arguments in order, and the first result in float32."""
    program = ktir.compile(model, (), inputs, strict=True)
    wide = {name: x.float() if x.is_floating_point() else x for name, x in inputs.items()}
    with torch.no_grad():
        expected = copy.deepcopy(model).float()(**wide)[0].numpy()
    return program, list(inputs.values()), expected


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def error(ours, reference):
    return np.abs(np.float32(ours) - reference).max() / np.abs(reference).max()


@pytest.fixture(
    scope="module", params=["bert", "resnet", pytest.param("minilm", marks=pytest.mark.models)]
)
def model(request):
    if request.param == "minilm":
        return compiled(*models.checkpoint("minilm", padding=28))
    return compiled(*models.tiny(request.param))


def test_runs_from_its_files_and_moves_what_the_report_says(model, tmp_path):
    program, arguments, expected = model
    program.export_superdsc(tmp_path)
    assert error(ktir.superdsc.run(tmp_path, *arguments)[0], expected) <= 2e-2
    assert exported_traffic(tmp_path) == program.report().to_dict()["ddr_bytes"]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_file_meets_the_schemas(model, schema, tmp_path):
    model[0].export_superdsc(tmp_path, schema)
    judged, files = check_export(tmp_path), len(ktir.superdsc.verify(tmp_path))
    assert judged == files if schema == "lean" else judged > 0


def test_host_ops_are_exported_as_text(tmp_path):
    module, (x,) = small_models.gamma()
    with pytest.warns(match="lgamma"):
        ktir.compile(module, (x,)).export_superdsc(tmp_path)
    assert "lgamma" in (tmp_path / manifest(tmp_path)["host"]).read_text()
    assert error(ktir.superdsc.run(tmp_path, x)[0], module(x.float()).numpy()) < 5e-3


def test_an_input_that_the_model_writes_is_copied_back(tmp_path):
    def write_row(cache, row):
        cache[3:4] = row
        return cache * 2

    cache, row = torch.zeros(8, 64).half(), torch.arange(64).half()[None]
    ktir.compile(write_row, (cache, row)).export_superdsc(tmp_path)
    expected = cache.clone()
    doubled = write_row(expected, row)
    np.testing.assert_array_equal(ktir.superdsc.run(tmp_path, cache, row)[0], doubled)
    np.testing.assert_array_equal(cache, expected)


def test_bfloat16_weights_survive_the_file(tmp_path):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 70).bfloat16(), small_models.rows().bfloat16()
    ktir.compile(layer, (x,)).export_superdsc(tmp_path)
    expected = layer.float()(x.float()).detach().numpy()
    assert error(ktir.superdsc.run(tmp_path, x)[0], expected) < 1e-2


def test_a_model_without_weights_takes_them_as_arguments(tmp_path):
    layer, x = nn.Linear(64, 64, bias=False, device="meta").half(), small_models.rows()
    ktir.compile(layer, (x.to("meta"),)).export_superdsc(tmp_path)
    assert (manifest(tmp_path)["weights"], manifest(tmp_path)["parameters"]) == (None, ["weight"])
    assert error(ktir.superdsc.run(tmp_path, x, torch.eye(64).half())[0], x.float().numpy()) < 2e-3


def test_an_unknown_schema_is_refused(tmp_path):
    with pytest.raises(ktir.Error, match="schema must be one of"):
        ktir.compile(*small_models.mlp()).export_superdsc(tmp_path, "modern")
