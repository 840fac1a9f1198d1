import json

import pytest
import transformers as hf

import ktir
from helpers.browser import Document, drawn, in_browser
from helpers.decoders import decoder, prompts
from ktir.dialect.context import mlir_context
from ktir.integrations.hugging_face.workloads import workloads_of
from ktir.sizing.costs import Costs
from ktir.tools import cli


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cards", "changes"),
    [
        ("llama", 2, {"num_hidden_layers": 5}),
        ("mixtral", 1, {"num_hidden_layers": 3, "num_local_experts": 16}),
        (
            "granitemoehybrid",
            1,
            {"num_hidden_layers": 4, "layer_types": ["mamba", *["attention"] * 3]},
        ),
    ],
)
def test_it_agrees_with_the_whole_models_generator(name, cards, changes):
    model = decoder(name, **changes)
    (row,) = ktir.size(model.config, cards=cards, context=128).rows
    generator = ktir.compile_generator(model, 128, cards=cards)
    generator.generate(**prompts(127), max_new_tokens=2)
    program = generator.program
    prefill, decode = (program.entry(x).report().to_dict() for x in ("prefill", "decode"))
    assert row["first_token_ms"] == pytest.approx(
        2e-3 * (prefill["time_us"] + prefill["collective_us"]), rel=0.05
    )
    assert row["next_token_ms"] == pytest.approx(
        1e-3 * (decode["time_us"] + decode["collective_us"]), rel=0.05
    )
    assert row["state_bytes"] == pytest.approx(decode["state_bytes"], rel=0.02)
    held = program.cards[0].resident_bytes
    assert row["weight_bytes"] + row["state_bytes"] == pytest.approx(held, rel=0.05)


@pytest.mark.slow
def test_a_sliding_layer_has_room_for_its_window_and_a_chunk():
    model = decoder("gemma2")
    (row,) = ktir.size(model.config, 1, 1, 1024).rows
    generator = ktir.compile_generator(model, 1024)
    generator.generate(**prompts(2), max_new_tokens=1)
    held = generator.program.report().to_dict()["state_bytes"]
    assert row["state_bytes"] == pytest.approx(held, rel=0.01)


def test_a_context_of_an_odd_length_decodes_no_slower_than_a_longer_one():
    config = hf.LlamaConfig(num_hidden_layers=1, num_key_value_heads=8)
    steps = workloads_of(config, None, "float16")
    with mlir_context():
        costs = Costs(steps.skeleton, 1, "none", None, ktir.Target())
        odd, longer = (costs.of(steps.serving(32, n).next).ms for n in (1216, 2048))
    assert odd < longer


@pytest.mark.slow
def test_the_gaps_between_launches_count(tmp_path, capsys):
    (model := decoder("llama", num_hidden_layers=1)).config.save_pretrained(tmp_path)
    generator = ktir.compile_generator(model, 64)
    generator.generate(**prompts(9), max_new_tokens=2)
    gaps_ms = 0.366 * generator.program.entry("decode").report().to_dict()["launches"]
    rows = []
    for target in [], ["--target", "torch-spyre"]:
        cli.main(["size", str(tmp_path), "--cards", "1", "--context", "64", "--json", *target])
        rows += json.loads(capsys.readouterr().out)["rows"]
    assert rows[1]["next_token_ms"] - rows[0]["next_token_ms"] == pytest.approx(gaps_ms)
    assert rows[1]["next_token_bound"] == "launch gaps"


@pytest.fixture(scope="module")
def sizing():
    config = decoder("llama", intermediate_size=4096, num_hidden_layers=1).config
    return ktir.size(
        config, (1, 2, 3), 2, 64, target=ktir.Target(ddr_bytes=3 << 20), next_token_ms=1
    )


