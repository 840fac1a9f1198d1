import json

import peft
import pytest
import torch
import transformers as hf

import ktir
from ktir.integrations.hugging_face.tuning import _depths
from ktir.tools import cli

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 512}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "length", "checkpointing", "options"),
    [
        ("full", 64, False, {}),  # whose peak is in the update
        ("lora", 256, False, {"cards": 2}),
        ("lora", 256, True, {"replicas": 2}),
    ],
)
def test_it_agrees_with_the_whole_models_step(method, length, checkpointing, options):
    config = hf.LlamaConfig(num_hidden_layers=9, use_cache=False, **SIZES)
    given = {"cards": 1, "checkpointing": checkpointing} | options
    (row,) = ktir.size(config, batch=4, context=length, train=method, **given).rows
    with torch.device("meta"):
        model, ids = hf.LlamaForCausalLM(config), torch.ones(4, length).long()
        if method == "lora":
            peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules="all-linear"), model)
    if checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(x for x in model.half().parameters() if x.requires_grad)
    batch = {"input_ids": ids, "attention_mask": ids.clone(), "labels": ids.clone()}
    report = ktir.compile_training(model, optimizer, kwargs=batch, **options).report().to_dict()
    time_ms = (report["time_us"] + report["collective_us"]) / 1000
    assert row["step_ms"] == pytest.approx(time_ms, rel=0.05)
    assert row["tokens_per_s"] == pytest.approx(4 * length * 1000 / row["step_ms"])
    for names in ["memory_bytes"], ["state_bytes"], ["weight_bytes", "state_bytes"]:
        assert sum(map(row.get, names)) == pytest.approx(sum(map(report.get, names)), rel=0.05)


@pytest.mark.parametrize(
    ("kinds", "depths"),
    [
        ("a" * 40, (3, 4)),
        ("ab" * 13, (4, 6)),
        ("dd" + "e" * 30, (5, 6)),
        ("aab" * 7 + "a", (4, 7)),
        ("a" * 7, (7,)),
        ("a" * 20 + "b", (21,)),
        ("", (0,)),
    ],
)
def test_the_layers_between_two_depths_repeat_to_the_end(kinds, depths):
    assert _depths(list(kinds)) == depths


@pytest.mark.slow
def test_the_command_says_which_method_fits(tmp_path, capsys):
    hf.BertConfig(num_hidden_layers=1, **SIZES | {"vocab_size": 32768}).save_pretrained(tmp_path)
    (tmp_path / "card.json").write_text(json.dumps({"ddr_bytes": 1 << 26}))
    flags = ["--cards", "1", "--context", "64", "--target", str(tmp_path / "card.json")]
    page = tmp_path / "size.html"
    assert not cli.main(["size", str(tmp_path), "--train", *flags, "--json", "-o", str(page)])
    found = json.loads(capsys.readouterr().out)
    assert [(x["train"], x["reason"]) for x in found["rows"]] == [
        ("full", "memory"),
        ("lora", None),
    ]
    assert [x["total_cards"] for x in found["fewest_cards"]] == [None, 1]
    assert "LoRA, batch 1, context 64: the fewest cards that fit are 1" in page.read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": "qlora"}, "train must be full or lora"),
        ({"train": True, "rate": 1}, "rate does not apply to training"),
        ({"train": True, "next_token_ms": 1}, "next_token_ms does not apply to training"),
        ({"train": True, "quantize": "int8"}, "quantize does not apply to training"),
        ({"train": True, "replicas": 0}, "replicas must be"),
        ({"train": True, "lora_rank": 0}, "lora_rank must be"),
        ({"train": True, "checkpointing": "yes"}, "checkpointing must be"),
        ({"replicas": 2}, "replicas applies only with train"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ktir.Error, match=message):
        ktir.size(hf.LlamaConfig(), **options)
