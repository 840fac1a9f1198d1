import copy
import io
import re
import runpy
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from torch import nn, optim

import ktir
from helpers.decoders import decoder
from helpers.oracle import error
from helpers.training import Classifier, adamw, curve, eager


def mlp():
    model = Classifier(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 4))
    return model, lambda: {"x": (x := torch.randn(16, 32)), "labels": x[:, :4].argmax(1)}


def convolutional():
    layers = nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    model = Classifier(*layers, nn.Flatten(), nn.Linear(32, 3))
    return model, lambda: {"x": (x := torch.randn(8, 3, 8, 8)), "labels": x.mean((2, 3)).argmax(1)}


def bert():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    model = hf.BertForSequenceClassification(
        hf.BertConfig(vocab_size=20, num_hidden_layers=1, max_position_embeddings=8, **sizes)
    )
    return model, lambda: {"input_ids": (ids := torch.randint(20, (8, 8))), "labels": ids[:, 0] % 2}


def lora():
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(decoder("llama", num_hidden_layers=1).float(), config).train()
    return model, lambda: dict.fromkeys(("input_ids", "labels"), torch.randint(9, (2, 12)))


def built(case, steps):
    torch.manual_seed(0)
    model, batch = case()
    return model, [batch() for _ in range(steps)]


def halved(batches):
    return [batch | {"x": batch["x"].half()} for batch in batches]


@pytest.mark.slow
@pytest.mark.parametrize("case", [bert, lora, convolutional])
def test_it_follows_pytorch_and_copies_little(case):
    model, batches = built(case, 50)
    twin, step = copy.deepcopy(model), ktir.compile_training(model, adamw(model), strict=True)
    first = curve(step, batches[:1])
    with ktir.profile() as profile:
        ours = torch.cat([first, curve(step, batches[1:], 1)])
    theirs = curve(eager(twin, adamw(twin)), batches)
    assert (ours - theirs).abs().max() <= 0.02 * theirs[0] < theirs[:5].mean() - theirs[-5:].mean()
    figures = profile.to_dict()
    assert figures["compilations"] == 0 and figures["downloaded_bytes"] <= 49 * 4
    uploads = re.findall(r"ktir.upload (%\w+)\S* (?!resident)", step.ir("scratchpad", pretty=True))
    first_input = len(step.variant.arguments) - len(step.variant.inputs)
    assert all(int(name[4:]) >= first_input for name in uploads if name.startswith("%arg"))


