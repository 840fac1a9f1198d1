"""The runtime for a card, against a mock of IBM's tools."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import ktir
from helpers import mock_torch_spyre
from helpers.small_models import mlp
from ktir.superdsc.emit import manifest


@pytest.fixture
def card(tmp_path_factory, monkeypatch):
    return mock_torch_spyre.install(tmp_path_factory.mktemp("tools"), monkeypatch)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    model, (x,) = mlp()
    ktir.compile(model, (x,)).export_superdsc(folder := tmp_path_factory.mktemp("export"))
    return folder, x


def test_it_gives_the_interpreters_bits_and_compiles_each_bundle_once(card, export):
    folder, x = export
    files, driver = set(folder.rglob("*")), ktir.superdsc.load(folder, "torch-spyre")
    for rows in (x, -x):
        assert np.array_equal(driver.run(rows), ktir.superdsc.run(folder, rows))
    assert [plan["unroll"] for plan in card.prepared] == [1] * len([*folder.glob("bundle_*")])
    assert set(folder.rglob("*")) == files


def test_a_long_bundle_is_compiled_rolled(card, tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "LONG_BUNDLE", 50)
    model, x = nn.RNN(64, 64).half(), torch.randn(60, 1, 64).half()
    ktir.compile(model, (x,), strict=True).export_superdsc(tmp_path)
    found = ktir.superdsc.run(tmp_path, x, runtime="torch-spyre")
    assert np.array_equal(found[0], ktir.superdsc.run(tmp_path, x)[0])
    assert {plan["unroll"] for plan in card.prepared} == {0, 1}


def test_it_names_all_that_is_missing(export, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(mock_torch_spyre.adapter, "find_spec", lambda name: None)
    with pytest.raises(ktir.Error, match="torch_spyre is not installed and dbo-opt is not on"):
        ktir.superdsc.run(*export, runtime="torch-spyre")
    with pytest.raises(ktir.Error, match="runtime must be 'interpreter' or 'torch-spyre'"):
        ktir.superdsc.run(*export, runtime="card")


@pytest.mark.parametrize("status", [0, 1])
def test_the_compilers_complaint_is_shown(status, export, tmp_path, monkeypatch):
    mock_torch_spyre.install(tmp_path, monkeypatch, f"#!/bin/sh\necho no luck >&2; exit {status}")
    with pytest.raises(ktir.Error, match=r"dbo-opt made no code of .*bundle_0.*no luck"):
        ktir.superdsc.load(export[0], "torch-spyre").run(export[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 4}, "export the model again"), ({"cards": 2}, "torchrun --nproc-per-node 2")],
)
def test_an_export_that_it_cannot_run_is_refused(change, message, card, tmp_path):
    ktir.compile(torch.neg, (torch.ones(2, 64),)).export_superdsc(tmp_path)
    file = tmp_path / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ktir.Error, match=message):
        ktir.superdsc.load(tmp_path, "torch-spyre")
