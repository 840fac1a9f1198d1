"""The floor counts what the results depend on, and no plan is below it."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import ktir
from helpers.traffic import assert_above_floors
from ktir.report import regions

N = 256


def write_row(cache, row):
    cache[5] = row[0]
    return cache


def overwrite_half(x, y):
    x[: N // 2] = y[: N // 2] * 2
    return x.sum(0)


def scatter_rows(cache, rows):
    return cache.index_copy_(0, torch.tensor([3, 9]), rows[:2] * 2)


ELEMENTS = {
    "a slice": (lambda x, y: x[:8].exp(), 2 * 8 * N),
    "a slice of a result": (lambda x, y: (x.exp() + y.T)[:8], 3 * 8 * N),
    "every fourth row": (lambda x, y: x.exp()[1::4] * 2, 2 * 64 * N),
    "slices that overlap": (lambda x, y: x[:100] + x[50:150], 250 * N),
    "two corners": (lambda x, y: x[:64, :64] + x[64:128, 64:128], 3 * 64 * 64),
    "a diagonal": (lambda x, y: x.diagonal().exp(), 2 * N),
    "a returned cache": (write_row, 2 * N),
    "what is overwritten": (overwrite_half, 3 * 128 * N + N),
    "scattered rows": (scatter_rows, 4 * N),
}


@pytest.mark.parametrize("name", ELEMENTS)
def test_the_minimum_is_what_the_results_depend_on(name):
    function, elements = ELEMENTS[name]
    program = ktir.compile(function, [torch.ones(N, N).half() for _ in range(2)], strict=True)
    indices = 8 * (function is scatter_rows)
    assert assert_above_floors(program)["min_ddr_bytes"] == 2 * elements + indices


def test_products_that_are_dropped_do_not_count():
    args = [torch.ones(1024, 1024).half() for _ in range(2)]
    report = ktir.compile(lambda a, b: (a @ b)[:256] * 2, args, cores=1).report()
    assert report.floor_us == pytest.approx(256 * 1024 * 1024 / 1140e3)


def test_weights_that_the_host_combines_count_as_their_result():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (nn.Parameter(torch.ones(N, N).half()) for _ in range(2))

        def forward(self, x):
            return x @ (self.a + self.b)

    program = ktir.compile(Sum(), torch.ones(1, N).half())
    assert assert_above_floors(program)["min_ddr_bytes"] == 2 * (N * N + 2 * N)


def test_a_static_cache_as_an_argument():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=128, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=2,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).half().eval()
    cache = transformers.StaticCache(config, max_cache_len=4096)
    cache.early_initialization(1, 2, 64, torch.float16, "cpu")
    program = ktir.compile(model, torch.tensor([[1]]), {"past_key_values": cache})
    report, cache_bytes = assert_above_floors(program), 2 * 4096 * 128 * 2
    assert cache_bytes <= report["state_bytes"] < report["memory_bytes"]
    assert cache_bytes < report["min_ddr_bytes"] < cache_bytes + report["weight_bytes"]


def test_regions_count_as_masks_do():
    draw, shape = random.Random(0), (5, 4, 6)
    for _ in range(50):
        region, mask = [], np.zeros(shape, bool)
        for _ in range(8):
            box, keep = tuple(draw.getrandbits(size) for size in shape), draw.random() < 0.7
            members = [[n for n in range(6) if bits >> n & 1] for bits in box]
            mask[np.ix_(*members)] = keep
            if keep:
                regions.add(region, box)
            else:
                region = regions.without(region, box)
            assert regions.count(region) == mask.sum()
