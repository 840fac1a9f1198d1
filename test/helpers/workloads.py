"""Large programs on the meta device, which can be planned and exported but not run."""

from functools import partial
from itertools import product
from types import SimpleNamespace

import torch
import torch.nn.functional as F


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def meta(*shape):
    return torch.empty(shape, dtype=torch.float16, device="meta")


def pointwise_chain(length):
    """That many ops of mixed kinds on two tensors, with values that stay bounded."""
    steps = (
        lambda x, y: x + y,
        lambda x, y: x.tanh(),
        lambda x, y: x * y,
        lambda x, y: x.abs(),
        lambda x, y: x - 0.5,
        lambda x, y: torch.maximum(x, y),
        lambda x, y: x.sigmoid(),
    )

    def chain(x, y):
        for n in range(length):
            x = steps[n % len(steps)](x, y)
        return x

    return Function(chain)


def softmax():
    return Function(lambda x: x.softmax(-1)), (meta(16384, 4096),)


def long_chain():
    return pointwise_chain(100), (meta(16384, 4096), meta(16384, 4096))


def attention():
    return Function(F.scaled_dot_product_attention), tuple(meta(1, 32, 2048, 128) for _ in "qkv")


def prime_linear():
    return torch.nn.Linear(4096, 769 * 64, device="meta").half(), (meta(1, 4096),)


def huge_product():
    return Function(torch.mul), (meta(32, 8192, 17408), meta(32, 8192, 17408))


def long_sum():
    return Function(torch.add), (meta(98000, 4096), meta(98000, 4096))


def causal_attention(tokens):
    attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    return Function(attend), tuple(meta(1, heads, tokens, 128) for heads in (32, 8, 8))


class _Layers(torch.nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, hidden):
        return self.decoder(inputs_embeds=hidden, use_cache=False).last_hidden_state


class _CachedLayers(_Layers):
    """It is its own cache, which it keeps in buffers."""

    def __init__(self, decoder, batch, context):
        super().__init__(decoder)
        self.context = context
        for layer, kind in product(range(len(decoder.layers)), "kv"):
            self.register_buffer(f"{kind}{layer}", meta(batch, 8, context, 128))

    def forward(self, hidden, positions):
        def update(keys, values, layer, **_):
            held = getattr(self, f"k{layer}"), getattr(self, f"v{layer}")
            return [x.index_copy_(2, positions, new) for x, new in zip(held, (keys, values))]  # noqa: B905

        mask = torch.arange(self.context, device="meta") <= positions[:, None]
        cache = SimpleNamespace(update=update)
        return self.decoder(None, mask[None, None], positions[None], cache, hidden)[0]


def granite_layers(tokens, layers=4):
    """Granite 8B's decoder layers, without its embedding and its head."""
    from helpers.models import granite_8b  # transformers is slow to import

    return _Layers(granite_8b(tokens, layers)[0].model), (meta(1, tokens, 4096),)


def cached_granite_layers(batch, tokens, context, layers=1):
    decoder = granite_layers(tokens, layers)[0].decoder
    positions = torch.empty(tokens, dtype=torch.long, device="meta")
    return _CachedLayers(decoder, batch, context), (meta(batch, tokens, 4096), positions)


def mamba_layer(tokens, width=1536):
    """The mixer of Granite 4.0 H Tiny. That of H Small is 4,096 wide."""
    from transformers import GraniteMoeHybridConfig
    from transformers.models.granitemoehybrid.modeling_granitemoehybrid import (
        GraniteMoeHybridMambaLayer,
    )

    sizes = {"hidden_size": width, "mamba_n_heads": width // 32, "mamba_d_state": 128}
    with torch.device("meta"):
        layer = GraniteMoeHybridMambaLayer(GraniteMoeHybridConfig(**sizes), 0)
    return layer.half().eval(), (meta(1, tokens, width),)


def bert_batch():
    from transformers import BertConfig, BertModel

    with torch.device("meta"):
        return BertModel(BertConfig()).half().eval(), (torch.zeros(8, 512, dtype=torch.long),)


def _row_writes(count):
    def model(x):
        rows = x.new_zeros(count, 64)
        for n in range(count):
            rows[n] = x[n % 8] * (n + 2)
        return rows

    return model


def _unlike_layers(count):
    widths = [64, *range(65, 65 + count)]
    with torch.device("meta"):
        return torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:])).half()


GROWING = {
    "live tensors": lambda count: lambda x: torch.stack([x * (n + 2) for n in range(count)]),
    "unlike layers": _unlike_layers,
    "row writes": _row_writes,
    "outputs": lambda count: lambda x: [x * (n + 2) for n in range(count)],
}
"""Models of an [8, 64] tensor, each of which grows in one way."""


def expert_block(name, tokens):
    """The router and the experts of one layer of a published model."""
    import transformers as hf

    kind, width, inner, experts, chosen = {
        "Mixtral 8x7B": ("mixtral", 4096, 14336, 8, 2),
        "Qwen3-30B-A3B": ("qwen3_moe", 2048, 768, 128, 8),
        "Granite 4 H Small": ("granitemoe", 4096, 768, 72, 10),
    }[name]
    sizes = {"hidden_size": width, "intermediate_size": inner, "moe_intermediate_size": inner}
    routing = {"num_local_experts": experts, "num_experts_per_tok": chosen}
    config = hf.AutoConfig.for_model(kind, num_hidden_layers=1, **sizes, **routing)
    with torch.device("meta"):
        layer = hf.AutoModel.from_config(config).layers[0]
    block = layer.block_sparse_moe if kind == "granitemoe" else layer.mlp
    return block.half().eval(), (meta(1, tokens, width),)
