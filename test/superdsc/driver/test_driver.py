"""The driver shares weights and state among calls, and uploads only what has changed."""

import copy
import json
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import ktir
from helpers import models
from helpers.decoders import decoder, prompts
from helpers.oracle import error, reference
from helpers.small_models import mlp
from ktir.frontend.calling import trees
from ktir.superdsc.interpreter.runtime import Interpreter
from ktir.support.arrays import read_arrays, write_arrays


@pytest.fixture
def moved(monkeypatch):
    """Counts the bytes that are uploaded and downloaded, and the bundles that are compiled."""
    counts = Counter()

    def count(name, amount):
        method = getattr(Interpreter, name)

        def counted(self, first, *rest):
            counts[name] += amount(first)
            return method(self, first, *rest)

        monkeypatch.setattr(Interpreter, name, counted)

    count("upload", len), count("download", len), count("compile", lambda _: 1)
    return counts


def recorded(program):
    """Gives a list that gets the entry point, the flat arguments and the result of each call."""
    calls, run = [], program.run

    def noting(variant, args, kwargs, *rest, **options):
        arrays = [x.array().copy() for x in variant.signature.flatten(args, kwargs)]
        name = next(name for name, entry in program.entries.items() if entry.latest is variant)
        calls.append((name, arrays, run(variant, args, kwargs, *rest, **options)))
        return calls[-1][-1]

    program.run = noting
    return calls


