"""Makes up the arguments of a model from the names of its parameters."""

import inspect

import torch
from torch.utils._pytree import tree_map_only

from helpers.architectures.shrinking import SIDE

TOKENS = 12


def _takes(function):
    return inspect.signature(function).parameters


def _noise(*shape):
    return torch.randn(shape).half()


def _setting(config, *names):
    """The first of these that the config has, or one of its parts."""
    parts = [config, *(getattr(config, part) for part in config.sub_configs)]
    return next(filter(None, (getattr(x, name, None) for name in names for x in parts)), None)


def _images(model, takes):
    config = model.config
    if "image_grid_thw" in takes:  # Each row is a patch of two frames.
        grid = torch.tensor([[1, 4, 4]] * 2)
        return {"pixel_values": _noise(32, 3 * 2 * 8 * 8), "image_grid_thw": grid}
    if hasattr(config, "image_grid_pinpoints"):  # The whole image, and one tile.
        sizes = torch.tensor([[SIDE, SIDE]] * 2)
        return {"pixel_values": _noise(2, 2, 3, SIDE, SIDE), "image_sizes": sizes}
    if hasattr(config, "num_frames"):
        return {"pixel_values": _noise(2, config.num_frames, 3, SIDE, SIDE)}
    if "pixel_attention_mask" not in takes:
        return {"pixel_values": _noise(2, 3, SIDE, SIDE)}
    given = {"pixel_values": _noise(2, 1, 3, SIDE, SIDE)}
    if "fine_route" in takes:  # Its mask is over tiles, and has no default.
        given["pixel_attention_mask"] = torch.ones(2, 1, dtype=torch.bool)
    return given


def _sound(model, takes):
    config = model.config
    bins = _setting(
        config,
        "input_dim",
        "feature_projection_input_dim",
        "num_mel_bins",
        "input_feat_per_channel",
    )
    name = "input_features" if "input_features" in takes else "input_values"
    if bins is None:
        return {name: _noise(2, 4000)}
    if _setting(config, "subsample_layers"):  # Two frames are stacked, each with its deltas.
        bins *= 4
    time_is_last = _setting(config, "num_mel_bins") and _setting(config, "max_source_positions")
    return {name: _noise(2, bins, 64) if time_is_last else _noise(2, 64, bins)}


def _series(model, takes):
    config = model.config
    if "past_time_features" not in takes:
        channels = [] if "freq" in takes else [getattr(config, "num_input_channels", 1)]
        given = {"past_values": _noise(2, config.context_length, *channels)}
        if "freq" in takes:
            given["past_values_padding"] = torch.zeros(2, config.context_length).half()
            given["freq"] = torch.zeros(2, 1, dtype=torch.long)
        return given
    past, future = config.context_length + max(config.lags_sequence), config.prediction_length
    return {
        "past_values": _noise(2, past),
        "past_time_features": _noise(2, past, config.num_time_features),
        "past_observed_mask": torch.ones(2, past).half(),
        "future_values": _noise(2, future),
        "future_time_features": _noise(2, future, config.num_time_features),
    }


def _text(model, takes, media):
    """Each text starts with a place for each embedding of its image or sound."""
    config, given = model.config, {}
    ids = torch.randint(4, 250, (2, TOKENS))
    medium = "image" if "pixel_values" in media else "audio"
    if media and (place := getattr(config, f"{medium}_token_id", None)):
        if embed := getattr(model, f"get_{medium}_features", None):
            output = embed(**media, return_dict=True)
            found = (
                output.pooler_output
                if "pooler_output" in output
                else output.deepstack_features[0][1]
            )
        else:
            found = model.audio_tower(**media).last_hidden_state
            given["feature_attention_mask"] = torch.ones(2, 64, dtype=torch.long)
        size = sum(x.numel() for x in found) // config.get_text_config().hidden_size
        ids = torch.cat([torch.full((2, size // 2), place), ids], 1)
        if "mm_token_type_ids" in takes:
            given["mm_token_type_ids"] = (ids == place).long()
    given |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    given["attention_mask"][1, -3:] = 0
    if "bbox" in takes:
        given["bbox"] = torch.randint(0, 500, (*ids.shape, 4)).sort().values
    return given


def _diffusion(model, takes):
    config = model.config
    width = config.get("joint_attention_dim") or config.get("cross_attention_dim")
    image = (16, config.in_channels) if "img_ids" in takes else (config.in_channels, 16, 16)
    known = {
        next(iter(takes)): _noise(2, *image),
        "timestep": torch.tensor([0.25, 0.5]).half()
        if "img_ids" in takes
        else torch.tensor([9, 700]),
        "encoder_hidden_states": width and _noise(2, TOKENS, width),
        "pooled_projections": _noise(2, config.get("pooled_projection_dim", 0)),
        "class_labels": torch.tensor([1, 7])
        if config.get("norm_type") == "ada_norm_zero"
        else None,
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, 4, 4))).half(),
        "txt_ids": torch.zeros(TOKENS, 3).half(),
    }
    return {name: x for name, x in known.items() if name in takes and x is not None}


@torch.no_grad()
def inputs(model):
    """A batch of two; the second text is padded."""
    takes, given = _takes(model.forward), {}
    if type(model).__module__.startswith("diffusers."):
        return _diffusion(model, takes)
    if "pixel_values" in takes:
        given = _images(model, takes)
    elif "input_features" in takes or "input_values" in takes:
        given = _sound(model, takes)
    elif "past_values" in takes:
        given = _series(model, takes)
    if "input_ids" in takes:
        given |= _text(model, takes, given)
    if "decoder_input_ids" in takes:
        given["decoder_input_ids"] = torch.randint(4, 250, (2, 5))
    if "use_cache" in takes:
        given["use_cache"] = False
    return tree_map_only(
        torch.Tensor, lambda x: x.to(model.dtype) if x.is_floating_point() else x, given
    )
