import json

import pytest
import torch
from torch import nn

import ktir
from ktir.cost import MODEL_ERROR
from support.small_models import mlp, rows, sorter


def report_of(model, *args, **options):
    return ktir.compile(model, args, **options).report().to_dict()


def ones(*shape):
    return torch.ones(shape, dtype=torch.float16)


def test_softmax_moves_only_its_input_and_output():
    report = report_of(lambda x: x.softmax(-1), ones(512, 1024), planner="baseline")
    assert report["min_ddr_bytes"] == 2 * 512 * 1024 * 2 == report["ddr_bytes"]
    assert report["floor_us"] == pytest.approx(report["min_ddr_bytes"] / 150e3)
    assert report["time_us"] == pytest.approx(sum(op["time_us"] for op in report["ops"]))
    assert report["time_us"] >= report["floor_us"]
    assert 0 < report["lx_peak_bytes"] <= report["lx_bytes"]
    assert json.loads(json.dumps(report)) == report


def test_the_minimum_and_the_floor_ignore_padding_and_repeats():
    report = report_of(
        lambda a, b, unused: (a * a) @ b, ones(500, 999), ones(999, 700), ones(9), cores=1
    )
    assert report["min_ddr_bytes"] == 2 * (500 * 999 + 999 * 700 + 500 * 700) < report["ddr_bytes"]
    assert report["floor_us"] == pytest.approx(500 * 999 * 700 / 1140e3)


def test_a_table_counts_by_the_rows_that_are_gathered():
    report = report_of(nn.Embedding(1000, 128).half(), torch.arange(10))
    assert report["min_ddr_bytes"] == 10 * 4 + 2 * (10 * 128 * 2)


def test_narrowed_float32_is_marked():
    x = rows(64).float()
    report = ktir.compile(lambda x: (x + 1) @ x, x).report()
    assert [op.opfunc for op in report.ops if op.narrowed] == ["batchmatmul"]
    assert "rounded to DL16" in str(report)
    assert not any(
        op["narrowed"] for op in report_of(torch.mm, x.half(), x.half(), numerics="dl16")["ops"]
    )


def test_a_restickify_has_a_cause():
    report = report_of(lambda x: x.exp() + x.exp().T, rows(64))
    [cause] = [op["cause"] for op in report["ops"] if op["opfunc"] == "ReStickifyOpHBM"]
    assert "add needs 64x64 with sticks along dim" in cause


def test_host_ops_are_listed():
    with pytest.warns(ktir.HostOpWarning):
        report = ktir.compile(*sorter()).report()
    [name] = report.to_dict()["host_ops"]
    assert "sort" in name and name in str(report)


def test_the_text_says_how_far_to_trust_it():
    text = str(ktir.compile(*mlp()).report())
    assert "modelled, not measured" in text and "small_models.py" in text
    assert all(f"{name} {error:.0%}" in text for name, error in MODEL_ERROR.items())


def test_names_are_neither_markup_nor_terminal_codes():
    model = nn.Sequential()
    model.add_module("[/bold]\x1b[2J", nn.Tanh())
    assert r"([/bold]\x1b[2J)" in str(ktir.compile(model, rows()).report())
