"""Vision-language models generate from what their processors give, and wholly on the card."""

import copy

import pytest
import torch
import transformers as hf

import ktir
from helpers.decoders import assert_generates_as_pytorch, prompts
from helpers.oracle import error
from helpers.runs import noted_runs

IMAGE = 300
TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 301}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
SLIDING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llava": lambda: hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**TEXT),
        image_token_index=IMAGE,
    ),
    "granite_vision": lambda: hf.LlavaNextConfig(
        vision_config=hf.SiglipVisionConfig(**VISION),
        text_config=hf.GraniteConfig(**TEXT, embedding_multiplier=3.0),
        image_token_index=IMAGE,
        image_grid_pinpoints=[[32, 64], [64, 32], [64, 64]],
        vision_feature_layer=[-2, -1],
        vision_feature_select_strategy="full",
    ),
    "gemma3": lambda: hf.Gemma3Config(
        vision_config=VISION,
        text_config=TEXT | SLIDING | {"sliding_window": 24, "vocab_size": 300},
        image_token_index=IMAGE,
        mm_tokens_per_image=16,
    ),
    "qwen2_vl": lambda: hf.Qwen2VLConfig(
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}
        | {"patch_size": 8},
        text_config=TEXT
        | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        image_token_id=IMAGE,
    ),
}


def vision_model(name):
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(CONFIGS[name]())
    for weight in model.parameters():
        weight.data += 0.07 * torch.randn_like(weight)
    return model.eval().half()


def processed(name, lengths, places, length=16):
    """Gives prompts with an image at each place, which is a sequence and a position in it."""
    inputs, count = prompts(*lengths), len(places)
    inputs["pixel_values"], lengths = torch.randn(count, 3, 32, 32).half(), [length] * count
    if name == "granite_vision":
        inputs["image_sizes"] = torch.tensor([[20, 60], [64, 50]][:count])
        inputs["pixel_values"] = torch.randn(count, 5, 3, 32, 32).half()
        lengths = [16 + 2 * (8 + 1), 16 + 8 * (6 + 1)]
    if name == "qwen2_vl":
        inputs["image_grid_thw"] = torch.tensor([[1, 8, 8]] * count)
        inputs["pixel_values"] = torch.randn(count * 64, 3 * 2 * 8 * 8).half()
    for (row, start), size in zip(places, lengths, strict=False):
        inputs["input_ids"][row, start : start + size] = IMAGE
    if types := {"gemma3": "token_type_ids", "qwen2_vl": "mm_token_type_ids"}.get(name):
        inputs[types] = (inputs["input_ids"] == IMAGE).long()
    return inputs


def widened(inputs):
    return {name: x.float() if x.is_floating_point() else x for name, x in inputs.items()}


@pytest.fixture(scope="module", params=CONFIGS)
def case(request):
    model = vision_model(request.param)
    return request.param, ktir.compile_generator(model, 192, strict=True), model


@pytest.mark.slow
def test_prompts_of_other_lengths_compile_nothing(case):
    name, generator, model = case
    # An image lies across the end of the first chunk.
    assert_generates_as_pytorch(generator, model, processed(name, [100], [(0, 55)]))
    with ktir.profile() as profile:
        assert_generates_as_pytorch(generator, model, processed(name, [51], [(0, 2)]))
    assert profile.to_dict()["compilations"] == 0
    assert set(generator.program.entries) == {"image", "prefill", "decode"}


@pytest.mark.slow
def test_a_forward_pass_takes_pixels(case):
    name, generator, model = case
    inputs = processed(name, [60], [(0, 5)])
    if name == "qwen2_vl":  # It would work out its positions from the values of the ids.
        with pytest.raises(ktir.Error):
            generator(**inputs)
        inputs["position_ids"] = torch.randint(60, (3, 1, 60))
    expected = copy.deepcopy(model).float()(**widened(inputs)).logits
    assert error(generator(**inputs).logits, expected) <= 2e-2


