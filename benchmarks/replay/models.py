"""Cases chosen to reach each part of the planner."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import Buffer, Parameter

from benchmarks.replay.case import Call, add, case, f16, f32, meta, rows


@case(f16(256, 200), cores=2, lx_bytes=16384)
def looped_softmax(x):
    return x.softmax(-1)


@case(meta(1, 32, 2048, 128), meta(1, 32, 2048, 128), meta(1, 32, 2048, 128))
def looped_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


@case(f16(512, 256), f16(512, 256), cores=2, span_bytes=32768, planner="baseline")
def span_pointwise(x, y):
    return x * y + 1


@case(f16(2048, 128), cores=1, span_bytes=65536)
def span_reduction(x):
    return x.sum(0)


@case(meta(8192, 32768), meta(32768, 4096), planner="baseline")
def span_matmul(x, y):
    return x @ y


@case(meta(65536, 64, 64))
def span_transpose(x):
    return x + x.mT


@case(rows(5), rows(5), Parameter(f16(37, 72)), Buffer(f16(16, 72)), cores=4)
def gather_scatter_state(ids, positions, table, cache):
    hidden = F.embedding(ids, table).tanh()
    cache.index_copy_(0, positions, hidden)
    return (hidden @ cache.T).softmax(-1)


@case(f16(8, 128), f16(2, 128))
def write_to_a_copy(x, y):
    old = x.exp()
    new = old.clone()
    new[3:5] = y
    return torch.cat([new + old, y.relu()])


@case(f16(1, 12, 384), Parameter(f16(128)))
def staggered_norm(x, weight):
    h = x.view(1, 12, 3, 128).transpose(1, 2).float()
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).half()


@case(f16(70, 100), f32(100, 70), numerics="dl16")
def staggered_transpose(x, y):
    return (x.float().T + y).half()


@case(f16(5, 67), f16(33, 67), cores=7)
def ragged_reductions(x, y):
    return x.amax(-1), x.exp().mean(0), x.log() @ y.reciprocal().T


@case(f16(8, 64))
def host_gamma(x):
    return (x.abs() + 1).lgamma() * 2


def convolutions() -> Call:
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(8, 8, 3, groups=8), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(72, 24)]
    return nn.Sequential(*layers).half(), (f16(2, 3, 16, 16),), {}


def mlp() -> Call:
    model = nn.Sequential(nn.Linear(200, 256), nn.SiLU(), nn.Linear(256, 72))
    return model.half(), (f16(33, 200),), {}


def hugging_face(name: str, tokens: int, device: str = "cpu", **sizes: int) -> Call:
    import transformers  # slow, and most selections do without

    model_class = getattr(transformers, name)
    with torch.device(device):
        model = model_class(model_class.config_class(use_cache=False, **sizes)).eval().half()
        ids = torch.ones(1, tokens, dtype=torch.long)
        return model, (), {"input_ids": ids}


TINY = {"vocab_size": 301, "hidden_size": 128, "intermediate_size": 200}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 4}
GRANITE = {"vocab_size": 49159, "hidden_size": 4096, "intermediate_size": 12800}
GRANITE |= {"num_attention_heads": 32, "num_key_value_heads": 8}
bert = partial(hugging_face, "BertModel", 20, **TINY)
llama = partial(hugging_face, "LlamaForCausalLM", 19, num_key_value_heads=2, **TINY)
granite = partial(hugging_face, "GraniteForCausalLM", device="meta", **GRANITE)

add("convolutions", convolutions)
add("convolutions_baseline", convolutions, planner="baseline", cores=3)
add("mlp_pinned", mlp, splits={"0": {"m": 3, "n": 4}})
add("mlp_without_lx", mlp, lx_planning=False)
for scheme in ("fp8", "int8", "int4"):
    add(f"mlp_{scheme}", mlp, quantize=scheme)
add("bert", bert)
add("llama", llama)
add("llama_baseline", llama, planner="baseline")
add("granite_512", partial(granite, 512, num_hidden_layers=1))
add("granite_1", partial(granite, 1, num_hidden_layers=2))
