"""Through `vllm.LLM`, each request gets the log-probabilities that PyTorch gives it alone."""

import copy
from collections import Counter

import pytest
import torch
import transformers as hf
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

import ktir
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
    # Among some hundreds of choices of experts, one is so close that float16 takes the other.
    dtype = "float32" if name == "mixtral" else "auto"
    llm = start(model, {"cards": cards}, num_gpu_blocks_override=pages, dtype=dtype, **limits)
    error = worst_error(model, generate(llm, PROMPTS))
    assert error <= 0.02
    assert events["mixed"] and events["hit"] and events["preempted"]


def test_defaults_compile_every_step_at_start_up(start):
    model = decoder("mistral", max_position_embeddings=100, num_hidden_layers=1).bfloat16()
    llm = start(model, enforce_eager=False)
    config = llm.llm_engine.vllm_config
    assert (config.model_config.dtype, config.scheduler_config.max_num_seqs) == (torch.float16, 8)
    with ktir.profile() as profile:
        outputs = generate(llm, PROMPTS * 2, max_tokens=3) + generate(
            llm, PROMPTS[:1], max_tokens=99
        )
    assert not profile.to_dict()["compilations"] and len(outputs[-1].outputs[0].token_ids) == 28
    assert worst_error(model, outputs) <= 0.02


def test_a_hybrid_without_prefix_caching(start):
    model = decoder(
        "granitemoehybrid", layer_types=["mamba", "mamba", "attention"], num_hidden_layers=3
    )
    llm = start(model, max_num_seqs=2, enable_prefix_caching=False)
    assert llm.model_config.max_model_len == 2048
    assert worst_error(model, generate(llm, PROMPTS[2:5], max_tokens=3)) <= 0.02


def test_a_vision_language_checkpoint_serves_text(start):
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "image_size": 32}
    text = decoder("gemma3_text", sliding_window=12, num_hidden_layers=1).config
    config = hf.Gemma3Config(
        text_config=text,
        vision_config=tower | {"num_attention_heads": 2},
        mm_tokens_per_image=4,
        image_token_index=300,
    )
    model = hf.Gemma3ForConditionalGeneration(config).eval().half()
    llm = start(model, max_model_len=128)
    assert worst_error(model, generate(llm, PROMPTS[3:4], max_tokens=2)) <= 0.02


@pytest.mark.parametrize(
    ("options", "flags", "sign"),
    [({"quantize": "int8"}, {}, "i8"), ({}, {"kv_cache_dtype": "fp8"}, "f8E4M3")],
)
def test_narrow_formats(start, options, flags, sign):
    model = decoder("llama", head_dim=128)
    llm = start(model, options, max_num_seqs=1, **flags)
    with ktir.profile() as profile:
        error = worst_error(model, generate(llm, PROMPTS[2:3]))
    assert f"x{sign}" in profile.programs[0].entry("decode").ir("graph") and error <= 0.05


@pytest.fixture(scope="module")
def llm(start):
    return start(decoder("llama", num_hidden_layers=1), max_num_seqs=2, max_model_len=128)


def tokens(llm, **params):
    return [*generate(llm, PROMPTS[4:5], **params)[0].outputs[0].token_ids]


def test_sampling_follows_its_parameters(llm):
    plain = tokens(llm)
    assert tokens(llm, logit_bias={7: 100}) == [7] * 6
    assert set(tokens(llm, allowed_token_ids=[8, 9], temperature=1)) <= {8, 9}
    assert tokens(llm, stop_token_ids=plain[:1]) == plain[:1]
    assert tokens(llm, logit_bias={7: 100}, stop_token_ids=[7], min_tokens=3).index(7) == 3
    assert (
        len(
            set(
                tokens(
                    llm,
                    allowed_token_ids=[*range(6)],
                    repetition_penalty=2,
                    presence_penalty=2,
                    frequency_penalty=2,
                )
            )
        )
        > 3
    )
    for narrow in {"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}:
        assert tokens(llm, temperature=1, **narrow) == plain
    seeded = tokens(llm, temperature=1, seed=3)
    assert seeded != tokens(llm, temperature=1, seed=4)
    among_others = generate(llm, PROMPTS[3:5], temperature=1, seed=3)[1]
    assert [*among_others.outputs[0].token_ids] == seeded


def test_draws_have_the_models_distribution(llm):
    (output,) = generate(
        llm,
        PROMPTS[4:5],
        allowed_token_ids=[8, 9],
        logit_bias={8: 1.0},
        temperature=1,
        n=100,
        max_tokens=1,
        logprobs=None,
        logprob_token_ids=[8, 9],
        seed=0,
    )
    found = output.outputs[0].logprobs[0]
    expected = torch.tensor(found[8].logprob + 1 - found[9].logprob).sigmoid()
    assert abs(sum(x.token_ids[0] == 8 for x in output.outputs) / 100 - expected) < 0.12


@pytest.mark.parametrize(
    "params",
    [
        {"prompt_logprobs": 1},
        {"seed": 2**70},
        {"repetition_penalty": 1e300},
        {"logit_bias": {301: 1}},
    ],
)
def test_a_request_is_refused_and_the_engine_lives(llm, params):
    with pytest.raises(VLLMValidationError, match=next(iter(params))):
        tokens(llm, **params)
    assert len(tokens(llm)) == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tensor_parallel_size": 2}, "--cards"),
        ({"enable_lora": True}, "LoRA"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "fp8_e5m2"),
        ({"quantization": "fp8"}, "quantize"),
        ({"load_format": "dummy"}, "dummy"),
        ({"options": {"card_count": 2}}, "card_count"),
    ],
)
def test_an_engine_feature_is_refused_at_start_up(start, flags, message):
    with pytest.raises(ktir.Error, match=message):
        start(decoder("llama", num_hidden_layers=1), **flags)
