"""Embeddings and reranking scores are those of the checkpoint in PyTorch, pooled its own way."""

import copy
import json

import pytest
import torch
import transformers as hf
from safetensors.torch import save
from vllm import PoolingParams

import ktir
from helpers.decoders import decoder

WORDS = [f"w{n}" for n in range(60)]
TEXTS = [" ".join(WORDS[n % 60] for n in range(0, 7 * count, 7)) for count in (1, 20, 70)]
TOKENIZER = hf.BertTokenizer(
    {word: n for n, word in enumerate(["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
)
PLAN = {"*.intermediate.dense": "colwise", "*.layer.0.output.dense": "rowwise"}


def encoder(kind, name="bert", **changes):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128}
    sizes |= {"num_hidden_layers": 1, "vocab_size": 65, "max_position_embeddings": 128}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(name, initializer_range=0.1, **sizes | changes)
    return kind.from_config(config).eval().half()


@torch.no_grad()
def in_pytorch(model, *texts):
    inputs = TOKENIZER(*texts, return_tensors="pt")
    if not hasattr(model.config, "type_vocab_size"):
        del inputs["token_type_ids"]
    return copy.deepcopy(model).float()(**inputs)[0][0]


def modules(mode, *more):
    """Gives the files in which sentence-transformers says what follows the model."""
    kinds = enumerate(["Transformer", "Pooling", *more])
    listed = [{"path": x, "type": f"sentence_transformers.models.{x}", "idx": n} for n, x in kinds]
    stated = {"modules.json": listed, "Pooling/config.json": {f"pooling_mode_{mode}": True}}
    return {name: json.dumps(x).encode() for name, x in stated.items()}


def assert_close(found, expected):
    error = float((torch.tensor(found) - expected).abs().max() / expected.abs().max())
    assert error <= 0.01


@pytest.mark.parametrize("options", [{}, {"cards": 2, "tp_plan": PLAN}], ids=["1", "2"])
def test_embeddings_follow_the_checkpoint_and_the_request(start, options):
    model, weight = encoder(hf.AutoModel, is_matryoshka=True), torch.randn(32, 64)
    files = modules("mean_tokens", "Dense", "Normalize")
    files["Dense/config.json"] = b'{"in_features": 64, "out_features": 32, "bias": false}'
    files["Dense/model.safetensors"] = save({"linear.weight": weight})
    llm = start(model, options, TOKENIZER, files, enforce_eager=False)
    with ktir.profile() as profile:
        for text, output in zip(TEXTS, llm.embed(TEXTS, use_tqdm=False), strict=True):
            expected = weight @ in_pytorch(model, text).mean(0)
            assert_close(output.outputs.embedding, expected / expected.norm())
    assert profile.to_dict()["calls"] == 3 and not profile.to_dict()["compilations"]
    params = PoolingParams(dimensions=8, use_activation=False)
    (output,) = llm.embed(TEXTS[-1], pooling_params=params, use_tqdm=False)
    assert_close(output.outputs.embedding, expected[:8])
    with pytest.raises(ValueError, match="not supported"):
        llm.encode(TEXTS, pooling_task="token_embed", use_tqdm=False)


def test_a_decoder_embeds_by_its_last_token(start):
    model = decoder("qwen2")
    llm = start(model, {"cards": 2}, TOKENIZER, runner="pooling")
    ids = torch.randint(300, (600,), generator=torch.manual_seed(0))  # more than one step's tokens
    (output,) = llm.embed({"prompt_token_ids": ids.tolist()}, use_tqdm=False)
    expected = model.float().model(ids[None])[0][0, -1].detach()
    assert_close(output.outputs.embedding, expected / expected.norm())


@pytest.mark.parametrize(
    ("name", "options"), [("bert", {"cards": 2, "tp_plan": PLAN}), ("xlm-roberta", {})]
)
def test_reranking(start, name, options):
    model = encoder(hf.AutoModelForSequenceClassification, name, num_labels=1)
    llm = start(model, options, TOKENIZER)
    found = [x.outputs.score for x in llm.score(TEXTS[1], TEXTS, use_tqdm=False)]
    expected = torch.cat([in_pytorch(model, TEXTS[1], text) for text in TEXTS])
    assert_close(torch.tensor(found).logit().tolist(), expected)
    assert llm.model_config.max_model_len == {"bert": 128, "xlm-roberta": 126}[name]


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        (modules("max_tokens"), {}, "pools by neither"),
        (
            modules("cls_token", "Dense")
            | {"Dense/config.json": b'{"in_features": 64, "out_features": 32}'},
            {},
            "dense layers",
        ),
        (
            {},
            {"hf_overrides": {"architectures": ["BertSpladeSparseEmbeddingModel"]}},
            "has no Bert",
        ),
        ({}, {"convert": "classify"}, "no head"),
        ({}, {"hf_overrides": {"architectures": ["BertForSequenceClassification"]}}, "lacks"),
    ],
)
def test_a_checkpoint_that_would_give_other_numbers_is_refused(start, files, flags, message):
    with pytest.raises(ktir.Error, match=message):
        start(encoder(hf.AutoModel), {}, TOKENIZER, files, **flags)
