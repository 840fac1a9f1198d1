"""A generator's program and a training step are saved, loaded and exported like any other."""

import copy
import json
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import ktir
from helpers.decoders import decoder, prompts
from helpers.runs import noted_runs

OPTIMISERS = {
    "adamw": partial(torch.optim.AdamW, lr=1e-2, betas=(0.8, 0.9)),
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
}


def squares(y):
    return y.square().mean()


@pytest.mark.parametrize(("kind", "taken"), [("adamw", 2), ("sgd", 0), ("sgd", 2)])
def test_a_loaded_step_goes_on_as_the_optimiser_would(kind, taken, tmp_path):
    torch.manual_seed(0)
    model, batches = nn.Linear(32, 32), [torch.randn(8, 32), torch.randn(4, 32)]
    eager = copy.deepcopy(model)
    step = ktir.compile_training(
        model, OPTIMISERS[kind](model.parameters()), squares, args=batches[0]
    )
    optimizer = OPTIMISERS[kind](eager.parameters())

    def assert_steps_alike(step, x):
        optimizer.zero_grad()
        (loss := squares(eager(x))).backward()
        optimizer.step()
        torch.testing.assert_close(step(x), loss.detach(), rtol=1e-3, atol=0)

    for x in batches[:taken]:
        assert_steps_alike(step, x)
    step.save(tmp_path)
    before, step = model.weight.clone(), ktir.load(tmp_path)
    for x in batches[: taken or 1] * 2:
        assert_steps_alike(step, x)
    step = copy.deepcopy(step)
    assert_steps_alike(step, batches[0])
    assert_steps_alike(step, batches[0])
    assert torch.equal(model.weight, before)
    with pytest.raises(ktir.Error, match="must have shape"):
        step(torch.randn(5, 32))


def test_a_step_that_draws_in_python_is_not_saved(tmp_path):
    model = nn.Linear(32, 32)
    optimizer = OPTIMISERS["sgd"](model.parameters())
    step = ktir.compile_training(model, optimizer, lambda y: squares(y) * random.random())
    step(torch.randn(8, 32))
    with pytest.raises(ktir.Error, match="cannot draw"):
        step.save(tmp_path)


@pytest.mark.slow
def test_a_generators_program_has_all_that_it_compiled(tmp_path):
    generator = ktir.compile_generator(decoder("llama", num_hidden_layers=3), 128)
    program = generator.program
    calls = noted_runs(program)
    generator.generate(**prompts(9), max_new_tokens=2, do_sample=False)
    report = program.report().to_dict()
    assert [each["name"] for each in report["entries"]] == ["prefill", "decode"]
    assert report["program_bytes"] < 0.7 * sum(x["memory_bytes"] for x in report["entries"])
    assert "Entry point" in str(program.report())

    program.save(tmp_path / "saved")
    loaded = ktir.load(tmp_path / "saved")
    assert loaded.report().to_dict()["program_bytes"] == report["program_bytes"]
    with pytest.raises(ktir.Error, match="choose an entry point"):
        loaded()
    (prefill, first), (decode, second) = calls
    with torch.no_grad():
        other = prefill | {"tokens": {n: x.flip(1) for n, x in prefill["tokens"].items()}}
        loaded.entry("prefill")(**other)
        assert not torch.equal(loaded.entry("decode")(**decode), second)
        assert torch.equal(loaded.entry("prefill")(**prefill), first)
        assert torch.equal(loaded.entry("decode")(**decode), second)

    loaded.export_superdsc(folder := tmp_path / "export")
    entries = json.loads((folder / "manifest.json").read_text())["entries"]
    assert {each["name"] for each in entries} == {"prefill", "decode"}
    assert ktir.superdsc.verify(folder)
    for name, (call, logits) in zip(("prefill", "decode"), calls, strict=True):
        arrays = [x.array() for x in loaded.entry(name).variant.signature.flatten((), call)]
        (found,) = ktir.superdsc.run(folder, *arrays, entry=name)
        np.testing.assert_allclose(found, logits, atol=2e-2 * float(logits.abs().max()))
