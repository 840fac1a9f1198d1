"""The fused kernels that `torch.nn`'s transformer layers call without gradients, as plain ops.

`ktir.compile` never meets them, because those layers avoid them under a function mode.
"""

from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ktir.frontend.torch_private import fused_attention, fused_encoder_layer

_BY_KEYS = 1
"""The type of a mask that is [batch, keys]."""


def replace_fused_layers(module: fx.GraphModule) -> None:
    plain = {fused_attention: _attention, fused_encoder_layer: _encoder_layer}
    for inner in (x for x in module.modules() if isinstance(x, fx.GraphModule)):
        for node in [x for x in inner.graph.nodes if x.target in plain]:
            node.target = plain[node.target]
            inner.recompile()


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    gives_weights: bool,
    averages: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    """Spells out PyTorch's fused attention layer.

    As in that kernel, a mask hides a key wherever it is not zero, even if it is a float.
    """
    query, key, value = (
        F.linear(*each).unflatten(2, (heads, -1)).transpose(1, 2)
        for each in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    seen = None if mask is None else (mask[:, None, None] if mask_type == _BY_KEYS else mask) == 0
    if gives_weights:
        scores = query * query.shape[-1] ** -0.5 @ key.mT
        shares = (scores if seen is None else torch.where(seen, scores, -inf)).softmax(-1)
        mixed, weights = shares @ value, shares.mean(1) if averages else shares
    else:
        mixed, weights = F.scaled_dot_product_attention(query, key, value, seen), None
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
    """`args` are the kernel's other 17: the layer's weights and settings, in its own order."""
    projections, (is_gelu, is_norm_first, eps, *weights, mask, mask_type) = args[:4], args[4:]

    def attend(x: Tensor) -> Tensor:
        settings: tuple[Any, ...] = *projections, mask, False, False, mask_type
        return _attention(x, x, x, width, heads, *settings)[0]

    def feed(x: Tensor) -> Tensor:
        return F.linear((F.gelu if is_gelu else F.relu)(F.linear(x, *weights[4:6])), *weights[6:])

    for block, (gain, shift) in (attend, weights[:2]), (feed, weights[2:4]):
        if is_norm_first:
            x = x + block(F.layer_norm(x, [width], gain, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], gain, shift, eps)
    return x
