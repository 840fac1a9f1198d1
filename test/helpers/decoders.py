"""Tiny models of each kind that generates, with weights large enough to make tokens differ."""

import copy

import torch
import transformers as hf

_SIZES = {"hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16}
_SIZES |= {"intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 301}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_SIDES = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 96}.items()
} | {"d_model": 64, "vocab_size": 301, "decoder_start_token_id": 1, "init_std": 0.08}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 32}

CONFIGS = {
    "llama": _SIZES,
    "granite": _SIZES | {"tie_word_embeddings": True, "residual_multiplier": 0.5},
    "qwen2": _SIZES,
    "gpt2": {"vocab_size": 301, "n_embd": 128, "n_layer": 2, "n_head": 2},
    "gpt_neo": {"vocab_size": 301, "hidden_size": 128, "num_layers": 2, "num_heads": 2}
    | {"attention_types": [[["global", "local"], 1]], "window_size": 12},
    "mistral": _SIZES | {"sliding_window": 12},
    "gemma2": _SIZES | {"sliding_window": 12},
    "mixtral": _SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoehybrid": _SIZES
    | _MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "mamba_proj_bias": True}
    | {"shared_intermediate_size": 128, "position_embedding_type": "rope"},
    "mamba2": {"hidden_size": 128, "num_hidden_layers": 2, "vocab_size": 301, "chunk_size": 32}
    | {"num_heads": 4, "head_dim": 64, "state_size": 16, "n_groups": 1},
    "t5": {"vocab_size": 301, "d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 2}
    | {"num_heads": 2, "decoder_start_token_id": 0},
    "bart": _SIDES | {"forced_eos_token_id": None},
}


def decoder(name, **changes):
    config = hf.AutoConfig.for_model(name, **CONFIGS.get(name, _SIZES) | _TOKENS | changes)
    config.initializer_range = 0.06
    kind = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return kind.from_config(config).eval().half()


def prompts(*lengths, left=True):
    ids = torch.randint(2, 300, (len(lengths), max(lengths)), generator=torch.manual_seed(1))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def assert_generates_as_pytorch(generator, model, inputs, count=4, limit=2e-2, **options):
    """Logits agree until the first token that differs, which only a near tie may explain."""
    options |= {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    wide = {name: x.float() if x.is_floating_point() else x for name, x in inputs.items()}
    ours = generator.generate(**inputs, **options)
    theirs = copy.deepcopy(model).float().generate(**wide, **options)
    for compared, (a, b) in enumerate(zip(ours.logits, theirs.logits, strict=False), start=1):
        difference = (a - b).abs().max()
        assert difference <= limit * b.abs().max(), f"step {compared}"
        if not torch.equal(a.argmax(-1), b.argmax(-1)):
            return compared
    assert torch.equal(ours.sequences, theirs.sequences)
    return compared
