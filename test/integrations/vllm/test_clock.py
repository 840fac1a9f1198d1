"""`ktir size --rate`, which runs vLLM's scheduler on a virtual clock."""

import json
import logging

import pytest
import torch
import transformers as hf
from vllm import SamplingParams

import ktir
from helpers.browser import Document, drawn, in_browser
from helpers.decoders import decoder
from ktir.report.report import BUSY
from ktir.tools import cli

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "vocab_size": 99}
CONFIG = hf.LlamaConfig(**SMALL, num_hidden_layers=1)
LOAD = {"batch": 2, "prompt": 20, "output": 4, "requests": 100}
SLIDING = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}


def trace_of(folder, *requests):
    lines = ["time,prompt,output", *(",".join(map(str, each)) for each in requests)]
    (path := folder / "trace.csv").write_text("\n".join(lines))
    return path


@pytest.mark.parametrize(
    ("name", "cards", "changes"),
    [
        ("llama", 2, {"num_hidden_layers": 4}),
        ("qwen2", 1, SLIDING),
        ("granitemoehybrid", 1, {}),
        ("gemma2", 1, {}),
    ],
)
def test_the_clock_gives_the_time_of_the_same_requests_really_run(
    start, tmp_path, name, cards, changes
):
    model, target = decoder(name, **changes), ktir.Target(launch_gap_ns=5000)
    requests = (70, 3), (9, 6), (30, 2)
    trace = trace_of(tmp_path, *((0, *each) for each in requests))
    (row,) = ktir.size(model.config, cards, 2, 100, trace=trace, target=target).rows
    options = {"cards": cards, "target": target}
    llm = start(model, options, max_model_len=100, max_num_seqs=2)
    ids = [torch.randint(2, 300, (n,), generator=torch.manual_seed(n)) for n, _ in requests]
    wanted = [SamplingParams(max_tokens=count, ignore_eos=True) for _, count in requests]
    with ktir.profile() as profile:
        llm.generate([{"prompt_token_ids": each.tolist()} for each in ids], wanted, use_tqdm=False)
    assert row["busy_ms"] == pytest.approx(sum(map(profile.to_dict().get, BUSY)) / 1000, rel=1e-9)
    held = profile.programs[0].cards[0].resident_bytes
    assert row["weight_bytes"] + row["state_bytes"] == pytest.approx(held, rel=0.01)


def test_a_model_that_overflows_float16_is_sized_as_it_is_served():
    config = decoder("gemma2", num_hidden_layers=1).config
    load = {"rate": 1, "prompt": 5, "output": 1, "requests": 1}
    wide, narrow = (ktir.size(config, 1, dtype=x, **load) for x in (None, "bfloat16"))
    assert "--dtype bfloat16" in str(wide) and narrow.rows[0]["format"] == "bfloat16"
    assert wide.rows[0]["state_bytes"] >= narrow.rows[0]["state_bytes"]
    assert wide.rows[0]["batch"] == 8
    assert "float16" in ktir.size(config, 1, dtype="float16", **load).rows[0]["reason"]


def test_the_pool_takes_the_room_that_the_planned_weights_leave(start):
    """The weights would not fit in float16, and heads of 16 take four times their bytes."""
    model = decoder("llama", num_hidden_layers=1, intermediate_size=8192)
    options = {"quantize": "int8", "target": ktir.Target(ddr_bytes=6_000_000)}
    load = {"rate": 1, "prompt": 5, "output": 1, "requests": 1}
    (row,) = ktir.size(model.config, 1, 8, 2048, **options, **load).rows
    assert row["weight_bytes"] + row["state_bytes"] == pytest.approx(0.92 * 6e6, rel=0.02)
    config = start(model, options).llm_engine.vllm_config
    page_bytes = 64 * 2 * 2 * 64 * 2
    assert config.cache_config.num_gpu_blocks == pytest.approx(
        row["state_bytes"] / page_bytes, abs=2
    )


def test_a_row_does_not_depend_on_the_rest_of_the_sweep():
    """The pool fills the cards, so each number of them has a pool of its own."""
    config = decoder("llama", num_hidden_layers=1).config
    load = {"rate": (1, 2), "prompt": 5, "output": 1, "requests": 1}
    sizing = ktir.size(config, (1, 2), 8, 2048, target=ktir.Target(ddr_bytes=6_000_000), **load)
    held = [(row["fits"], row["state_bytes"]) for row in sizing.rows]
    assert held[:2] == held[2:] and all(fits for fits, _ in held)


@pytest.fixture(scope="module")
def lone():
    """A row for requests that never meet."""
    return ktir.size(CONFIG, 1, rate=0.001, **LOAD).rows[0]


@pytest.fixture(scope="module")
def sizing(lone):
    return ktir.size(CONFIG, 1, rate=[x * lone["max_rate"] for x in (0.1, 0.7, 2)], **LOAD)


