"""Builds a tiny model of an architecture, with random weights."""

import importlib
import inspect

import torch
import transformers as hf

from helpers.architectures.catalogue import FAMILY
from helpers.architectures.shrinking import SIDE, VOCABULARY, shrink

_LATENT = {"num_key_value_heads": 4, "head_dim": 8, "num_experts_per_tok": 2}
_STAGES = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2]}
_RESNET = {
    "model_type": "resnet",
    "embedding_size": 16,
    "hidden_sizes": [16, 32, 32, 64],
    "depths": [1] * 4,
    "out_features": ["stage3", "stage4"],
}
_ROTARY = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
_TILES = {"image_grid_pinpoints": [[SIDE, SIDE]]}
_FORECAST = {"prediction_length": 8, "context_length": 16, "num_time_features": 2}
SPECIAL = {
    "gpt_neo": {
        "attention_types": [[["global", "local"], 1]],
        "attention_layers": ["global", "local"],
    },
    "nemotron": {"num_key_value_heads": 2},
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "minicpm3"], _LATENT),
    "hunyuan_v1_moe": {"head_dim": 16, "moe_topk": 2},
    "mamba2": {"num_heads": 8},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "hybrid_layer_ids": [1]},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0, "mask_token_id": 3},
    "mobilebert": {"intra_bottleneck_size": 64},
    "funnel": {"architectures": ["FunnelModel"]},
    "lilt": {"hidden_size": 96},
    "layoutlmv3": {"input_size": SIDE},
    **dict.fromkeys(["swin", "swinv2"], _STAGES),
    "focalnet": {"embed_dim": 16},
    "convnext": {"patch_size": 2},
    "convnextv2": {"patch_size": 2},
    "efficientnet": {
        "width_coefficient": 0.25,
        "depth_coefficient": 0.25,
        "hidden_dim": 320,
        "in_channels": [32, 16, 24, 40, 80, 112, 192],
    },
    **{name: {"depth_multiplier": 0.25} for name in ("mobilenet_v1", "mobilenet_v2")},
    "mobilevitv2": {"width_multiplier": 0.25, "output_stride": 16},
    "cvt": {"depth": [1, 2, 3]},
    "levit": {"patch_size": 16, "key_dim": [16] * 3},
    **{
        name: {"backbone_config": _RESNET}
        for name in ("detr", "conditional_detr", "deformable_detr", "table-transformer")
    },
    "moonshine": {"encoder_num_key_value_heads": 4, "decoder_num_key_value_heads": 4},
    "audio-spectrogram-transformer": {"num_mel_bins": 32},
    "granite_speech5_ctc": {"encoder_config": {"num_key_value_heads": 4}},
    "granite_speech": {"window_size": 15},
    "granite_speech_plus": {
        "window_size": 15,
        "encoder_config": {"cat_hidden_layers": [1]},
        "projector_config": {"encoder_hidden_size": 128},
    },
    "voxtral": {"audio_token_id": VOCABULARY - 1},
    "qwen2_vl": {"text_config": _ROTARY},
    "qwen2_5_vl": {"text_config": _ROTARY, "vision_config": {"window_size": 16}},
    "qwen3_vl": {"text_config": _ROTARY},
    "llava_next": _TILES,
    "llava_onevision": _TILES,
    "granite4_vision": {**_TILES, "downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]},
    "patchtsmixer": {"num_patches": 8},
    **dict.fromkeys(["time_series_transformer", "autoformer"], _FORECAST),
    "timesfm": {"context_length": 128},
    "tsfm_public.FlowStateForPrediction": {"prediction_length": 8},
    "diffusers.FluxTransformer2DModel": {"axes_dims_rope": (4, 6, 6)},
}
"""The settings that their names alone do not decide. They override those of `shrink`."""

FLOAT32 = (
    "fnet",
    "autoformer",
    "tsfm_public.FlowStateForPrediction",
)
"""PyTorch itself cannot run these in float16."""


def _merged(settings, special):
    """Settings that name their own model type stand alone."""
    return ({} if "model_type" in special else settings) | {
        name: _merged(settings.get(name) or {}, value) if isinstance(value, dict) else value
        for name, value in special.items()
    }


def _maker(name):
    """Gives the default settings of an architecture, and what makes a model from settings."""
    library, _, title = name.rpartition(".")
    if library == "diffusers":
        kind = getattr(importlib.import_module(library), title)
        defaults = {k: x.default for k, x in inspect.signature(kind).parameters.items()}
        return defaults, lambda settings: kind(**settings)
    if library:
        kind = getattr(importlib.import_module(library), title)
        default = kind.config_class()
    else:
        default = hf.AutoConfig.for_model(name)
        decodes = FAMILY.get(name) in ("causal", "moe", "ssm") and not default.is_encoder_decoder
        kind = (hf.AutoModelForCausalLM if decodes else hf.AutoModel).from_config
    return default.to_dict(), lambda settings: kind(type(default)(**settings))


def build(name):
    defaults, make = _maker(name)
    small = {k: x for k, x in shrink(defaults).items() if x != defaults.get(k)}
    settings = _merged(small, SPECIAL.get(name, {}))
    with torch.device("meta"):
        if sum(x.numel() for x in make(settings).parameters()) > 30e6:
            raise ValueError("not tiny: add an entry to SPECIAL")
    torch.manual_seed(0)
    model = make(settings)
    for parameter in model.parameters():  # Zero biases and near-uniform attention hide faults.
        parameter.data += 0.05 * torch.randn_like(parameter)
    if name in ("mobilenet_v1", "mobilenet_v2", "efficientnet", "mobilevit", "mobilevitv2"):
        # Untrained statistics make the output vanish.
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                module.weight.data.fill_(1)
        model.train()(torch.randn(32, 3, 32, 32))
    return model.eval() if name in FLOAT32 else model.eval().half()
