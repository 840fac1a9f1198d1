"""Wherever Ctrl-C falls, a call is whole or absent, and the next one goes on from there."""

import copy
import random
import sys
from contextlib import suppress
from inspect import CO_GENERATOR

import pytest
import torch
from torch import nn, optim

import ktir

X = torch.randn(8, 64, generator=torch.manual_seed(0))


def interrupted(call, at):
    """Raises KeyboardInterrupt at the `at`th line of ktir's, and counts the lines until then."""
    count = 0

    def on_line(frame, event, _):
        nonlocal count
        if event == "line" and (count := count + 1) == at:
            raise KeyboardInterrupt
        return on_line

    def on_call(frame, event, _):
        is_ours = frame.f_globals.get("__name__", "").startswith("ktir.")
        return on_line if is_ours and not frame.f_code.co_flags & CO_GENERATOR else None

    sys.settrace(on_call)
    try:
        with suppress(KeyboardInterrupt):
            call()
    finally:
        sys.settrace(None)
    return count


def training(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 1)).to(dtype)
    optimizer = optim.Adam(model.parameters(), 0.01)
    step = ktir.compile_training(model, optimizer, lambda y: (y.float() - 1).square().mean())
    return lambda: step(X.to(dtype)), lambda: [model.state_dict(), optimizer.state_dict()["state"]]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64)
        self.register_buffer("written", torch.zeros(8, 128))
        self.register_buffer("replaced", torch.zeros(8, 64))

    def forward(self, x, state):
        self.written.add_(self.up(x))
        self.replaced = self.replaced / 2 + self.down(self.written)
        state["sum"] = state["sum"] + self.replaced
        state["count"].add_(1)
        return self.replaced * 2


def writing(**options):
    torch.manual_seed(0)
    model, state = Stateful(), {"sum": torch.zeros(8, 64), "count": torch.zeros(64)}
    program = ktir.compile(model, **options)
    return torch.no_grad()(lambda: program(X, state)), lambda: [model.state_dict(), state]


CALLS = {
    "a step": lambda: training(torch.float32),
    "a step with masters": lambda: training(torch.float16),
    "a call": writing,
    "a call on two cards": lambda: writing(cards=2, tp_plan={"up": "colwise", "down": "rowwise"}),
}


def are_equal(first, second):
    if isinstance(first, torch.Tensor):
        return torch.equal(first, second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and are_equal([*first.values()], [*second.values()])
    return all(map(are_equal, first, second))


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_an_interrupted_call_is_whole_or_absent(name):
    (call, state), (twin_call, twin_state) = CALLS[name](), CALLS[name]()
    for _ in range(3):
        call(), twin_call()
    lines, _ = interrupted(call, 0), twin_call()
    # The writes are all at the end, so half of the interrupts fall there.
    draw, outcomes = random.Random(0), set()
    points = draw.sample(range(lines), 20) + draw.sample(range(lines * 4 // 5, lines), 20)
    for at in points:
        before = copy.deepcopy(twin_state())
        interrupted(call, at + 1)
        twin_call()
        outcomes.add(is_absent := are_equal(state(), before))
        if is_absent:
            call()
        assert are_equal(state(), twin_state()), f"at line {at} of {lines}"
        call(), twin_call()  # so that the card holds the state again
    assert outcomes == {True, False}


@pytest.mark.slow
def test_an_interrupted_clean_up_leaves_no_write_behind():
    def interrupt(frame, *_):
        if frame.f_code.co_qualname == "HostValues.end" and frame.f_back.f_code.co_name == "steps":
            raise KeyboardInterrupt

    call, state = training(torch.float32)
    sys.settrace(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        sys.settrace(None)
    call()
    assert state()[0]["1.num_batches_tracked"] == 1