@pytest.mark.slow
def test_a_batch_with_several_images_and_beams(case, caplog):
    name, generator, model = case
    inputs = processed(name, [120, 20], [(0, 3), (0, 45)])
    with caplog.at_level("INFO", "ktir"):
        assert_generates_as_pytorch(generator, model, inputs, count=3, num_beams=2)
    assert "at its exact size" not in caplog.text


def test_a_second_turn_with_another_image(case, caplog):
    name, generator, model = case
    first, second = processed(name, [40], [(0, 2)]), processed(name, [90], [(0, 50)])
    second["input_ids"][:, :40] = first["input_ids"]
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}

    def chat(model, convert):
        cache = model.generate(**convert(first), **options).cache
        return model.generate(**convert(second), cache=cache, **options).logits[0]

    with caplog.at_level("INFO", "ktir"):
        assert error(chat(generator, dict), chat(copy.deepcopy(model).float(), widened)) <= 2e-2
    assert "at its exact size" not in caplog.text


@pytest.mark.slow
def test_an_image_whose_tokens_see_each_other_is_longer_than_a_short_chunk(caplog):
    config = CONFIGS["gemma3"]()
    config.mm_tokens_per_image, config.vision_config.image_size = 81, 72
    model = hf.AutoModelForImageTextToText.from_config(config).eval().half()
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    inputs = processed("gemma3", [100], [(0, 9)], 81)
    inputs["pixel_values"] = torch.randn(1, 3, 72, 72).half()
    assert_generates_as_pytorch(generator := ktir.compile_generator(model, 128), model, inputs)
    assert "whole" not in generator.program.entries


@pytest.mark.slow
def test_a_model_that_does_more_with_its_features_runs_whole():
    model = vision_model("llava")

    def add_mean(module, args, kwargs):
        images = (kwargs["mm_encoder_outputs"] or {}).get("image")
        if images is not None:
            images.pooler_output = [x + x.mean(0) for x in images.pooler_output]

    model.model.register_forward_pre_hook(add_mean, with_kwargs=True)
    generator = ktir.compile_generator(model, 128)
    assert_generates_as_pytorch(generator, model, processed("llava", [30], [(0, 2)]), count=2)
    assert "whole" in generator.program.entries


@pytest.mark.slow
def test_two_cards_and_the_float32_pixels_of_a_processor():
    model, inputs = vision_model("llava"), widened(processed("llava", [30], [(0, 2)]))
    generator = ktir.compile_generator(model, 64, strict=True, cards=2)
    assert_generates_as_pytorch(generator, model, inputs, count=1)


def test_a_generate_that_would_run_in_pytorch_is_refused():
    bridge = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Blip2Config(
        vision_config=VISION,
        qformer_config=bridge | {"intermediate_size": 32},
        text_config=TEXT | {"model_type": "llama"},
        num_query_tokens=16,
        image_token_index=IMAGE,
    )
    generator = ktir.compile_generator(hf.Blip2ForConditionalGeneration(config).eval(), 64)
    with pytest.raises(ktir.Error, match="without calling its forward"):
        generator.generate(**widened(processed("llava", [30], [(0, 0)])), max_new_tokens=1)


def test_placeholders_must_match_the_features(case):
    name, generator, _ = case
    inputs = processed(name, [51], [(0, 2)])
    inputs["input_ids"][0, 2] = 5
    with pytest.raises(ktir.Error, match="image placeholders"):
        generator(**inputs)


@pytest.mark.slow
def test_the_program_is_saved_and_exported_as_one(tmp_path):
    model = vision_model("granite_vision")
    generator = ktir.compile_generator(model, 128, strict=True)
    program = generator.program
    calls = noted_runs(program)
    generator.generate(**processed("granite_vision", [40], [(0, 2)]), max_new_tokens=2)
    program.save(tmp_path / "saved")
    loaded = ktir.load(tmp_path / "saved")
    with torch.no_grad():
        for name, (call, result) in zip(("image", "prefill", "decode"), calls, strict=True):
            torch.testing.assert_close(loaded.entry(name)(**call), result, rtol=0, atol=0)
    loaded.export_superdsc(tmp_path / "export")
    assert ktir.superdsc.verify(tmp_path / "export")
