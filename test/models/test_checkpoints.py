"""Hugging Face models as they are, with `strict=True`."""

import re
from statistics import median

import pytest
import torch
import transformers

import ktir
from helpers import models
from helpers.oracle import error, reference


def _error(model, inputs):
    """On the logits or the last hidden state, and on every result, caches included."""
    ours = ktir.compile(model, kwargs=inputs, strict=True)(**inputs)
    expected = reference(model, **inputs)
    assert type(ours) is type(expected)
    return error(ours[0], expected[0]), error(ours, expected)


@pytest.mark.parametrize("name", models.TINY)
def test_tiny_model(name):
    assert max(_error(*models.tiny(name))) < 1e-2


@pytest.mark.slow
def test_a_cache_from_one_program_feeds_the_next():
    model, inputs = models.tiny("granite")
    ids, program = inputs["input_ids"], ktir.compile(model, strict=True)
    cache = program(ids[:, :-1]).past_key_values
    assert isinstance(cache, transformers.DynamicCache)
    logits = program(ids[:, -1:], past_key_values=cache).logits
    assert error(logits, reference(model, ids).logits[:, -1:]) < 1e-2


def test_a_static_cache_is_written_row_by_row():
    class Decoder(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model, self.cache = model, transformers.StaticCache(model.config, 16)
            self.cache.early_initialization(1, 2, 32, torch.float16, "cpu")

        def forward(self, ids):
            return self.model(ids, past_key_values=self.cache).logits

    model, inputs = models.tiny("llama")
    ids = inputs["input_ids"][:, :4]
    program = ktir.compile(Decoder(model), (ids[:, :2],), strict=True)
    logits = torch.cat([program(ids[:, :2]), program(ids[:, 2:])], 1)
    assert error(logits, reference(model, ids).logits) < 1e-2
    graph = program.ir("graph", pretty=False)  # in which the two layers are one function
    assert len(re.findall(r"write_back.*\{dim = 2", graph)) == 2 == graph.count("call @layer")


def test_a_model_on_the_meta_device_compiles_but_does_not_run():
    model, inputs = models.granite_8b(tokens=8, layers=1)
    program = ktir.compile(model, kwargs=inputs, strict=True)
    assert program.report().to_dict()["host_ops"] == []
    with pytest.raises(ktir.Error, match="meta"):
        program(input_ids=torch.zeros(1, 8, dtype=torch.long))


@pytest.mark.models
@pytest.mark.parametrize("name", models.CHECKPOINTS)
def test_every_result_of_a_checkpoint(name):
    model, _ = models.checkpoint(name)
    program = ktir.compile(model, strict=True)

    def errors(calls):
        found = [error(program(**inputs), reference(model, **inputs)) for inputs in calls]
        print(name, *(f"{each:.1e}" for each in found))
        return found

    assert max(errors(models.checkpoint_inputs(name, seed=seed) for seed in range(3))) <= 2e-2
    if name in ("distilgpt2", "smollm2"):  # now and then, nonsense is ill-conditioned
        noise = torch.Generator().manual_seed(0)
        tokens = torch.randint(model.config.vocab_size, (3, 1, 128), generator=noise)
        assert median(errors({"input_ids": ids} for ids in tokens)) <= 2e-2
