"""`ktir.size` for models that do not generate text, and for several on one card."""

import json
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch import nn

import ktir
from helpers.decoders import decoder
from ktir.tools import cli

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
VISION = SMALL | {"num_hidden_layers": 3, "image_size": 32, "patch_size": 8}
DEMO = f"{Path(__file__).parents[2]}/examples/demo.py:block"


def scorer():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU()).half(), torch.ones(4, 64).half()


def assert_agrees(row, program):
    report = program.report().to_dict()
    assert row["first_token_ms"] * 1000 == pytest.approx(report["time_us"])
    assert row["memory_bytes"] == pytest.approx(report["memory_bytes"], rel=0.01)
    assert row["sequences_per_s"] == pytest.approx(1e6 * row["batch"] / report["time_us"])
    assert row["context"] is row["tokens_per_s"] is None


def test_a_vision_model_has_its_head_and_all_its_layers():
    model = hf.ViTForImageClassification(hf.ViTConfig(**VISION, num_labels=500)).half().eval()
    (row,) = ktir.size(model, cards=1, batch=3).rows
    assert_agrees(row, ktir.compile(model, torch.ones(3, 3, 32, 32).half()))


@pytest.mark.parametrize(
    "config",
    [
        hf.CLIPConfig(text_config=SMALL | {"num_hidden_layers": 1}, vision_config=VISION),
        hf.PatchTSTConfig(num_hidden_layers=1),
    ],
    ids=["clip", "series"],
)
def test_other_configs_give_their_inputs(config):
    assert ktir.size(config, cards=1).rows[0]["sequences_per_s"] > 0


@pytest.mark.parametrize("source", [scorer, scorer()], ids=["factory", "tuple"])
def test_an_example_is_sized_at_its_own_batch_or_at_others(source):
    (own,), (other,) = (ktir.size(source, 1, batch).rows for batch in (None, 640))
    for row, batch in (own, 4), (other, 640):
        assert_agrees(row, ktir.compile(scorer()[0], torch.ones(batch, 64).half()))


@pytest.mark.slow
def test_models_share_a_card():
    models = [scorer, decoder("llama").config]
    small, large = (ktir.size(models[0], 1, 2).rows[0], ktir.size(models[1], 1, 2, 64).rows[0])
    (row,) = ktir.size(models, 1, 2, 64).rows
    assert [each["name"] for each in row["models"]] == ["Sequential", "llama"]
    for name in "memory_bytes", "first_token_ms":
        assert row[name] == pytest.approx(small[name] + large[name])
    assert row["tokens_per_s"] == large["tokens_per_s"]
    tight = ktir.Target(ddr_bytes=large["memory_bytes"] + 128)
    assert ktir.size(models, 1, 2, 64, target=tight).rows[0]["reason"] == "memory"


def test_each_model_in_a_list_takes_the_patterns_that_match_it():
    def block(first, second):
        layers = OrderedDict({first: nn.Linear(128, 256), second: nn.Linear(256, 128)})
        return nn.Sequential(layers).half(), torch.ones(4, 128).half()

    models = [block("up", "down"), block("wide", "narrow"), block("a", "b")]
    plans = [{"up": "colwise"}, {"wide": "rowwise", "narrow": "colwise"}, None]
    (row,) = ktir.size(models, cards=2, tp_plan=plans[0] | plans[1]).rows
    for found, model, plan in zip(row["models"], models, plans, strict=True):
        (alone,) = ktir.size(model, cards=2, tp_plan=plan).rows
        assert all(found[name] == alone[name] for name in ("first_token_ms", "weight_bytes"))
    assert row["models"][1]["first_token_ms"] > row["models"][2]["first_token_ms"]
    (row,) = ktir.size(models, cards=2, tp_plan=plans[0] | {"typo": "rowwise"}).rows
    assert "'typo', which matches no module" in row["reason"]


def test_the_command_takes_factories(capsys, tmp_path):
    page = tmp_path / "size.html"
    assert cli.main(["size", DEMO, DEMO, "--cards", "1", "--json", "-o", str(page)]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert row["first_token_ms"] == 2 * row["models"][0]["first_token_ms"]
    assert "context None" not in page.read_text()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.ReLU(), {}, "no example of a batch"),
        ([], {}, "empty"),
        (scorer, {"context": 64}, "context applies only"),
        (scorer, {"rate": 1}, "needs one Hugging Face model of text"),
        (hf.Wav2Vec2Config(num_hidden_layers=1), {}, "size of input_values"),
    ],
)
def test_what_cannot_be_sized_is_refused(model, options, message):
    with pytest.raises(ktir.Error, match=message):
        ktir.size(model, **options)
