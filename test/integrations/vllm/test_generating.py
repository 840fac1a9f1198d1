"""Through `vllm.LLM`, each request gets the log-probabilities that PyTorch gives it alone."""

import copy
from collections import Counter

import pytest
import torch
from vllm import SamplingParams

from helpers.decoders import decoder
from ktir.integrations.vllm.sequences import Sequences

_IDS = torch.randint(2, 300, (6, 100), generator=torch.manual_seed(1))
_IDS[[1, 5], :70] = _IDS[0, :70]
PROMPTS = [row[:n].tolist() for row, n in zip(_IDS, (72, 69, 62, 61, 5, 67), strict=True)]


def generate(llm, prompts, **params):
    params = {"temperature": 0, "max_tokens": 6, "logprobs": 3} | params
    requests = [{"prompt_token_ids": each} for each in prompts]
    return llm.generate(requests, SamplingParams(**params), use_tqdm=False)


def worst_error(model, outputs):
    reference, errors = copy.deepcopy(model).float(), []
    for each in outputs:
        prompt, (answer,) = each.prompt_token_ids, each.outputs
        with torch.no_grad():
            logits = reference(torch.tensor([[*prompt, *answer.token_ids]])).logits[0]
        rows = logits[len(prompt) - 1 : -1].log_softmax(-1)
        for row, found in zip(rows, answer.logprobs, strict=True):
            errors += [abs(float(row[token]) - x.logprob) for token, x in found.items()]
    return max(errors)


@pytest.fixture
def events(monkeypatch):
    """Counts what the scheduler did, so that a test can show that it met each case."""
    counts, advance = Counter(), Sequences.advance

    def counting(self, step):
        sizes = step.num_scheduled_tokens.values()
        counts["mixed"] += 1 in sizes and max(sizes) > 1
        counts["preempted"] += len(step.preempted_req_ids or ())
        counts["hit"] += any(new.num_computed_tokens for new in step.scheduled_new_reqs)
        return advance(self, step)

    monkeypatch.setattr(Sequences, "advance", counting)
    return counts


@pytest.mark.parametrize("cards", [1, 2])
@pytest.mark.parametrize(
    ("name", "pages"), [("llama", 6), ("gemma2", 11), ("mixtral", 6), ("granitemoehybrid", 11)]
)
def test_mixed_steps_a_prefix_hit_and_a_preemption(start, events, name, pages, cards):
    model = decoder(name)
    limits = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 128}
    llm = start(model, {"cards": cards}, num_gpu_blocks_override=pages, **limits)
    error = worst_error(model, generate(llm, PROMPTS))
    print(f"RESULT {name} on {cards}: {error:.4f} {dict(events)}")
    assert error <= 0.02
    assert events["mixed"] and events["hit"] and events["preempted"]