@pytest.mark.parametrize(
    "make",
    [
        lambda ps: optim.SGD(ps, 0.1),
        lambda ps: optim.SGD(ps, 0.1, momentum=0.9, dampening=0.3, weight_decay=0.1),
        lambda ps: optim.SGD(ps, 0.1, momentum=0.9, nesterov=True, maximize=True),
        lambda ps: optim.Adam(ps, 0.01, weight_decay=0.1, amsgrad=True),
        lambda ps: optim.AdamW(
            [{"params": ps[:2], "lr": 0.02}, {"params": ps[2:], "weight_decay": 2}], eps=1e-3
        ),
    ],
)
@pytest.mark.filterwarnings("error:Detected call of")
def test_optimisers_with_a_scheduler_and_clipping(make):
    model, batches = built(mlp, 6)
    model.layers[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(3))
    models, states = (model, copy.deepcopy(model)), []
    for each, compile in zip(models, (ktir.compile_training, eager), strict=True):
        optimizer = make(list(each.parameters()))
        scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        curve(compile(each, optimizer, max_grad_norm=0.5), batches, scheduler=scheduler)
        states.append(optimizer.state_dict()["state"])
    torch.testing.assert_close(*states, atol=2e-3, rtol=1e-2)
    torch.testing.assert_close(*(each.state_dict() for each in models), atol=2e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_resuming_gives_the_same_curve(dtype):
    def start():
        model, batches = built(convolutional, 8)
        return model.to(dtype), adamw(model), [b | {"x": b["x"].to(dtype)} for b in batches]

    model, optimizer, batches = start()
    step = ktir.compile_training(model, optimizer, strict=True)
    curve(step, batches[:4])
    torch.save((optimizer.state_dict(), model.state_dict()), file := io.BytesIO())
    expected = curve(step, batches[4:], 4)
    model, optimizer, _ = start()
    for each, state in zip(
        (optimizer, model), torch.load(io.BytesIO(file.getvalue())), strict=True
    ):
        each.load_state_dict(state)
    assert torch.equal(curve(ktir.compile_training(model, optimizer), batches[4:], 4), expected)


@pytest.mark.parametrize(
    "read",
    [
        lambda model, weight: weight + 0,
        lambda model, weight: torch.from_numpy(weight.data.numpy()),
        lambda model, weight: copy.deepcopy(model).layers[0].weight,
        lambda model, weight: ktir.compile(lambda: model.layers[0].weight.neg())().neg(),
    ],
)
def test_every_way_to_read_shows_the_newest_values(read):
    model, batches = built(mlp, 4)
    twin, weight = copy.deepcopy(model), model.layers[0].weight
    steps = [
        f(m, optim.SGD(m.parameters(), 0.5))
        for f, m in ((ktir.compile_training, model), (eager, twin))
    ]
    for part in batches[:2], batches[2:]:
        for step in steps:
            curve(step, part)
        assert error(read(model, weight).detach(), twin.layers[0].weight.detach()) <= 1e-2
        for each in model, twin:
            nn.init.zeros_(each.layers[2].bias)


def test_float16_keeps_small_updates_and_survives_overflow():
    model, batches = built(mlp, 20)
    twin = copy.deepcopy(model.half()).float()
    before = twin.layers[0].weight.detach().clone()
    optimizer = optim.SGD(model.parameters(), 1e-5)
    step = ktir.compile_training(model, optimizer, lambda loss: (loss - loss.detach()) * 300)
    curve(step, halved(batches))
    curve(eager(twin, optim.SGD(twin.parameters(), 3e-3)), batches)
    master = optimizer.state[model.layers[0].weight]["master"]
    assert error(master - before, twin.layers[0].weight.detach() - before) <= 1e-2
    kept = master.clone()
    with pytest.raises(ktir.Error, match="not finite"):
        step(**halved(batches)[0] | {"x": torch.full((16, 32), torch.nan).half()})
    assert torch.equal(master, kept)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_buffers_and_what_the_loss_reads(dtype):
    class Averaging(nn.BatchNorm1d):
        def forward(self, x):
            self.seen = self.seen / 2 + x.mean()
            return super().forward(x).square().mean()

    model, x, factor = Averaging(8), torch.arange(32.0).reshape(4, 8), [torch.tensor(1.0)]
    model.register_buffer("seen", torch.zeros(()))
    twin = copy.deepcopy(model)
    losses = [lambda y, m=m: y + factor[0] * m.bias.exp().sum() for m in (model, twin)]
    step = ktir.compile_training(model, optim.SGD(model.parameters(), 0.1), losses[0], dtype=dtype)
    for _ in range(3):
        step(x), eager(lambda: losses[1](twin(x)), optim.SGD(twin.parameters(), 0.1))()
        factor[0] = factor[0] + 1
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=2e-3, rtol=2e-3)
    bias = model.bias[:2]
    with pytest.raises(ktir.UnsupportedError, match="bias is read by another way"):
        ktir.compile_training(model, adamw(model), lambda y: y + bias.sum())(x)


def test_a_report_on_meta():
    with torch.device("meta"):
        model, batch = mlp()
        step = ktir.compile_training(model, adamw(model), strict=True)
        assert step(**batch()).is_meta
    assert step.report().to_dict()["state_bytes"] >= 3 * 4 * sum(
        p.numel() for p in model.parameters()
    )


def test_refusals():
    model, (batch,) = built(mlp, 1)
    with pytest.raises(ktir.UnsupportedError, match="SGD, Adam and AdamW, not RMSprop"):
        ktir.compile_training(model, optim.RMSprop(model.parameters()))
    with pytest.raises(ktir.Error, match="not the model's"):
        ktir.compile_training(model, adamw(mlp()[0]))
    with pytest.raises(ktir.Error, match=r"one number, not shape \[16, 4\]"):
        ktir.compile_training(model.layers, adamw(model))(batch["x"])


@pytest.mark.models
def test_the_example():
    ours, theirs = runpy.run_path(Path(__file__).parents[3] / "examples/fine_tune.py")["main"]()
    assert abs(ours - theirs) <= 0.02 and theirs > 0.9
