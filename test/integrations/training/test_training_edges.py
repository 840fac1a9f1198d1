"""Training steps that float32 arithmetic, or a loss scale, could get wrong."""

import copy

import pytest
import torch
from torch import nn, randn

import ktir
from helpers.edges import agree


def squared(y):
    return (y - 1).abs().square().mean()


def step_of(model, loss, **options):
    return ktir.compile_training(
        model, torch.optim.SGD(model.parameters(), lr=0.1), loss, **options
    )


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float64])
def test_parameters_that_float32_cannot_hold_are_refused(dtype):
    with pytest.raises(ktir.Error, match=f"weight is {dtype}"):
        step_of(nn.Linear(8, 4, dtype=dtype), squared)


def test_a_gradient_for_a_tensor_outside_the_model_is_refused():
    scale = torch.ones((), requires_grad=True)
    with pytest.raises(ktir.Error, match="not the model's"):
        step_of(nn.Linear(8, 4), lambda y: squared(y * scale))(randn(4, 8))


@pytest.mark.parametrize(("factor", "offset"), [(1, 1e9), (1e8, 0)])
def test_a_large_loss_keeps_its_float16_gradients(factor, offset):
    def loss(y):
        return squared(y.float()) * factor + offset

    model, x = nn.Linear(8, 4), randn(16, 8)
    twin = copy.deepcopy(model)
    loss(twin(x)).backward()
    step_of(model, loss, dtype=torch.half)(x)
    agree(model.weight - twin.weight, -0.1 * twin.weight.grad)


@pytest.mark.slow
def test_a_frozen_weight_is_held_once_and_meta_plans_as_the_cpu_does():
    import peft

    from helpers.decoders import decoder

    figures = []
    for device in "cpu", "meta":
        model = decoder("llama", num_hidden_layers=2, head_dim=64, vocab_size=320)
        frozen = sum(each.nbytes for each in model.parameters())
        adapters = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
        model = peft.get_peft_model(model, adapters).to(device).train()
        optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.1)
        step = ktir.compile_training(model, optimizer, strict=True)
        ids = torch.arange(64, device=device).reshape(2, 32)
        step(input_ids=ids, labels=ids)
        report = step.report().to_dict()
        assert report["weight_bytes"] < 1.15 * frozen
        figures.append(report["time_us"])
    assert figures[0] == pytest.approx(figures[1], rel=0.02)
