"""Tiny float16 models of 105 Hugging Face architectures, with inputs."""

import inspect

import torch
import transformers as hf

TOKENS = 12
FAMILIES = {
    "causal": "llama granite mistral qwen2 qwen3 gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj "
    "gpt_bigcode opt bloom falcon mpt olmo2 starcoder2 cohere stablelm glm4 "
    "codegen xglm smollm3 bitnet gpt_neo",
    "moe": "mixtral granitemoe gpt_oss qwen2_moe qwen3_moe olmoe deepseek_v3 llama4_text phimoe "
    "switch_transformers",
    "ssm": "mamba mamba2 granitemoehybrid bamba jamba falcon_h1 lfm2 "
    "qwen3_next rwkv recurrent_gemma",
    "encoder": "bert roberta xlm-roberta distilbert albert electra deberta deberta-v2 mpnet "
    "modernbert longformer big_bird convbert roformer esm layoutlm "
    "mobilebert fnet nystromformer ibert",
    "seq2seq": "t5 mt5 bart marian pegasus m2m_100 longt5 led",
    "vision": "vit deit beit dinov2 swin swinv2 convnext resnet mobilenet_v2 segformer yolos "
    "efficientnet detr",
    "speech": "whisper wav2vec2 hubert wavlm wav2vec2-conformer speech_to_text moonshine "
    "audio-spectrogram-transformer",
    "multimodal": "clip siglip blip llava paligemma qwen2_vl idefics3",
    "series": "patchtst patchtsmixer",
}
FAMILY = {name: family for family, names in FAMILIES.items() for name in names.split()}
SIZES = {
    64: "hidden_size d_model n_embd dim embedding_size pooler_hidden_size projection_dim "
    "attention_hidden_size lru_width projection_size",
    128: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim n_inner "
    "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size "
    "intermediate_size_mlp ffn_hidden_size",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_key_value_heads num_experts_per_tok encoder_num_hidden_layers "
    "decoder_num_hidden_layers",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_local_experts num_experts n_routed_experts "
    "encoder_num_attention_heads decoder_num_attention_heads encoder_num_key_value_heads "
    "decoder_num_key_value_heads",
    16: "head_dim d_kv",
    256: "vocab_size decoder_vocab_size",
}
SMALL = {key: size for size, keys in SIZES.items() for key in keys.split()}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 8}
SWIN = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4, "patch_size": 4}
WAVE = {"conv_dim": (32,) * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
SPECIAL = {
    "gptj": {"rotary_dim": 8},
    "codegen": {"rotary_dim": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "deepseek_v3": {
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
        "kv_lora_rank": 16,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "head_dim": 8,
        "num_key_value_heads": 4,
    },
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 8},
    "granitemoehybrid": dict(MAMBA, layer_types=["mamba", "attention"]),
    "bamba": dict(MAMBA, attn_layer_indices=[1]),
    "falcon_h1": dict(MAMBA, mamba_d_ssm=128),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "longformer": {"attention_window": 4},
    "led": {"attention_window": 4},
    "esm": {"vocab_size": 256, "pad_token_id": 0, "mask_token_id": 3},
    "swin": SWIN,
    "swinv2": SWIN,
    "convnext": {"patch_size": 2, "hidden_sizes": [16, 32, 32, 64], "depths": [1] * 4},
    "resnet": {"hidden_sizes": [16, 32, 32, 64], "depths": [1] * 4},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "detr": {
        "num_queries": 5,
        "backbone_config": {
            "model_type": "resnet",
            "embedding_size": 16,
            "hidden_sizes": [16, 32, 32, 64],
            "depths": [1] * 4,
            "out_features": ["stage4"],
        },
    },
    "yolos": {"image_size": [32, 32], "num_detection_tokens": 5},
    "whisper": {"max_source_positions": 32},
    "audio-spectrogram-transformer": {"max_length": 64, "num_mel_bins": 32},
    "idefics3": {"scale_factor": 2},
    **dict.fromkeys(["wav2vec2", "hubert", "wavlm", "wav2vec2-conformer"], WAVE),
}


def shrink(config):
    """The keyword arguments that make this config's class tiny."""
    small = {}
    for key, value in config.to_dict().items():
        if key in config.sub_configs and hasattr(getattr(config, key), "to_dict"):
            sub = getattr(config, key)
            small[key] = dict(shrink(sub), model_type=sub.model_type)
        elif type(value) is int and key in SMALL:
            small[key] = SMALL[key]
        elif type(value) is int and key.endswith(("token_id", "token_index")) and value > 255:
            small[key] = 255 if "image" in key else 2
        elif type(value) is int and key in ("image_size", "patch_size"):
            small[key] = {"image_size": 32, "patch_size": 8}[key]
    return small


def build(name):
    torch.manual_seed(0)
    options = shrink(hf.AutoConfig.for_model(name)) | SPECIAL.get(name, {})
    if name == "qwen2_vl":
        options["text_config"]["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": 1e4,
            "mrope_section": [2, 3, 3],
        }
        options["vision_config"] |= {"depth": 2, "embed_dim": 32}
    config = hf.AutoConfig.for_model(name, **options)
    decoder = FAMILY.get(name) in ("causal", "moe", "ssm") and not config.is_encoder_decoder
    auto = hf.AutoModelForCausalLM if decoder else hf.AutoModel
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > 60e6:
            raise ValueError("not tiny: add an entry to SPECIAL")
    model = auto.from_config(config)
    for parameter in model.parameters():  # Zero biases and near-uniform attention hide faults.
        parameter.data += 0.05 * torch.randn_like(parameter)
    if name in ("mobilenet_v2", "efficientnet"):  # Untrained statistics make the output vanish.
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                module.weight.data.fill_(1)
        model.train()(torch.randn(32, 3, 32, 32))
    return model.eval().half()


def inputs(model):
    """A batch of two; the second text is padded."""
    config, takes, given = model.config, inspect.signature(model.forward).parameters, {}
    main = model.main_input_name
    if "input_ids" in takes:
        given["input_ids"] = torch.randint(4, 250, (2, TOKENS))
        given["attention_mask"] = torch.ones(2, TOKENS, dtype=torch.long)
        given["attention_mask"][1, -3:] = 0
    if "pixel_values" in takes:
        given["pixel_values"] = torch.randn(2, 3, 32, 32).half()
        if "input_ids" in takes and hasattr(config, "image_token_id"):
            count = 4 if config.model_type in ("idefics3", "qwen2_vl") else 16
            image = torch.full((2, count), config.image_token_id)
            given["input_ids"] = torch.cat([image, given["input_ids"]], 1)
            given["attention_mask"] = torch.ones_like(given["input_ids"])
        if config.model_type == "idefics3":
            given["pixel_values"] = given["pixel_values"][:, None]
        if config.model_type == "qwen2_vl":
            given["pixel_values"] = torch.randn(32, 3 * 2 * 8 * 8).half()
            given["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 2)
            given["mm_token_type_ids"] = (given["input_ids"] == config.image_token_id).long()
    elif main == "input_features":
        shape = (2, 80, 64) if config.model_type == "whisper" else (2, 64, 80)
        given[main] = torch.randn(shape).half()
    elif main == "input_values":
        given[main] = torch.randn(
            (2, 64, 32)
            if hasattr(config, "max_length") and hasattr(config, "num_mel_bins")
            else (2, 4000)
        ).half()
    elif main == "past_values":
        given[main] = torch.randn(2, config.context_length, config.num_input_channels).half()
    if "decoder_input_ids" in takes:
        given["decoder_input_ids"] = torch.randint(4, 250, (2, 5))
    if "use_cache" in takes:
        given["use_cache"] = False
    return given
