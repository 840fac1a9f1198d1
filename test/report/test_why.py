"""Each op's `why`: its cause, and a next best choice whose cost is real."""

import re

import pytest
import torch
from torch import nn

import ktir
from helpers import models
from ktir.report import why


def linear(rows=512, **options):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4096, 4096, bias=False)).half()
        program = ktir.compile(model, (torch.empty(rows, 4096).half(),), **options)
    return next(op for op in program.report().to_dict()["ops"] if op["macs"])


def offered(op):
    split, time = re.search(r"next best split, (.*), would take ([\d,.]+) us", op["why"]).groups()
    counts = {role: int(count) for role, count in re.findall(r"(\w)=(\d+)", split)}
    return counts, float(time.replace(",", ""))


@pytest.mark.parametrize(("rows", "splits"), [(1, None), (512, {"0": {"m": 4, "n": 8}})])
def test_the_next_best_split_takes_what_is_said_when_it_is_pinned(rows, splits):
    chosen = linear(rows, lx_planning=False, splits=splits)
    counts, time = offered(chosen)
    pinned = linear(rows, lx_planning=False, splits={"0": counts})
    assert pinned["splits"] != chosen["splits"]
    assert pinned["time_us"] == pytest.approx(time, abs=0.05)
    assert pinned["time_us"] >= chosen["time_us"]


def test_a_matmul_says_when_its_inputs_have_traded_places():
    assert "m and n have traded places" in linear(512, lx_planning=False)["why"]


def test_a_bad_pin_is_named_beside_a_quicker_split():
    op = linear(splits={"0": {"m": 2}})
    assert "each core has 4,294,967,296 multiply-adds" in op["why"]
    assert "splits= pins its split; it uses 2 of 32 cores" in op["why"]
    assert offered(op)[1] < op["time_us"] / 8


def test_a_step_is_bound_by_its_weight():
    assert "reads operand 1 (32.0 MiB), which stays on the card between calls" in linear(1)["why"]


def whys(function, *shape, **options):
    x = torch.empty(shape, dtype=torch.half, device="meta")
    return [op.why for op in ktir.compile(function, (x,), **options).report().ops]


def test_what_keeps_a_tensor_out_of_lx_is_named():
    def chain(x):
        return x.exp().neg().abs()

    first, middle, _ = whys(chain, 512, 1024, lx_planning=False)
    assert "must be in LPDDR5 for the host" in first and "lx_planning is off" in middle
    small = {"planner": "baseline", "target": ktir.Target(lx_bytes=1024)}
    assert "would take 32.0 KiB of a core's 1.0 KiB of LX" in whys(chain, 512, 1024, **small)[1]


def test_what_leaves_cores_idle_is_named():
    (text,) = whys(torch.exp, 64)
    assert "1 of 32 cores, as it has only 1 stick" in text
    assert text.endswith("no other split is legal")


def test_explanations_are_worked_out_only_when_read():
    model, inputs = models.tiny("llama")
    why.explain.cache_clear()
    report = ktir.compile(model, (), inputs | {"use_cache": False}).report()
    assert report.totals()["time_us"] and not why.explain.cache_info().misses
    ops = report.to_dict()["ops"]
    assert all(
        re.fullmatch("bound by .*, since .*; .*(next best|no other).*", x["why"]) for x in ops
    )
    assert why.explain.cache_info().misses < 0.7 * len(ops)
