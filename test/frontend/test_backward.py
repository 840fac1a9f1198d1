"""A program gives no gradients, so `backward` raises wherever PyTorch would need one from it."""

import copy

import pytest
import torch
from torch import nn

import ktir

X = torch.randn(4, 32, generator=torch.manual_seed(0)).half()


def programs(model):
    program = ktir.compile(model, (X,))
    return program, copy.deepcopy(program), ktir.compile(program.ir("graph"))


def test_a_path_from_an_input_raises_by_every_route():
    before = nn.Linear(32, 32).half()
    for program in programs(torch.tanh):
        h = before(X)
        with pytest.raises(ktir.UnsupportedError, match="gives no gradients"):
            torch.autograd.grad((h + program(h)).sum(), before.weight)
        assert not program(X).requires_grad


def test_a_path_from_a_weight_raises_unless_that_is_frozen():
    body, head = nn.Linear(32, 32).half(), nn.Linear(32, 1).half()
    program = ktir.compile(body)
    with pytest.raises(ktir.UnsupportedError, match="gives no gradients"):
        head(program(X)).sum().backward()
    with torch.no_grad():
        assert not program(X).requires_grad
    body.requires_grad_(False)
    head(program(X)).sum().backward()
    assert head.weight.grad.any()


def test_only_the_results_and_writes_that_have_a_gradient_in_pytorch_have_one():
    layer = nn.Linear(32, 32).half()

    def run(x, out, kept):
        y = layer(x)
        out.copy_(y)
        kept.append(y * 2)
        return y, y.detach() + 1, y > 0, x.type_as(y) * 2, torch.zeros_like(y) + x

    found = []
    for each in run, ktir.compile(run):
        results = each(X, out := torch.zeros_like(X), kept := [])
        found.append([x.requires_grad for x in (*results, out, *kept)])
    assert found[0] == found[1] == [True, False, False, False, False, True, True]
