"""How good whole plans are, on the meta device. Modelled figures do not depend on this machine."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import ktir
from helpers import workloads
from helpers.traffic import exported_traffic
from helpers.workloads import Function, meta


def report(model, args, **options):
    return ktir.compile(model, args, strict=True, **options).report().to_dict()


@pytest.mark.parametrize("planner", ["baseline", "joint"])
def test_softmax_moves_only_its_input_and_output(planner):
    plan = report(Function(lambda x: x.softmax(-1)), (meta(512, 1024),), planner=planner)
    assert plan["ddr_bytes"] == plan["min_ddr_bytes"] == 2 * 512 * 1024 * 2


@pytest.mark.parametrize(
    ("build", "most_traffic", "most_time"),
    [
        (workloads.softmax, 1.01, 1.65),
        (workloads.long_chain, 1.01, 8.7),
        (workloads.attention, 1.55, 4.0),
        (partial(workloads.granite_layers, 512, layers=2), 1.27, 1.65),
        (partial(workloads.granite_layers, 1, layers=2), 1.01, 1.17),
    ],
    ids=["softmax", "chain", "attention", "prefill", "decode"],
)
def test_plans_are_near_the_floor(build, most_traffic, most_time, tmp_path):
    program = ktir.compile(*build(), strict=True)
    plan = program.report().to_dict()
    assert 1 <= plan["ddr_bytes"] / plan["min_ddr_bytes"] <= most_traffic
    assert 1 <= plan["time_us"] / plan["floor_us"] <= most_time
    program.export_superdsc(tmp_path)
    assert exported_traffic(tmp_path) == plan["ddr_bytes"]


@pytest.mark.slow
def test_scores_stay_in_lx_inside_a_whole_layer():
    scores_bytes = 32 * 2048 * 2048 * 2
    plan = report(*workloads.granite_layers(2048, layers=1))
    assert max(op["ddr_bytes"] for op in plan["ops"]) < scores_bytes


@pytest.mark.parametrize("planner", ["baseline", "joint"])
@pytest.mark.parametrize(
    ("build", "cores"),
    [(workloads.prime_linear, 32), (workloads.huge_product, 32), (workloads.long_sum, 1)],
    ids=["prime", "product", "sum"],
)
def test_tensors_past_the_span_limit_give_legal_bundles(build, cores, planner, tmp_path):
    ktir.compile(*build(), cores=cores, planner=planner).export_superdsc(tmp_path)
    assert ktir.superdsc.verify(tmp_path)


def test_a_model_over_the_cards_memory_hears_both_sizes():
    layers = (torch.nn.Linear(2**16, 2**16, bias=False, device="meta") for _ in range(16))
    with pytest.raises(ktir.Error, match=r"needs 137,4\d\d,\d+,\d+ bytes.* has 103,079,215,104"):
        ktir.compile(torch.nn.Sequential(*layers).half(), (meta(1, 2**16),))


def test_more_layers_need_no_more_bundles(tmp_path):
    def bundles(layers):
        ktir.compile(*workloads.granite_layers(128, layers)).export_superdsc(tmp_path)
        launches = json.loads((tmp_path / "manifest.json").read_text())["launches"]
        return len({launch["bundle"] for launch in launches})

    assert bundles(7) == bundles(4)


PRINT_PLANS = """
import torch, ktir
from helpers import workloads

layer = torch.nn.TransformerEncoderLayer(96, 3, 160, device="meta").half().eval()
for options in ({"quantize": "int8"}, {"planner": "baseline"}):
    print(ktir.compile(layer, (workloads.meta(37, 2, 96),), **options).ir("loops"))
print(ktir.compile(*workloads.attention()).ir("loops"))
"""


@pytest.mark.slow
def test_plans_are_the_same_bytes_under_any_hash_seed():
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", PRINT_PLANS],
            cwd=Path(workloads.__file__).parents[1],
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in ("1", "2")
    )
    assert b"ktir.launch" in first
    assert first.splitlines() == second.splitlines()


@pytest.mark.parametrize("rows", [3, 17, 100])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.sum(0) + y.amax(0),
        lambda x, y: (x * y).mean(-1),
        lambda x, y: x.T.contiguous() * 2 + y.T,
        lambda x, y: torch.cat([x, y], 1).exp(),
    ],
)
def test_a_short_program_is_never_slower_than_under_the_baseline(function, rows):
    model, args = Function(function), (meta(rows, 4096), meta(rows, 4096))
    assert report(model, args)["time_us"] <= report(model, args, planner="baseline")["time_us"]