def edit(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_a_second_run_uploads_only_its_input(tmp_path, moved):
    model, (x,) = mlp()
    ktir.compile(model, (x,)).export_superdsc(tmp_path)
    (first,) = ktir.superdsc.run(tmp_path, x)
    assert moved["upload"] > sum(each.nbytes for each in model.parameters())
    moved.clear()
    assert np.array_equal(ktir.superdsc.run(tmp_path, x)[0], first)
    assert moved == {"upload": x.nbytes, "download": first.nbytes}


def test_a_changed_file_is_seen(tmp_path):
    model, x = nn.Linear(64, 64, bias=False).half(), torch.ones(2, 64).half()
    (program := ktir.compile(model, (x,))).export_superdsc(tmp_path)
    (before,), file = ktir.superdsc.run(tmp_path, x), tmp_path / "weights.safetensors"
    write_arrays(file, {name: -weight for name, weight in read_arrays(file).items()})
    assert np.array_equal(ktir.superdsc.run(tmp_path, x)[0], -before)
    driver = ktir.superdsc.load(tmp_path)
    program.export_superdsc(tmp_path)
    with pytest.raises(ktir.Error, match="has changed since it was loaded"):
        driver.run(x)


def test_the_plans_addresses_are_not_used(tmp_path):
    model, (x,) = mlp()
    ktir.compile(model, (x,)).export_superdsc(tmp_path)
    before = ktir.superdsc.run(tmp_path, x)

    def put_all_at_zero(manifest):
        for launch in manifest["launches"]:
            launch["arguments"] = [0] * len(launch["arguments"])
        for step in manifest["steps"]:
            step["address"] = 0

    edit(tmp_path, put_all_at_zero)
    assert np.array_equal(ktir.superdsc.run(tmp_path, x), before)


@pytest.mark.parametrize(
    ("buffers", "message"),
    [([0, 0], "must be a list of different buffers"), ([0, 2], "not within a launch's buffer")],
)
def test_a_launch_has_its_own_buffers_and_stays_within_them(buffers, message, tmp_path):
    ktir.compile(torch.neg, (x := torch.ones(4, 64),), cores=1).export_superdsc(tmp_path)
    edit(tmp_path, lambda manifest: manifest["buffers"].append({"size": 128}))
    edit(tmp_path, lambda manifest: manifest["launches"][0].update(buffers=buffers))
    with pytest.raises(ktir.Error, match=message):
        ktir.superdsc.run(tmp_path, x)


class Tally(nn.Module):
    """The device adds to its rows. A call with one row also reads them all, on the host."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.full((8, 64), 1 + 2**-10).half())

    def forward(self, at, x):
        seen = self.rows.nextafter(x) if len(at) == 1 else x
        self.rows.index_copy_(0, at, x)
        return self.rows.sum(0), seen


@pytest.mark.filterwarnings("ignore::ktir.HostOpWarning")
def test_state_passes_between_the_card_and_the_host(tmp_path, moved):
    draw = torch.Generator().manual_seed(0)
    calls = [
        (torch.tensor(at), torch.randint(9, (len(at), 64), generator=draw).half())
        for at in ([1, 2], [2, 5], [0], [3, 1], [7])
    ]
    program = ktir.compile(model := Tally())
    program(*calls[0]), program(*calls[2])
    program.export_superdsc(tmp_path)
    driver = ktir.superdsc.load(tmp_path)
    for _ in range(2):
        eager = copy.deepcopy(model)
        for call in calls:
            (total, seen), expected = driver.run(*call), eager(*call)
            np.testing.assert_allclose(total, expected[0], rtol=4e-3)
            np.testing.assert_array_equal(seen, expected[1])  # unwritten rows keep their last bit
        driver.reset()
    for call in calls:
        (total, _), expected = ktir.superdsc.run(tmp_path, *call), copy.deepcopy(model)(*call)
        np.testing.assert_allclose(total, expected[0], rtol=4e-3)


def test_a_call_that_fails_midway_needs_a_reset(tmp_path, monkeypatch):
    call = torch.tensor([1, 2]), torch.full((2, 64), 5).half()
    ktir.compile(Tally(), call).export_superdsc(tmp_path)
    driver = ktir.superdsc.load(tmp_path)
    with pytest.raises(ktir.Error, match="index 8"):
        driver.run(call[0] + 6, call[1])
    before = driver.run(*call)[0]  # a bad argument is found before anything changes
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Interpreter, "download", lambda *_: 1 / 0)
        driver.run(call[0] + 3, call[1])
    with pytest.raises(ktir.Error, match=r"call reset\(\)"):
        driver.run(*call)
    driver.reset()
    assert np.array_equal(driver.run(*call)[0], before)


@pytest.mark.slow
@pytest.mark.parametrize("cards", [1, 2])
def test_a_generators_entry_points_share_weights_and_the_cache(cards, tmp_path, moved):
    model = decoder("llama", num_hidden_layers=2)
    generator = ktir.compile_generator(model, 128, cards=cards)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    other = prompts(9) | {"input_ids": prompts(9)["input_ids"].flip(1)}
    generator.generate(**other, **options)
    generator.program.export_superdsc(tmp_path)  # whose cache is that of the other prompt
    calls = recorded(generator.program)
    tokens = generator.generate(**prompts(9), **options)
    expected = reference(model, tokens).logits[:, 8:]
    driver, uploads = ktir.superdsc.load(tmp_path), []
    assert [name for name, *_ in calls] == ["prefill", "decode", "decode", "decode"]
    for position, (name, arrays, _) in enumerate(calls):
        moved.clear()
        (logits,) = driver.run(*arrays, entry=name)
        assert error(torch.tensor(logits)[:, -1], expected[:, position]) < 1e-2
        uploads.append(moved["upload"])
    assert uploads[1] < uploads[0] / 4 and uploads[2] == uploads[3] < uploads[0] / 20
    assert cards > 1 or moved["download"] < 2 * logits.nbytes + 128
    if cards > 1:
        edit(tmp_path, lambda manifest: manifest.update(shards={}))  # that of the decode step
        driver = ktir.superdsc.load(tmp_path)
        driver.run(*calls[0][1], entry="prefill")
        with pytest.raises(ktir.Error, match="divides it differently"):
            driver.run(*calls[1][1], entry="decode")


def test_a_training_step_learns_as_pytorch_does(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1)), torch.randn(16, 32)
    eager = copy.deepcopy(model)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=1e-2) for each in (model, eager)]
    loss = lambda y: (y - 1).square().mean()  # noqa: E731
    step, expected = ktir.compile_training(model, optimizers[0], loss), []
    step(x)
    step.export_superdsc(tmp_path)
    calls = recorded(step)
    for _ in range(6):
        step(x)
        optimizers[1].zero_grad()
        (value := loss(eager(x))).backward()
        optimizers[1].step()
        expected.append(value.item())
    driver = ktir.superdsc.load(tmp_path)
    found = [driver.run(*arrays)[0] for _, arrays, _ in calls[:5]]
    np.testing.assert_allclose(found, expected[1:], rtol=5e-3)
    assert found[-1] < found[0] / 2


@pytest.mark.models
@pytest.mark.parametrize("name", models.CHECKPOINTS)
def test_a_checkpoint(name, tmp_path):
    model, inputs = models.checkpoint(name)
    program = ktir.compile(model, kwargs=inputs, strict=True)
    program.export_superdsc(tmp_path)
    arrays = [x.array() for x in program.variant.signature.flatten((), inputs)]
    found = [torch.tensor(x) for x in ktir.superdsc.run(tmp_path, *arrays)]
    worst = error(found, trees.flatten(reference(model, **inputs))[0])
    print(name, f"{worst:.1e}")
    assert worst <= 2e-2
