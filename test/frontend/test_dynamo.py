"""`torch.compile(model, backend="ktir")`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ktir
from support.oracle import error

STRICT = {"strict": True, "cores": 4}


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def test_an_mlp_trains_on_the_simulator(monkeypatch):
    runs, call = [], ktir.Program.__call__
    monkeypatch.setattr(ktir.Program, "__call__", lambda p, *x: runs.append(p) or call(p, *x))
    ours = nn.Sequential(
        nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 16), nn.GELU(), nn.Linear(16, 1)
    )
    theirs, x = copy.deepcopy(ours), torch.randn(32, 8)

    def train(model):
        optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(30):
            optimiser.zero_grad()
            losses.append(F.mse_loss(model(x), x[:, :1] - x[:, 1:2]))
            losses[-1].backward()
            optimiser.step()
        return torch.stack(losses)

    losses = train(torch.compile(ours, backend="ktir", options=STRICT))
    assert (len(runs), len(set(runs))) == (60, 2)
    assert losses[-1] < losses[0] / 10
    assert error(losses, train(theirs)) < 2e-2


def test_gradients_of_attention_and_a_norm():
    def block(q, k):
        attended = F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
        return (F.layer_norm(attended, (8,)) * q).sum()

    inputs = (
        torch.randn(1, 4, 5, 8, requires_grad=True),
        torch.randn(1, 2, 5, 8, requires_grad=True),
    )
    compiled = torch.compile(block, backend="ktir", options=STRICT)
    ours, theirs = (torch.autograd.grad(f(*inputs), inputs) for f in (compiled, block))
    assert error(ours, theirs) < 2e-2


def test_branches_mutation_and_changing_shapes():
    def step(x):
        x.mul_(2)
        return x.t().flatten() if x.sum() > 0 else -x

    compiled = torch.compile(step, backend="ktir", options=STRICT)
    for x in (torch.rand(3, 4), -torch.rand(5, 4), torch.rand(6, 4)):
        ours, theirs = x.clone(), x.clone()
        assert error((compiled(ours), ours), (step(theirs), theirs)) == 0


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match=r"unknown option 'core'; the options are .*cores"):
        torch.compile(lambda x: -x, backend="ktir", options={"core": 2})(torch.ones(2))
