"""Makes the config of any model tiny, by the names of its settings and never by its type."""

import re

VOCABULARY, SIDE = 256, 32
"""Text has so many kinds of token, and an image so many pixels along each side."""

_BY_ENDING = {
    64: "hidden_size d_model n_embd dim embedding_size emb_size lru_width projection_size "
    "max_length context_length",
    128: "intermediate_size intermediate_size_mlp d_ff ffn_dim n_inner d_inner mlp_dim "
    "ffn_hidden_size feedforward_dim dim_feedforward mamba_d_ssm",
    2: "layers n_layer depth num_key_value_heads kv_n_heads num_experts_per_tok n_group "
    "linear_num_key_heads scale_factor attn_layer_period num_conv_pos_embedding_groups moe_k",
    4: "heads n_head experts num_query_groups window_size attention_window num_frames "
    "mm_tokens_per_image",
    1: "first_k_dense_replace num_dense_layers topk_group n_groups attn_layer_offset "
    "num_sparse_encoder_layers num_sparse_decoder_layers layers_per_block",
    8: "rotary_dim qk_rope_head_dim chunk_size mamba_n_heads n_mamba_heads mamba_num_heads "
    "coordinate_size context_size sliding_window num_groups",
    16: "head_dim headdim d_kv d_head dim_head kv_channels state_size d_state rank shape_size "
    "num_conv_pos_embeddings hidden_size_per_layer_input "
    "groups_width image_seq_length sample_size",
    5: "num_queries num_detection_tokens",
    0: "num_kv_shared_layers",
    VOCABULARY: "vocab_size vocab_size_per_layer_input num_hash_buckets",
    SIDE: "image_size max_source_positions",
    None: "no_rope_layers type_vocab_size num_feat_extract_layers input_dim",
}
SIZES = {end: size for size, ends in _BY_ENDING.items() for end in ends.split()}
"""The size for a setting, by the longest of these that ends its name. None leaves it alone."""

_WIDTHS = re.compile(r"(hidden_sizes|embed_dim|in_channels|block_out_channels)$")
_LAYER_KINDS = re.compile(r"(?<!mtp_)(layer_types|layers_block_type)$")
_LAYER_NUMBERS = re.compile(r"(_indexes|_layer_ids|_layers|layer_indices|backbone_out_indices)$")


def _size(name, value):
    if type(value) is not int:
        return value
    if name.endswith(("token_id", "token_index")):
        is_media = name.startswith(("image", "audio"))
        return VOCABULARY - 1 if is_media else 2 if value >= VOCABULARY else value
    if name == "patch_size":
        return min(value, 8)
    ends = [end for end in SIZES if f"_{name}".endswith(f"_{end}")]
    size = SIZES[max(ends, key=len)] if ends and value > 0 else None
    return value if size is None else size


def _sizes(name, values, depth):
    """A list has an entry for each stage of a network, or the numbers of some layers."""
    if not values or any(type(x) is not int for x in values):
        return values
    if _WIDTHS.search(name):
        return [max(16, 64 * x // max(values) // 16 * 16) for x in values]
    if name in ("depths", "block_sizes", "num_encoder_blocks", "num_decoder_blocks"):
        return [min(x, 1 if n else 2) for n, x in enumerate(values)]
    if name in ("num_heads", "num_attention_heads", "num_groups"):
        return [2] * len(values)
    if _LAYER_NUMBERS.search(name):
        return sorted({max(x, 0) % depth for x in values})
    if name == "patch_size" and len(set(values)) > 1:
        return values
    return [_size(name, x) for x in values]


def shrink(settings):
    """Gives tiny settings for those of a config, with one layer at least of each kind."""
    kinds = next((v for k, v in settings.items() if v and _LAYER_KINDS.search(k)), [])
    kept = sorted({*map(kinds.index, kinds)})
    kept = kept if len(kept) > 1 else [0, 1]
    small = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            small[name] = shrink(value)
        elif isinstance(value, list | tuple) and kinds and len(value) == len(kinds):
            small[name] = [_size(name, value[n]) for n in kept]
        elif isinstance(value, list | tuple):
            small[name] = type(value)(_sizes(name, value, len(kept)))
        else:
            small[name] = _size(name, value)
    if kinds:
        small["num_hidden_layers"] = len(kept)
    return small
