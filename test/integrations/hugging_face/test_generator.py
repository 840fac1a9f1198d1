import copy
import json
import runpy
from pathlib import Path

import pytest
import torch
import transformers as hf

import ktir
from helpers import models
from helpers.decoders import assert_generates_as_pytorch, decoder, prompts
from helpers.oracle import error
from ktir.errors import NothingRanWarning
from ktir.tools import cli


@pytest.fixture(scope="module")
def llama():
    model = decoder("llama")
    return ktir.compile_generator(model, 128, strict=True), model


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "gpt_neo", "gemma2", "mixtral", "granitemoehybrid", "t5"])
def test_padded_batches_and_beams(name, caplog):
    model = decoder(name)
    generator = ktir.compile_generator(model, 128, strict=True)
    inputs = prompts(70, 9, left=not model.config.is_encoder_decoder)
    with caplog.at_level("INFO", "ktir"):
        assert_generates_as_pytorch(generator, model, inputs)
        assert_generates_as_pytorch(generator, model, prompts(15), num_beams=2)
    assert "at its exact size" not in caplog.text


@pytest.mark.slow
def test_whisper_gives_its_cache():
    model, inputs = models.tiny("whisper")
    generator, wide = ktir.compile_generator(model, 64, strict=True), copy.deepcopy(model).float()
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True}
    ours = generator.generate(inputs["input_features"], **options)
    theirs = wide.generate(inputs["input_features"].float(), **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    for part in "self_attention_cache", "cross_attention_cache":
        assert error(*(getattr(x.cache, part).layers[0].keys for x in (ours, theirs))) <= 1e-2


@pytest.mark.slow
def test_a_model_that_cannot_resume_takes_its_prompt_whole():
    model = decoder("mamba", num_hidden_layers=1, state_size=4, hidden_size=32)
    generator = ktir.compile_generator(model, 128)
    with ktir.profile() as profile:
        assert_generates_as_pytorch(generator, model, prompts(66), count=2)
    assert "whole" not in generator.program.entries
    assert profile.to_dict()["calls"] == 2


@pytest.mark.slow
def test_any_prompt_takes_two_plans_that_share_weights_and_cache(llama):
    generator, model = llama
    with ktir.profile() as profile:
        for length in 1, 2, 63, 64, 65, 124:
            assert_generates_as_pytorch(generator, model, prompts(length))
    assert profile.programs == [generator.program]
    assert [len(generator.program.entries[x].variants) for x in ("prefill", "decode")] == [1, 1]
    report = profile.programs[-1].report().to_dict()
    assert profile.programs[0].cards[0].resident_bytes < 1.05 * (
        report["weight_bytes"] + 2 * report["state_bytes"]
    )

    first = generator(prompts(9)["input_ids"], logits_to_keep=1)
    with ktir.profile() as step:
        generator(first.logits.argmax(-1), cache=first.cache)
    assert step.to_dict()["downloaded_bytes"] == 2 * 301 and step.to_dict()["uploaded_bytes"] < 1024


@pytest.mark.slow
def test_attention_reads_a_bucket():
    model = decoder("llama", num_hidden_layers=1)
    generator, times = ktir.compile_generator(model, 1024), []
    for length in 20, 600:
        with ktir.profile() as profile:
            assert_generates_as_pytorch(generator, model, prompts(length), count=2)
        times.append(profile.programs[-1].report().to_dict()["ddr_bytes"])
    assert times[0] < times[1] and profile.to_dict()["calls"] == 4


def test_sampling_streaming_and_stopping(llama):
    generator, model = llama

    class Collecting(list):
        put, end = list.append, lambda self: None

    def sampled(model):
        torch.manual_seed(0)
        stop, streamer = [lambda ids, scores, **_: torch.tensor([ids.shape[1] == 9])], Collecting()
        model.generate(
            **prompts(5),
            do_sample=True,
            top_k=3,
            max_new_tokens=20,
            streamer=streamer,
            stopping_criteria=stop,
        )
        return torch.cat([each.flatten() for each in streamer]).tolist()

    assert sampled(generator) == sampled(copy.deepcopy(model).float())


def test_sequences_that_are_alive_together_keep_their_own_caches(llama):
    generator, model = llama
    a, b = prompts(30, 30)["input_ids"].split(1)
    caches = [generator(x[:, :20], logits_to_keep=1).cache for x in (a, b)]
    for ids, cache in zip((a, b), caches, strict=True):
        expected = copy.deepcopy(model).float()(ids).logits
        assert error(generator(ids[:, 20:29], cache=cache).logits, expected[:, 20:29]) <= 1e-2
        assert error(generator(ids[:, 29:], cache=cache).logits, expected[:, 29:]) <= 1e-2


def test_the_model_is_not_changed(llama):
    generator, model = llama
    before = dict(vars(model)), copy.deepcopy(model.state_dict()), model.generation_config.to_dict()
    generator.generate(**prompts(5), max_new_tokens=2)
    assert vars(model) == before[0] and model.generation_config.to_dict() == before[2]
    assert all(torch.equal(x, before[1][name]) for name, x in model.state_dict().items())


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        (129, {}, "129 tokens, but max_length is 128"),
        (126, {}, "129 tokens, but max_length is 128"),
        (5, {"cache": hf.DynamicCache()}, "not a DynamicCache"),
        (5, {"cache_implementation": "quantized"}, "cannot be 'quantized'"),
        (5, {"output_attentions": True, "return_dict_in_generate": True}, "no output_attentions"),
    ],
)
def test_refused_calls(llama, length, options, message):
    with pytest.raises(ktir.Error, match=message):
        llama[0].generate(**prompts(length), max_new_tokens=5, **options)


