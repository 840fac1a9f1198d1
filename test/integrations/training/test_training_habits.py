"""What real training code does besides a plain forward pass. A step follows PyTorch, or refuses."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint

import ktir
from helpers.decoders import decoder
from ktir.errors import HostOpWarning

X = torch.randn(4, 6, 16, generator=torch.manual_seed(0))


class Model(nn.Module):
    def __init__(self, run, layer=lambda: nn.Linear(16, 16)):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.layer, self.last = run, layer(), nn.Linear(16, 1)
        self.register_buffer("a", torch.zeros(16))
        self.register_buffer("b", torch.ones(16))

    def forward(self, x):
        return (self.last(self.run(self, x)) - 1).square().mean()


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.clamp(-0.01, 0.01))


def hooked(model, x):
    (y := model.layer(x)).register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return y


def with_a_hook_on_its_weight():
    layer = nn.Linear(16, 16)
    layer.weight.register_hook(lambda grad: grad.sign() / 4)
    return layer


def swapped(model, x):
    model.a, model.b = model.b, model.a
    return model.layer(x) + model.a


def constrained(model, x):
    model.layer.weight.data.clamp_(-0.1, 0.1)
    return model.layer(x)


def averaged(model, x):
    model.a.data.add_(x.mean((0, 1)))
    return model.layer(x)


def checkpointed(**options):
    def run(model, x):
        return checkpoint(lambda y: F.dropout(y.tanh()), model.layer(x), **options)

    return run


HABITS = {
    "a custom gradient": [lambda m, x: Clipped.apply(m.layer(x))],
    "a hook": [hooked],
    "a hook on a weight": [lambda m, x: m.layer(x), with_a_hook_on_its_weight],
    "swapped buffers": [swapped],
    "a constrained weight": [constrained],
    "a write to .data": [averaged],
    "Python's generator": [lambda m, x: m.layer(x) * random.choice([1, -1])],
    "NumPy's generator": [lambda m, x: m.layer(x) + torch.from_numpy(np.random.rand(16)).float()],
    "transposed dropout": [lambda m, x: F.dropout(m.layer(x).transpose(0, 1)).transpose(0, 1)],
    "channel dropout": [lambda m, x: F.dropout1d(m.layer(x))],
    "checkpoints": [checkpointed(use_reentrant=False)],
    "reentrant checkpoints": [checkpointed(use_reentrant=True)],
    "lstm": [lambda m, x: m.layer(x[:2])[0], lambda: nn.LSTM(16, 16)],
    "gru": [lambda m, x: m.layer(x[:2])[0], lambda: nn.GRU(16, 16)],
}


def seed(number):
    for each in torch.manual_seed, random.seed, np.random.seed:
        each(number)


def assert_follows_pytorch(make, batch, loss=lambda model: None, **options):
    model, twin = make(), make()
    step = ktir.compile_training(model, optim.SGD(model.parameters(), 0.1), loss(model), **options)
    optimizer, penalty = optim.SGD(twin.parameters(), 0.1), loss(twin) or (lambda x: x)
    for number in range(3):
        seed(number)
        ours = step(**batch)
        seed(number)
        optimizer.zero_grad()
        (theirs := penalty(getattr(result := twin(**batch), "loss", result))).backward()
        optimizer.step()
        torch.testing.assert_close(ours, theirs.detach(), atol=0, rtol=5e-3)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", HABITS)
def test_habits(name):
    assert_follows_pytorch(lambda: Model(*HABITS[name]), {"x": X}, strict=True)


def test_noise_is_drawn_on_the_host_as_pytorch_draws_it():
    def noisy(model, x):
        return (y := model.layer(x).transpose(0, 1)) + torch.rand_like(y)

    with pytest.warns(HostOpWarning, match="no random numbers"):
        assert_follows_pytorch(lambda: Model(noisy), {"x": X})


def test_a_loss_that_holds_parameters_of_its_own():
    def loss(model):
        weights = [model.layer.weight, model.last.weight]
        return lambda y: y + sum(each.square().sum() for each in weights)

    assert_follows_pytorch(lambda: Model(lambda m, x: m.layer(x)), {"x": X}, loss)


@pytest.mark.slow
def test_experts():
    batch = dict.fromkeys(("input_ids", "labels"), torch.arange(2, 6)[None])
    assert_follows_pytorch(lambda: decoder("mixtral", num_hidden_layers=1).float(), batch)


def assigned(model, x):
    model.a.data = model.a + 1
    return model.layer(x)


def counted(model, x):
    model.count += 1
    return model.layer(x) * model.count


@pytest.mark.parametrize(
    ("run", "count", "message"),
    [
        (assigned, None, "an assignment to .data"),
        (counted, 0, "changes count at each step"),
        (counted, torch.zeros(()), "writes to .*count, which is no buffer"),
    ],
)
def test_state_that_a_step_cannot_keep_is_refused(run, count, message):
    model = Model(run)
    model.count = copy.copy(count)
    with pytest.raises(ktir.UnsupportedError, match=message):
        ktir.compile_training(model, optim.SGD(model.parameters(), 0.1))(X)
    assert model.count == count


def test_parameters_that_a_step_cannot_train_are_refused():
    model = Model(lambda m, x: m.layer(x), lambda: nn.LazyLinear(16))
    with pytest.raises(ktir.Error, match=r"layer\.weight has no shape yet"):
        ktir.compile_training(model, optim.SGD(model.parameters(), 0.1))
    model(X)
    model.last.bias.register_post_accumulate_grad_hook(print)
    with pytest.raises(ktir.UnsupportedError, match="post-accumulate hook"):
        ktir.compile_training(model, optim.SGD(model.parameters(), 0.1))(X)


def test_views_and_dictionaries_from_before_a_step_stay_the_models_own():
    models = [Model(lambda m, x: m.layer(x)) for _ in range(2)]
    optimizers = [optim.Adam(each.parameters(), 0.1) for each in models]
    step = ktir.compile_training(models[0], optimizers[0])
    weights, states = [each.state_dict() for each in models], []
    for _ in range(3):
        step(X)
        optimizers[1].zero_grad(), models[1](X).backward(), optimizers[1].step()
        states = states or [each.state_dict()["state"] for each in optimizers]
        for each in weights:
            each["layer.weight"].numpy()[3] = 0
    torch.testing.assert_close(*weights, atol=5e-3, rtol=0)
    torch.testing.assert_close(*states, atol=5e-3, rtol=0)
    assert type(models[0].last.bias) is nn.Parameter
    assert torch.equal(torch.jit.script(models[0].last).bias, weights[0]["last.bias"])


@pytest.mark.parametrize(
    "read",
    [
        lambda y, beta: y * beta.item(),
        lambda y, beta: y * float(beta * 2),
        lambda y, beta: y * beta.tolist(),
        lambda y, beta: y * beta,
    ],
)
def test_a_value_that_python_reads_is_followed(read):
    model, beta = Model(lambda m, x: m.layer(x)), torch.tensor(1.0)
    step = ktir.compile_training(model, optim.SGD(model.parameters(), 0), lambda y: read(y, beta))
    for _ in range(2):
        torch.testing.assert_close(step(X), read(model(X), beta).detach(), atol=0, rtol=5e-3)
        beta.data *= 3


def test_an_outlier_does_not_lower_the_loss_scale_of_the_next_step():
    model, gain = nn.Linear(64, 1, bias=False).half(), torch.tensor(1e4)
    nn.init.zeros_(model.weight)
    optimizer, x = optim.SGD(model.parameters(), 0.0), torch.ones(64, 64).half()
    step = ktir.compile_training(model, optimizer, lambda y: (y.float() * gain).mean())
    step(x * 3e3)
    gain.fill_(1e-3)
    optimizer.param_groups[0]["lr"] = 1.0
    step(x)
    torch.testing.assert_close(model.weight, torch.full_like(model.weight, -1e-3))


def test_code_that_a_step_would_skip_is_refused():
    model = Model(lambda m, x: m.layer(x))
    optimizer = optim.SGD(model.parameters(), 0.1)
    optim.lr_scheduler.StepLR(optimizer, 1)
    step, plain = ktir.compile_training(model, optimizer), optimizer.step
    with register_optimizer_step_post_hook(print), pytest.raises(ktir.Error, match="global"):
        step(X)
    with pytest.raises(ktir.Error, match="batch requires a gradient"):
        step(X.clone().requires_grad_())
    optimizer.step = functools.wraps(plain)(lambda: plain())
    with pytest.raises(ktir.Error, match="cannot be replaced"):
        step(X)


def test_a_small_change_to_a_16_bit_parameter_reaches_its_master():
    model = Model(lambda m, x: m.layer(x)).bfloat16()
    step = ktir.compile_training(model, optim.SGD(model.parameters(), 0.0))
    step(X.bfloat16())
    expected = model.layer.weight.detach().mul_(0.99).clone()
    step(X.bfloat16())
    assert torch.equal(model.layer.weight, expected)
