"""Models that compile in a fraction of a second, for testing everything around the compiler."""

import torch
from torch import nn


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        return self.down(self.up(x).tanh()).softmax(-1)


class Gamma(nn.Module):
    """The device has no `lgamma`, so this has a host op."""

    def forward(self, x):
        return (x.abs() + 1).lgamma() * 2


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8, 64, dtype=torch.float16))

    def forward(self, x):
        self.total += x
        return self.total * 2


def rows(count=8, seed=0):
    return torch.randn(count, 64, generator=torch.Generator().manual_seed(seed)).half()


def mlp():
    torch.manual_seed(0)
    return Mlp().half().eval(), (rows(),)


def gamma():
    return Gamma(), (rows(),)


def overflowing():
    """The second layer's values pass 65504, and the third brings them back."""
    torch.manual_seed(0)
    layers = [nn.Linear(64, 64, bias=False) for _ in range(3)]
    for layer, scale in zip(layers, (1e3, 1e3, 1e-2), strict=True):
        layer.weight.data *= scale
    return nn.Sequential(*layers).half(), (rows(),)