@pytest.mark.slow
def test_it_names_the_fewest_cards(sizing):
    one, two, three = sizing.rows
    assert (one["fits"], one["reason"], one["tokens_per_s"]) == (False, "memory", None)
    assert two["tokens_per_s"] == pytest.approx(2000 / two["next_token_ms"])
    assert two["joules_per_token"] == pytest.approx(150 / two["tokens_per_s"])
    assert three["fits"] and three["weight_bytes"] < one["weight_bytes"]
    assert sizing.to_dict()["fewest_cards"][0]["cards"] == 2
    assert "the fewest cards that meet the limits are 2" in str(sizing) and "modelled" in str(
        sizing
    )
    hasty = type(sizing)(sizing.rows, {"next_token_ms": two["next_token_ms"] / 2})
    assert hasty.to_dict()["fewest_cards"][0]["cards"] is None


@in_browser
def test_the_page(sizing, tmp_path):
    sizing.write_html(page := tmp_path / "size.html", title="<script>alert(1)</script>")
    document = Document(drawn(page.as_uri(), tmp_path))
    assert document.tags.count("circle") == 2 and document.tags.count("tr") == 4
    assert "<script>alert(1)" in document.text and "script" not in document.tags


def test_the_command_sizes_an_encoder(tmp_path, capsys):
    hf.BertConfig(hidden_size=64, num_attention_heads=1, num_hidden_layers=3).save_pretrained(
        tmp_path
    )
    assert (
        cli.main(["size", str(tmp_path), "--cards=1", "--batch=8", "--context=64,999", "--json"])
        == 0
    )
    short, long = json.loads(capsys.readouterr().out)["rows"]
    assert short["sequences_per_s"] == pytest.approx(8000 / short["first_token_ms"])
    assert "has 512 positions" in long["reason"]


@pytest.mark.parametrize(
    "bad",
    [
        *({"batch": 0}, {"batch": [[1]]}, {"cards": 9}, {"context": []}, {"model": None}),
        *({"quantize": "fp4"}, {"quantize": []}, {"quantize": [[]]}, {"next_token_ms": "3"}),
        *({"rate": 0}, {"rate": []}, {"rate": float("nan")}, {"prompt": 5}, {"trace": 3}),
        *({"output": 0, "rate": 1}, {"context": 64, "rate": 1}, {"cache_dtype": "fp4"}),
        {"dtype": "int8"},
    ],
)
def test_bad_values(bad):
    with pytest.raises(ktir.Error, match=next(iter(bad))):
        ktir.size(**{"model": hf.LlamaConfig()} | bad)


SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "vocab_size": 99}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tower", "more"),
    [
        (hf.LlavaConfig, hf.CLIPVisionConfig, {}),
        (hf.LlavaNextConfig, hf.SiglipVisionConfig, {"image_grid_pinpoints": [[32, 32], [64, 32]]}),
        (hf.Gemma3Config, hf.SiglipVisionConfig, {"mm_tokens_per_image": 4}),
    ],
)
def test_a_vision_language_model_is_sized_with_an_image(kind, tower, more):
    text = hf.Gemma3TextConfig if kind is hf.Gemma3Config else hf.LlamaConfig
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    text = text(**SMALL | heads | {"intermediate_size": 128}, num_hidden_layers=1)
    vision = tower(**SMALL, num_hidden_layers=2, image_size=32, patch_size=8)
    if kind is hf.LlavaNextConfig:
        more = more | {"vision_feature_select_strategy": "full"}
    cards = 2 if kind is hf.LlavaConfig else 1
    sizing = ktir.size(kind(text_config=text, vision_config=vision, **more), cards, 2, 64)
    (whole,), (alone,) = sizing.rows, ktir.size(text, cards, 2, 64).rows
    assert sizing.to_dict()["left_out"] == []
    for name in "state_bytes", "tokens_per_s":
        assert whole[name] == pytest.approx(alone[name], rel=0.02)
    assert whole["weight_bytes"] > alone["weight_bytes"] + 2 * 6 * 64 * 64  # a layer of the tower
    assert whole["first_token_ms"] > alone["first_token_ms"]


