"""A call that padding or chunks would change runs at its exact size, and no other call does."""

import copy

import pytest
import torch

import ktir
from helpers.decoders import assert_generates_as_pytorch, decoder, prompts
from helpers.oracle import error

VECTOR = torch.linspace(-3, 3, 128)


def steer_last(h):
    h = h.clone()
    h[:, -1] += VECTOR
    return h


def steer_first_through_a_view(h):
    h.view(-1, 128)[0].add_(VECTOR)
    return h


def ablate_feature(h):
    h[..., 5] = 0
    h[:, :, :16] *= 2
    return h


HOOKS = {
    "last token": steer_last,
    "first of a view": steer_first_through_a_view,
    "mean": lambda h: h - h.mean(1, keepdim=True),
    "running sum": lambda h: h.cumsum(1),
    "length as a number": lambda h: h * h.shape[1],
    "branch on the length": lambda h: h + 1 if h.shape[1] == 70 else h,
    "place in the call": lambda h: h + torch.arange(h.shape[1])[:, None] / 64,
    "previous token": lambda h: h + h.roll(1, 1),
    "largest of all": lambda h: h / h.abs().max(),
    "token by token product": lambda h: (h @ h.mT).softmax(-1) @ h,
    "pooling with no rule": lambda h: torch.max_pool1d(h.mT, 3, 1, 1).mT,
}
HARMLESS = {
    "every token": lambda h: h + VECTOR.to(h.dtype),
    "one feature": ablate_feature,
    "each token's norm": lambda h: h / h.norm(dim=-1, keepdim=True),
}


class Chosen(Exception):
    pass


@pytest.fixture
def runs_whole(monkeypatch):
    """Tells which way a call would run, without compiling it."""

    def stop(engine, entry, *_):
        raise Chosen(type(entry.tracer.model).__name__)

    def ask(model, **inputs):
        with pytest.raises(Chosen) as chosen:
            ktir.compile_generator(model, 128)(**inputs)
        return str(chosen.value) == "Whole"

    monkeypatch.setattr("ktir.integrations.hugging_face.generation.Engine._variant", stop)
    return ask


def hooked(hook, name="llama", path="model.layers.0.mlp", **changes):
    model = decoder(name, **changes)
    model.get_submodule(path).register_forward_hook(lambda module, args, h: hook(h).to(h.dtype))
    return model


@pytest.mark.parametrize("name", HOOKS | HARMLESS)
def test_hooks(name, runs_whole):
    assert runs_whole(hooked((HOOKS | HARMLESS)[name]), **prompts(70, 9)) == (name in HOOKS)


@pytest.mark.parametrize("path", ["model.layers.0.mamba", "model.layers.0.mamba.in_proj"])
def test_hooks_on_and_in_a_recurrent_layer(path, runs_whole):
    assert runs_whole(hooked(HOOKS["mean"], "granitemoehybrid", path), **prompts(70))


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3_moe", "gpt_oss", "bloom", "mamba2"])
def test_ordinary_models_take_steps(name, runs_whole):
    assert not runs_whole(decoder(name), **prompts(70, 9), logits_to_keep=1)


def test_positions_that_a_model_counts_in_its_own_way(runs_whole):
    assert runs_whole(decoder("roberta", is_decoder=True), **prompts(9))


def test_a_mask_that_is_edited_in_place_is_judged_anew(runs_whole):
    model = decoder("gpt_neo")
    generator, ids = ktir.compile_generator(model, 128), prompts(9)["input_ids"]
    with pytest.raises(Chosen, match="Decoder"):
        generator(ids)
    model.transformer.h[0].attn.attention.bias[0, 0, 3, 1] = False
    with pytest.raises(Chosen, match="Whole"):
        generator(ids)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "path"),
    [("mistral", "model.layers.0.mlp"), ("granitemoehybrid", "model.layers.0.shared_mlp")],
)
def test_steps_go_on_from_a_whole_call_and_back(name, path):
    model, ids = hooked(steer_last, name, path), prompts(24)["input_ids"]

    def run(model):
        first = model(ids[:, :20])
        rest = (model(ids[:, at], cache=first.cache) for at in (slice(20, 21), slice(21, 24)))
        return torch.cat([each.logits for each in (first, *rest)], 1)

    with torch.no_grad():
        assert (
            error(run(ktir.compile_generator(model, 64)), run(copy.deepcopy(model).float())) <= 1e-2
        )


@pytest.mark.slow
def test_a_layer_that_looks_both_ways():
    model = decoder("llama")
    model.model.layers[0].self_attn.is_causal = False
    assert_generates_as_pytorch(ktir.compile_generator(model, 64), model, prompts(9), count=2)


@pytest.mark.slow
def test_a_prefix_language_model():
    changes = {"H_cycles": 1, "L_cycles": 1, "prefix_lm": True, "num_hidden_layers": 1}
    model, inputs = decoder("hrm_text", **changes, num_key_value_heads=8), prompts(5)
    inputs["token_type_ids"] = torch.ones_like(inputs["input_ids"])
    assert_generates_as_pytorch(ktir.compile_generator(model, 64), model, inputs, count=2)


def test_packed_documents():
    model, positions = decoder("llama"), torch.cat([torch.arange(9), torch.arange(11)])[None]
    inputs = {"input_ids": prompts(20)["input_ids"], "position_ids": positions, "use_cache": False}
    expected = copy.deepcopy(model).float()(**inputs).logits
    assert error(ktir.compile_generator(model, 64)(**inputs).logits, expected) <= 1e-2


@pytest.mark.slow
def test_the_encoders_output_is_not_padded_for_a_layer_that_would_see_it():
    model = hooked(HOOKS["mean"], "bart", "model.decoder.layers.0.encoder_attn.v_proj")
    assert_generates_as_pytorch(ktir.compile_generator(model, 64), model, prompts(9), count=3)


@pytest.mark.slow
def test_a_cache_that_slides_under_a_mask_that_does_not():
    model = decoder("llama", num_hidden_layers=1, sliding_window=6)
    assert_generates_as_pytorch(ktir.compile_generator(model, 64), model, prompts(4), count=5)


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "W8A8", "W4A16", "torchao"])
def test_quantised_layers_take_steps(scheme, runs_whole):
    model = decoder("llama", num_hidden_layers=1)
    if scheme == "torchao":
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

        quantize_(model, Int8DynamicActivationInt8WeightConfig())
    else:
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

        apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}))
    assert not runs_whole(model, **prompts(70, 9))
