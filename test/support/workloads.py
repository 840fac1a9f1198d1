"""Large programs on the meta device, which can be planned and exported but not run."""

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


class _Layers(torch.nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, hidden):
        return self.decoder(inputs_embeds=hidden, use_cache=False).last_hidden_state


def granite_layers(tokens, layers=4):
    """Granite 8B's decoder layers, without its embedding and its head."""
    from support.models import granite_8b  # transformers is slow to import

    return _Layers(granite_8b(tokens, layers)[0].model), (meta(1, tokens, 4096),)