def test_refused_models(llama):
    with pytest.raises(ktir.Error, match="a Hugging Face model that can generate"):
        ktir.compile_generator(torch.nn.Linear(2, 2))
    with pytest.raises(ktir.Error, match="'coers' is not one of the options"):
        ktir.compile_generator(llama[1], coers=2)
    model = decoder("llama")
    model.config.__dict__["layer_types"] = ["indexed_attention"] * 2
    with pytest.raises(ktir.UnsupportedError, match="no cache for indexed_attention"):
        ktir.compile_generator(model)
    looped = decoder("dory", n_input_layers=1, n_output_layers=0)
    with pytest.raises(ktir.UnsupportedError, match="adds layers to its cache"):
        ktir.compile_generator(looped, 128).generate(**prompts(9), max_new_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "megatron-bert"])
def test_an_encoder_under_a_head_looks_both_ways_unless_it_is_a_decoder(name):
    model, ids = decoder(name), prompts(9)["input_ids"]
    expected = copy.deepcopy(model).float()(ids).logits
    assert error(ktir.compile_generator(model, 128)(ids, use_cache=False).logits, expected) <= 1e-2
    model = decoder(name, is_decoder=True)
    assert_generates_as_pytorch(ktir.compile_generator(model, 128), model, prompts(70))


@pytest.mark.slow
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "original_max_position_embeddings": 64}
        | {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rotary_frequencies_change_with_the_length(rope, caplog):
    """The first prompt is past the switch, and the second passes it while generating."""
    model = decoder("llama", max_position_embeddings=64, rope_parameters=rope, num_hidden_layers=1)
    generator = ktir.compile_generator(model, 128, strict=True)
    with caplog.at_level("INFO", "ktir"), ktir.profile() as profile:
        for length in 100, 62:
            assert_generates_as_pytorch(generator, model, prompts(length), count=5)
    assert "at its exact size" not in caplog.text and profile.to_dict()["compilations"] == 2


def test_a_profile_sees_torch_compile_and_writes_a_trace(tmp_path):
    x = torch.ones(8, 64).half()
    with ktir.profile() as profile:
        for _ in range(2):
            torch.compile(lambda x: x.exp() + 1, backend="ktir")(x)
    (program,) = profile.programs
    figures, time_us = profile.to_dict(), program.report().to_dict()["time_us"]
    assert (figures["calls"], figures["compilations"], figures["time_us"]) == (2, 1, 2 * time_us)
    assert figures["downloaded_bytes"] == 2 * x.nbytes <= figures["uploaded_bytes"]
    profile.write_trace(tmp_path / "trace.json")
    last = json.loads((tmp_path / "trace.json").read_text())["traceEvents"][-1]
    assert last["ts"] + last["dur"] == pytest.approx(2 * time_us)
    with pytest.warns(NothingRanWarning), ktir.profile():
        torch.compile(lambda x: x, backend="ktir")(x)


@pytest.mark.models
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (models.CHECKPOINTS["smollm2"], hf.AutoModelForCausalLM),
        (models.CHECKPOINTS["distilgpt2"], hf.AutoModelForCausalLM),
        ("google/flan-t5-small", hf.AutoModelForSeq2SeqLM),
    ],
)
def test_checkpoints(name, kind):
    model, tokenizer = (
        kind.from_pretrained(name, dtype=torch.float16),
        hf.AutoTokenizer.from_pretrained(name),
    )
    generator = ktir.compile_generator(model, 128, strict=True)
    with ktir.profile() as profile:
        for text in "Why is the sky blue?", f"Summarise: {models.TEXT[:400]}":
            assert_generates_as_pytorch(generator, model, tokenizer(text, return_tensors="pt"), 12)
    assert profile.to_dict()["compilations"] <= 5
    if kind is hf.AutoModelForCausalLM:
        weights = max(x["memory_bytes"] for x in profile.programs[0].report().to_dict()["entries"])
        assert profile.programs[0].cards[0].resident_bytes <= 1.05 * weights
        ours, theirs = (
            hf.pipeline("text-generation", model=m, tokenizer=tokenizer)(
                text[:40], max_new_tokens=6, do_sample=False
            )
            for m in (generator, copy.deepcopy(model).float())
        )
        assert ours == theirs


@pytest.mark.models
def test_whisper_in_a_pipeline():
    model, _ = models.checkpoint("whisper")
    processor = hf.AutoProcessor.from_pretrained(models.CHECKPOINTS["whisper"])
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    sound = (torch.arange(32000) * torch.linspace(0.02, 0.2, 32000)).sin().numpy()
    ours, theirs = (
        hf.pipeline("automatic-speech-recognition", model=m, **parts)(
            sound, generate_kwargs={"max_new_tokens": 6, "num_beams": 1}
        )
        for m in (ktir.compile_generator(model, 128, strict=True), copy.deepcopy(model).float())
    )
    assert ours == theirs


@pytest.mark.models
def test_the_command_and_the_example(capsys):
    assert (
        cli.main(["generate", models.CHECKPOINTS["distilgpt2"], "Hello", "--max-new-tokens", "4"])
        == 0
    )
    assert " ms to the first token, then " in capsys.readouterr().out
    runpy.run_path(Path(__file__).parents[3] / "examples/generate.py")["main"]()
    assert "sky" in capsys.readouterr().out
