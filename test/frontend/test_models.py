"""Hugging Face models as they are, with `strict=True`."""

import pytest
import torch
import transformers

import ktir
from support import models
from support.oracle import error, reference


def _error(model, inputs):
    """On the logits or the last hidden state, and on every result, caches included."""
    ours = ktir.compile(model, kwargs=inputs, strict=True)(**inputs)
    expected = reference(model, **inputs)
    assert type(ours) is type(expected)
    return error(ours[0], expected[0]), error(ours, expected)


@pytest.mark.parametrize("name", models.TINY)
def test_tiny_model(name):
    assert max(_error(*models.tiny(name))) < 1e-2


def test_a_cache_from_one_program_feeds_the_next():
    model, inputs = models.tiny("granite")
    ids, program = inputs["input_ids"], ktir.compile(model, strict=True)
    cache = program(ids[:, :-1]).past_key_values
    assert isinstance(cache, transformers.DynamicCache)
    logits = program(ids[:, -1:], past_key_values=cache).logits
    assert error(logits, reference(model, ids).logits[:, -1:]) < 1e-2


def test_a_model_on_the_meta_device_compiles_but_does_not_run():
    model, inputs = models.granite_8b(tokens=8, layers=1)
    program = ktir.compile(model, kwargs=inputs, strict=True)
    assert program.report().to_dict()["host_ops"] == []
    with pytest.raises(ktir.Error, match="meta"):
        program(input_ids=torch.zeros(1, 8, dtype=torch.long))


@pytest.mark.models
@pytest.mark.parametrize("name", [name for name in models.CHECKPOINTS if name != "minilm"])
def test_checkpoint(name):
    assert _error(*models.checkpoint(name))[0] <= 2e-2