def test_a_lone_request_takes_the_time_of_its_steps(lone):
    (steps,) = ktir.size(CONFIG, 1, 1, 20).rows
    for name in "first", "next":
        for percentile in "p50", "p99":
            wanted = pytest.approx(steps[f"{name}_token_ms"], rel=1e-4)
            assert lone[f"{name}_token_{percentile}_ms"] == wanted
    assert lone["tokens_per_s"] == pytest.approx(4 * 0.001, rel=0.05)
    assert lone["joules_per_token"] == pytest.approx(75 / lone["tokens_per_s"])


def test_requests_queue_under_load(sizing):
    light, heavy, over = sizing.rows
    assert [row["sustained"] for row in sizing.rows] == [True, True, False]
    assert light["first_token_p99_ms"] < heavy["first_token_p99_ms"] < over["first_token_p50_ms"]
    assert over["tokens_per_s"] == pytest.approx(4 * over["max_rate"], rel=0.05)
    assert [each["total_cards"] for each in sizing.to_dict()["fewest_cards"]] == [1, 1, None]
    assert "cannot be sustained" in str(sizing)


def test_it_names_the_fewest_replicas_and_the_systems_that_hold_them(lone):
    rate, limit = 12 * lone["max_rate"], 2.5 * lone["first_token_p99_ms"]
    sizing = ktir.size(CONFIG, 1, rate=rate, first_token_ms=limit, **LOAD)
    (row,), (fewest,) = sizing.rows, sizing.to_dict()["fewest_cards"]
    assert row["sustained"] and row["first_token_p99_ms"] <= limit
    assert fewest["total_cards"] == row["replicas"]
    assert fewest["systems"] == {"IBM Z": row["replicas"] <= 48, "Power": False}
    (fewer,) = ktir.size(CONFIG, 1, rate=rate / (row["replicas"] - 1), **LOAD).rows
    assert fewer["first_token_p99_ms"] > limit
    hasty = ktir.size(CONFIG, 1, rate=rate, next_token_ms=lone["next_token_p50_ms"] / 2, **LOAD)
    assert hasty.to_dict()["fewest_cards"][0]["cards"] is None


def test_replicas_take_the_requests_of_a_trace_in_turn(lone, tmp_path):
    trace = trace_of(tmp_path, *[(second, 20, 4) for second in (0, 10) for _ in range(3)])
    limit = 1.01 * lone["first_token_p99_ms"]
    (row,) = ktir.size(CONFIG, 1, 2, trace=trace, first_token_ms=limit).rows
    assert (row["rate"], row["replicas"]) == (0.5, 3)
    assert row["busy_ms"] == pytest.approx(6 * lone["busy_ms"] / LOAD["requests"])
    assert row["tokens_per_s"] == pytest.approx(6 * 4 / 10, rel=0.01)


def test_what_cannot_be_served_has_a_reason():
    target = ktir.Target(ddr_bytes=100_000)
    (one,) = ktir.size(CONFIG, 1, rate=1, target=target, **LOAD).rows
    assert (one["fits"], one["sustained"], one["reason"]) == (False, False, "memory")
    (long,) = ktir.size(CONFIG, 1, rate=1, prompt=3000).rows
    assert not long["fits"] and "max_model_len" in long["reason"]


@in_browser
def test_the_page_plots_latency_against_load(sizing, tmp_path):
    sizing.write_html(page := tmp_path / "size.html", title="<script>alert(1)</script>")
    document = Document(drawn(page.as_uri(), tmp_path))
    counts = {
        tag: document.tags.count(tag) for tag in ("svg", "polyline", "circle", "tr", "script")
    }
    assert counts == {"svg": 2, "polyline": 2, "circle": 6, "tr": 4, "script": 0}
    assert "<script>alert(1)" in document.text and "requests a second" in document.text


def test_it_keeps_vllm_quiet_but_a_later_engine_logs(start, monkeypatch):
    monkeypatch.delenv("VLLM_LOGGING_LEVEL", raising=False)
    ktir.size(CONFIG, cards=1, rate=1, **LOAD)
    assert not logging.getLogger("vllm").isEnabledFor(logging.ERROR)
    start(decoder("llama", num_hidden_layers=1), {}, max_model_len=64)
    assert logging.getLogger("vllm").isEnabledFor(logging.INFO)


def test_the_command(tmp_path, capsys):
    CONFIG.save_pretrained(tmp_path)
    flags = "--rate 0.5,2 --prompt 20 --output 1 --requests 5 --cards 1 --batch 2 --json"
    assert cli.main(["size", str(tmp_path), *flags.split(), "--cache-dtype=fp8"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(x["rate"], x["cards"], x["replicas"]) for x in rows] == [(0.5, 1, 1), (2, 1, 1)]
    assert all(x["first_token_p99_ms"] > 0 and x["next_token_p99_ms"] is None for x in rows)
