"""Greedy decoding by examples/generate.py, against PyTorch in float32 with no cache."""

import copy
import runpy
from itertools import islice
from pathlib import Path

import pytest
import torch
import transformers

from support import models

example = runpy.run_path(Path(__file__).parents[1] / "examples/generate.py")

PROMPTS = ("Why is the sky blue?", "Write a haiku about rivers.", f"Summarise: {models.TEXT[:230]}")


def assert_decodes_as_pytorch(generator, model, prompt, count):
    """Each token is PyTorch's choice after the same tokens, or within our error of being so."""
    tokens, logits = zip(*islice(generator.greedy(prompt), count), strict=True)
    assert len(tokens) == count
    with torch.no_grad():
        ids = torch.tensor([[*prompt, *tokens[:-1]]])
        expected = model(ids, use_cache=False, logits_to_keep=count).logits[0]
    for token, ours, reference in zip(tokens, logits, expected, strict=True):
        difference = (ours - reference).abs().max()
        assert difference <= 2e-2 * reference.abs().max()
        assert reference.max() - reference[token] <= difference
    return sum(expected.argmax(-1) == torch.tensor(tokens))


def test_prompts_of_any_length_share_two_programs():
    model, inputs = models.tiny("llama")
    generator, ids = example["Generator"](model, length=24, chunk=8), inputs["input_ids"][0]
    for prompt in (ids[:19], ids[4:7], ids[:8]):
        assert_decodes_as_pytorch(generator, copy.deepcopy(model).float(), prompt.tolist(), 5)


@pytest.mark.models
def test_smollm2():
    model, _ = models.checkpoint("smollm2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(example["CHECKPOINT"])
    generator, wide = example["Generator"](model), copy.deepcopy(model).float()
    for text in PROMPTS:
        same = assert_decodes_as_pytorch(
            generator, wide, example["chat_prompt"](tokenizer, text), 16
        )
        print(f"{same} of 16 tokens are PyTorch's for {text[:30]!r}")
