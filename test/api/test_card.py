"""Separate programs on one `ktir.Card`."""

import json

import pytest
import torch
from torch import nn

import ktir

X = torch.randn(8, 256).half()
WEIGHT_BYTES = 2 * 256 * 256


def linear(device="cpu"):
    return nn.Linear(256, 256, bias=False, device=device).half().requires_grad_(False)


def test_a_card_reports_its_programs_together():
    card, models = ktir.Card(), [linear(), linear()]
    programs = [ktir.compile(model, X, card=card) for model in models]
    for program, model in zip(programs * 2, models * 2, strict=True):
        torch.testing.assert_close(program(X), model(X), atol=1e-2, rtol=0)
    whole, one = json.loads(json.dumps(card.report().to_dict())), programs[0].report().to_dict()
    assert whole["memory_bytes"] == one["memory_bytes"] + WEIGHT_BYTES
    assert whole["card_bytes"] == one["card_bytes"]
    assert whole["latency_us"] == pytest.approx(2 * one["latency_us"])
    assert whole["calls_per_s"] == pytest.approx(one["calls_per_s"] / 2)
    assert [each["name"] for each in whole["programs"]] == ["Linear", "Linear"]
    assert "Together they take" in str(card.report())


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_program_that_does_not_fit_is_refused_until_another_is_dropped(device):
    card, shared = ktir.Card(ktir.Target(ddr_bytes=3 * WEIGHT_BYTES // 2)), linear(device)
    programs = [ktir.compile(x, X, card=card) for x in (shared, nn.Sequential(shared, nn.ReLU()))]
    with pytest.raises(ktir.Error, match="does not fit beside the others"):
        ktir.compile(linear(device), X, card=card)
    assert len(card.report().programs) == 2
    programs.clear()
    ktir.compile(linear(device), X, card=card)


def test_a_program_sees_the_weights_that_a_step_on_its_card_trains():
    card, model = ktir.Card(), linear().requires_grad_()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    step = ktir.compile_training(model, optimizer, lambda y: y.square().mean(), card=card)
    program = ktir.compile(model, X, card=card)
    before = program(X)
    step(X)
    torch.testing.assert_close(program(X), model(X), atol=1e-2, rtol=0)
    assert (program(X) - before).abs().max() > 0.1
    assert len(card.report().programs) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"card": 0}, "card must be a ktir.Card"),
        ({"cards": 2, "tp_plan": {"0": "colwise"}}, "is one card"),
        ({"target": ktir.Target(ddr_bytes=1 << 20)}, "not its card's"),
    ],
)
def test_options_that_contradict_the_card_are_refused(options, message):
    with pytest.raises(ktir.Error, match=message):
        ktir.compile(nn.Sequential(linear()), X, **{"card": ktir.Card()} | options)
