"""Pooling windows that `ceil_mode` cuts to a small part of themselves."""

import pytest
import torch
from torch import nn

import ktir


@pytest.mark.parametrize(
    ("size", "pool"),
    [
        (1, nn.AvgPool2d(2560, ceil_mode=True)),
        (3, nn.AvgPool2d(256, padding=1, ceil_mode=True)),
        (3, nn.AvgPool2d(256, padding=1, ceil_mode=True, count_include_pad=False)),
        (3, nn.AvgPool2d(256, ceil_mode=True, divisor_override=2)),
        (257, nn.AvgPool2d(256, ceil_mode=True)),
    ],
    ids=str,
)
def test_the_mean_is_of_what_the_window_covers(size, pool):
    x = torch.rand(1, 2, size, size).half()
    ours = ktir.compile(pool, (x,), strict=True)(x)
    torch.testing.assert_close(ours, pool(x.float()).half(), rtol=4e-3, atol=0)
