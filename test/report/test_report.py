import json

import pytest
import torch
from torch import nn

import ktir
from helpers.precision import matmul_precision
from helpers.small_models import gamma, mlp, rows
from ktir.cost import MODEL_ERROR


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


@matmul_precision("high")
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
        report = ktir.compile(*gamma()).report()
    [name] = report.to_dict()["host_ops"]
    assert "lgamma" in name and name in str(report)


def test_the_text_says_how_far_to_trust_it():
    text = str(ktir.compile(*mlp()).report())
    assert "modelled, not measured" in text and "small_models.py" in text
    assert all(f"{name} {error:.0%}" in text for name, error in MODEL_ERROR.items())


def test_names_are_neither_markup_nor_terminal_codes():
    model = nn.Sequential()
    model.add_module("[/bold]\x1b[2J", nn.Tanh())
    assert r"([/bold]\x1b[2J)" in str(ktir.compile(model, rows()).report())


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(128, 64, bias=False).half()
        self.register_buffer("history", ones(16, 64))

    def forward(self, x):
        self.history[3:5] = self.linear(x)
        return self.history.sum(0)


def test_memory_and_copies(tmp_path):
    target = ktir.Target(pcie_bytes_per_ns=0.5, pcie_latency_ns=2000)
    ktir.compile(Accumulator(), ones(2, 128), target=target).save(tmp_path / "saved")
    report = ktir.load(tmp_path / "saved").report().to_dict()
    assert (report["weight_bytes"], report["state_bytes"]) == (128 * 64 * 2, 16 * 64 * 2)
    assert 0 < report["memory_bytes"] - report["weight_bytes"] - report["state_bytes"] < 4096
    assert (report["copies"], report["copy_bytes"]) == (3, 2 * (2 * 128 + 2 * 64 + 64))
    assert report["copy_us"] == pytest.approx(3 * 2 + report["copy_bytes"] / 500)
    assert report["latency_us"] == pytest.approx(report["time_us"] + report["copy_us"])
    assert report["calls_per_s"] == pytest.approx(1e6 / report["copy_us"])
    assert report["launches"] == report["kernels"] and report["left_out"] is None


class HalfOnTheHost(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Linear(256, 256, False), nn.Linear(256, 768, False).double()

    def forward(self, x):
        return self.narrow(x), x.double() @ (2 * self.wide.weight).T


@pytest.mark.filterwarnings("ignore::ktir.HostOpWarning")
def test_what_host_ops_hold_heads_the_report_and_has_to_fit():
    report = ktir.compile(HalfOnTheHost(), torch.ones(4, 256)).report()
    figures = report.to_dict()
    assert (figures["host_weight_bytes"], figures["host_macs"]) == (256 * 768 * 8, 4 * 256 * 768)
    assert (figures["host_weight_share"], figures["host_macs_share"]) == (6 / 7, 3 / 4)
    assert "85.7% of the model's weights and 75.0%" in str(report).splitlines()[0]
    assert figures["memory_bytes"] < 2**20
    with pytest.raises(ktir.Error, match=r"1,572,864 for the weights of host ops.*1,048,576"):
        ktir.compile(HalfOnTheHost(), torch.ones(4, 256), target=ktir.Target(ddr_bytes=2**20))


@pytest.mark.filterwarnings("ignore::ktir.HostOpWarning")
def test_gaps_stand_beside_the_time_and_count_in_the_latency():
    x, target = torch.ones(8, 64).half(), ktir.Target(launch_gap_ns=250_000)
    plain, gapped = (
        ktir.compile(lambda x: (x + 1).lgamma() * 2, (x,), target=each).report().to_dict()
        for each in (None, target)
    )
    assert (plain["gap_us"], gapped["launches"], gapped["gap_us"]) == (0, 2, 500)
    assert gapped["time_us"] == plain["time_us"]
    assert gapped["latency_us"] == pytest.approx(plain["latency_us"] + 500)
