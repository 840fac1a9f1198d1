"""`ktir verify --text`, on a tiny checkpoint whose tokens are letters."""

import json
import math

import pytest
import torch
import transformers as hf
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from ktir.tools.cli import main

TEXT = "the miller carried his sacks upstairs"
LETTERS = {letter: n for n, letter in enumerate(sorted(set(TEXT)))}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    config = hf.LlamaConfig(num_hidden_layers=1, vocab_size=32, initializer_range=0.2, **sizes)
    config.max_position_embeddings = 20
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    letters = Tokenizer(models.WordLevel(LETTERS, unk_token=" "))
    letters.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    hf.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    (folder / "text.txt").write_text(TEXT)
    (folder / "short.txt").write_text("t")
    return folder


@pytest.fixture
def verify(folder, capsys):
    def run(*flags, model=folder, text="text.txt"):
        status = main(["verify", str(model), "--text", str(folder / text), "--json", *flags])
        return status, json.loads(capsys.readouterr().out)

    return run


@torch.no_grad()
def test_every_token_but_the_first_is_predicted_once(folder, verify):
    status, found = verify("--seq", "19")
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([[LETTERS[letter] for letter in TEXT]])
    loss = sum(
        model(run, labels=run).loss * (run.numel() - 1) for run in (ids[:, :20], ids[:, 19:])
    )
    assert (status, found["tokens"]) == (0, len(TEXT) - 1)
    assert found["pytorch_perplexity"] == pytest.approx(math.exp(loss / (len(TEXT) - 1)), rel=1e-5)
    assert 0 < abs(found["perplexity"] / found["pytorch_perplexity"] - 1) < 5e-3


def test_a_perplexity_over_the_threshold_fails(verify, monkeypatch):
    figures = iter([11.0, 10.0] * 2)
    measure = "ktir.integrations.hugging_face.perplexity.perplexity"
    monkeypatch.setattr(measure, lambda *_: next(figures))
    assert [verify("--seq", "8", "--threshold", x)[0] for x in ("0.09", "0.11")] == [3, 0]


@pytest.mark.parametrize(
    ("flags", "given", "message"),
    [
        ([], {}, "only 20 positions"),
        ([], {"text": "short.txt"}, "at least 2 tokens"),
        ([], {"text": "absent.txt"}, "cannot read"),
        (["--meta"], {}, "cannot be combined with --meta"),
        ([], {"model": "examples/demo.py:block"}, "needs hf:NAME"),
    ],
)
def test_bad_requests(verify, flags, given, message):
    status, found = verify(*flags, **given)
    assert status == 1 and message in found["message"]


def test_an_encoder_has_no_perplexity(verify, tmp_path):
    hf.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path)
    assert "needs a causal language model" in verify(model=tmp_path)[1]["message"]