def test_a_part_that_is_not_sized_is_named():
    text = hf.Qwen2Config(**SMALL, num_hidden_layers=1, num_key_value_heads=1)
    audio = {"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 1}
    sizing = ktir.size(hf.Qwen2AudioConfig(text_config=text, audio_config=audio), 1, 1, 64)
    assert sizing.to_dict()["left_out"] == ["audio"] and str(sizing).startswith("Only the decoder")


@pytest.mark.slow
def test_an_adapter_is_sized_with_its_base_model(tmp_path):
    peft = pytest.importorskip("peft")
    base = decoder("llama", num_hidden_layers=3)
    base.config.save_pretrained(tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=64, target_modules=["o_proj"]))
    model.save_pretrained(tmp_path / "adapter")
    sources = base.config, model, tmp_path / "adapter"
    plain, adapted, saved = (ktir.size(each, 1, 1, 64).rows[0] for each in sources)
    assert adapted == saved and adapted["next_token_ms"] > plain["next_token_ms"]
    assert adapted["weight_bytes"] - plain["weight_bytes"] == pytest.approx(
        3 * 2 * 64 * 128 * 4, rel=0.01
    )
    model.merge_adapter()
    assert ktir.size(model, 1, 1, 64).rows == [plain]


@pytest.mark.slow
def test_a_context_past_a_change_of_rotary_frequencies():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    changing = decoder("llama", max_position_embeddings=32, rope_parameters=rope).config
    ours, plain = (ktir.size(x, 1, 1, 64).rows[0] for x in (changing, decoder("llama").config))
    assert ours["next_token_ms"] == pytest.approx(plain["next_token_ms"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"), [("t5", {"num_layers": 4}), ("bart", {"decoder_layers": 3})]
)
def test_an_encoder_decoder_agrees_with_its_generator(name, changes):
    model = decoder(name, **changes)
    (row,) = ktir.size(model.config, 1, 1, 128).rows
    generator = ktir.compile_generator(model, 128)
    with ktir.profile() as profile:
        generator.generate(**prompts(128), max_new_tokens=1)
    assert row["first_token_ms"] == pytest.approx(profile.to_dict()["time_us"] / 1000, rel=0.02)
    generator.generate(**prompts(128), max_new_tokens=2)
    name = next(name for name in generator.program.entries if name.startswith("decode"))
    decode = generator.program.entry(name).report().to_dict()
    assert row["next_token_ms"] == pytest.approx(decode["time_us"] / 1000, rel=0.02)
    assert row["state_bytes"] == pytest.approx(2 * decode["state_bytes"], rel=0.02)  # with `cross`


@pytest.mark.parametrize(
    "config",
    [
        hf.BertConfig(**SMALL, num_hidden_layers=1),
        hf.LlamaConfig(**SMALL, num_hidden_layers=1, architectures=["LlamaModel"]),
    ],
    ids=["bert", "embedder"],
)
def test_an_encoder_meets_no_limit_on_the_next_token(config):
    sizing = ktir.size(config, 1, 1, 64, next_token_ms=1000)
    assert sizing.rows[0]["sequences_per_s"] and "has no next token" in str(sizing)
    assert sizing.to_dict()["fewest_cards"][0]["cards"] is None


def test_a_quantised_checkpoint_is_named_by_its_format():
    fp8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
    tokens = fp8 | {"strategy": "token", "dynamic": True}
    groups = {"all": {"targets": ["Linear"], "weights": fp8, "input_activations": tokens}}
    scheme = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}
    config = hf.LlamaConfig(**SMALL, num_hidden_layers=1, quantization_config=scheme)
    sizing = ktir.size(config, 1, 1, 64)
    assert sizing.rows[0]["fits"] and sizing.rows[0]["format"] == "fp8"
    assert "float16" not in str(sizing)


def test_a_context_past_a_table_of_positions_is_refused():
    (row,) = ktir.size(hf.GPT2Config(n_layer=1), 1, 1, 2048).rows
    assert not row["fits"] and "has 1024 positions" in row["reason"]


@pytest.mark.slow
def test_an_fp8_cache_takes_about_half():
    config = decoder("llama", head_dim=128).config
    wide, narrow = (ktir.size(config, 1, 4, 256, cache_dtype=x).rows[0] for x in (None, "fp8"))
    assert narrow["state_bytes"] / wide["state_bytes"] == pytest.approx(0.5, abs=0.03)


def test_only_a_decoder_is_sized_under_load():
    with pytest.raises(ktir.UnsupportedError, match="only a decoder"):
        ktir.size(hf.BertConfig(**SMALL), rate=1)
