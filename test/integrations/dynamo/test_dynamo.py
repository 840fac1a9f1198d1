"""`torch.compile(model, backend="ktir")`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ktir
from helpers.oracle import error
from helpers.sharing import assert_same_memory
from helpers.stateful import X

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


def _piece_written(x, piece):
    whole = x * 2
    part = whole.chunk(3, -1)[piece]
    torch._dynamo.graph_break()
    part = part.t()
    torch._dynamo.graph_break()
    part *= 3
    return whole, part, whole + 1


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_after_a_graph_break_reaches_what_shares_its_memory(dynamic):
    compiled = torch.compile(_piece_written, backend="ktir", options=STRICT, dynamic=dynamic)
    for x, piece in (X, 1), (X, 2), (X.repeat(2, 2), 1):
        assert_same_memory(compiled(x, piece), _piece_written(x, piece))


def test_a_graph_is_not_reused_for_a_view_that_begins_elsewhere():
    def step(whole, part):
        part.neg_()
        return whole + 1

    compiled = torch.compile(step, backend="ktir", options=STRICT, dynamic=False)
    for start in 2, 4:
        ours, theirs = X.clone(), X.clone()
        found = compiled(ours, ours[:, start : start + 2]), ours
        assert_same_memory(found, (step(theirs, theirs[:, start : start + 2]), theirs))


@pytest.mark.parametrize("strides", [(6, 2), (1, 6), (2, 3), (1, 1), (0, 5)])
def test_as_strided(strides):
    def view(x):
        return (x * 2).as_strided((3, 3), strides, 1) + 1

    x = X.t().contiguous().t()
    assert torch.equal(torch.compile(view, backend="ktir")(x), view(x))


def test_results_and_gradients_keep_their_strides_in_training():
    def step(x):
        y = x.t() * 2
        torch._dynamo.graph_break()
        y.contiguous().mul_(3)  # a copy
        y[1].mul_(2)
        return y, y[2:]

    found = []
    for run in torch.compile(step, backend="ktir", options=STRICT), step:
        x = X.clone().requires_grad_()
        y, rows = run(x)
        rows.mul_(2)
        found.append([y, rows, *torch.autograd.grad(y.sum(), x)])
    assert_same_memory(*found)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("other", [slice(0, 1), slice(1, 3)], ids=["apart", "overlapping"])
def test_a_view_of_an_input_that_is_written(dynamic, other):
    def step(x, y):
        x.add_(1)
        return x[x.shape[0] // 2 :].t(), y + 1

    found = []
    for run in torch.compile(step, backend="ktir", dynamic=dynamic), step:
        whole = X.clone()
        found.append([whole, *run(whole[1:, 1:5], whole[other])])
    assert_same_memory(*found)
