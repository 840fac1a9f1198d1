"""Hugging Face models, unmodified: tiny ones from configs, and the real checkpoints.

Each builder gives (model, keyword arguments), in float16 unless another dtype is asked for.
"""

import torch
import transformers as hf

TEXT = (
    "The river had been rising for three days before anyone in the village thought to move the "
    "boats. By then the lower meadow was a lake, and the old stone bridge stood in it like a "
    "table in a flooded kitchen. The miller, who had seen worse, carried his sacks upstairs one "
    "at a time and said nothing. His daughter counted the steps that were still dry each morning, "
    "and wrote the number on the wall beside the door. On the fourth day the rain stopped, the "
    "wind turned to the east, and the whole valley smelled of mud and apples. Nobody who lived "
    "there ever spoke of that autumn again without first looking out of the window at the sky."
)

_ENCODER = {"hidden_size": 96, "num_attention_heads": 3, "intermediate_size": 160}
_ENCODER |= {"num_hidden_layers": 2}
_DECODER = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
_DECODER |= {"intermediate_size": 200, "num_hidden_layers": 2, "vocab_size": 301}
_WHISPER = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 96}.items()
} | {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}


def _ids(length):
    return torch.randint(1, 300, (1, length))


def _padded(length, real):
    return {"input_ids": _ids(length), "attention_mask": (torch.arange(length) < real)[None].long()}


_TINY = {
    "bert": lambda: (hf.BertModel(hf.BertConfig(vocab_size=301, **_ENCODER)), _padded(20, 13)),
    "gpt2": lambda: (
        hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=301, n_embd=128, n_layer=2, n_head=2, n_positions=32)
        ),
        {"input_ids": _ids(19)},
    ),
    "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER)), _padded(19, 15)),
    "granite": lambda: (
        hf.GraniteForCausalLM(
            hf.GraniteConfig(
                embedding_multiplier=12.0,
                residual_multiplier=0.22,
                attention_multiplier=1 / 32,
                logits_scaling=16.0,
                **_DECODER,
            )
        ),
        {"input_ids": _ids(19)},
    ),
    "vit": lambda: (
        hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, **_ENCODER)),
        {"pixel_values": torch.randn(1, 3, 32, 32)},
    ),
    "resnet": lambda: (
        hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 80], depths=[1, 1], num_labels=10)
        ),
        {"pixel_values": torch.randn(1, 3, 32, 32)},
    ),
    "t5": lambda: (
        hf.T5ForConditionalGeneration(
            hf.T5Config(vocab_size=301, d_model=64, d_kv=32, d_ff=96, num_layers=1, num_heads=2)
        ),
        {**_padded(14, 11), "decoder_input_ids": _ids(5)},
    ),
    "bart": lambda: (
        hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=301, d_model=64, **_WHISPER)),
        {**_padded(14, 11), "decoder_input_ids": _ids(5)},
    ),
    "whisper": lambda: (
        hf.WhisperForConditionalGeneration(
            hf.WhisperConfig(vocab_size=301, d_model=64, max_source_positions=25, **_WHISPER)
        ),
        {"input_features": torch.randn(1, 80, 50), "decoder_input_ids": _ids(5)},
    ),
}
TINY = tuple(_TINY)

CHECKPOINTS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "vit": "google/vit-base-patch16-224",
    "resnet": "microsoft/resnet-50",
    "t5": "google-t5/t5-small",
    "whisper": "openai/whisper-tiny",
}
_CLASSES = {
    **dict.fromkeys(("minilm", "bert"), "AutoModel"),
    **dict.fromkeys(("distilgpt2", "smollm2"), "AutoModelForCausalLM"),
    **dict.fromkeys(("vit", "resnet"), "AutoModelForImageClassification"),
    "t5": "AutoModelForSeq2SeqLM",
    "whisper": "AutoModelForSpeechSeq2Seq",
}


def _cast(inputs, dtype):
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def tiny(name, dtype=torch.float16):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, inputs = _TINY[name]()
    return model.eval().to(dtype), _cast(inputs, dtype)


def checkpoint(name, dtype=torch.float16, tokens=128, padding=0):
    model = getattr(hf, _CLASSES[name]).from_pretrained(CHECKPOINTS[name], dtype=dtype).eval()
    return model, checkpoint_inputs(name, dtype, tokens, padding)


def checkpoint_inputs(name, dtype=torch.float16, tokens=128, padding=0, seed=0):
    """With `padding`, that many of the tokens are masked out. A seed rotates the sentences."""
    path, noise = CHECKPOINTS[name], torch.Generator().manual_seed(seed)
    if name in ("vit", "resnet"):
        inputs = {"pixel_values": torch.randn(1, 3, 224, 224, generator=noise)}
    elif name == "whisper":
        prompt = torch.tensor([[50258, 50259, 50359, 50363]])
        features = torch.randn(1, 80, 3000, generator=noise)
        inputs = {"input_features": features, "decoder_input_ids": prompt}
    else:
        sentences = TEXT.split(". ")
        text = ". ".join(sentences[seed:] + sentences[:seed])
        ids = hf.AutoTokenizer.from_pretrained(path)(text, return_tensors="pt").input_ids
        inputs = {"input_ids": ids[:, :tokens]}
        if padding:
            inputs["attention_mask"] = (torch.arange(tokens) < tokens - padding)[None].long()
        if name == "t5":
            inputs["decoder_input_ids"] = ids[:, : tokens // 4]
    return _cast(inputs, dtype)


def granite_8b(tokens=128, layers=40):
    """The shapes of Granite 3 8B, on the meta device."""
    config = hf.GraniteConfig(
        vocab_size=49159,
        hidden_size=4096,
        intermediate_size=12800,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        attention_multiplier=1 / 128,
        logits_scaling=16.0,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model = hf.GraniteForCausalLM(config).eval().half()
        return model, {"input_ids": torch.zeros(1, tokens, dtype=torch.long)}
