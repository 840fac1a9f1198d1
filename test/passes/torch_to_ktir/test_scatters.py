"""Scatters that accumulate, and bags of embeddings."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ktir
from helpers.oracle import assert_matches, assert_runs_everywhere

NOISE = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=NOISE).half()


def ids(limit, *shape):
    return torch.randint(limit, shape, generator=NOISE)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("size, count", [(5, 7), (300, 9), (70, 67), (400, 75)])
def test_repeated_rows_add_up_and_keep_their_infinities(size, count, on_device, tmp_path):
    def function(table, index, rows):
        return table.index_add(0, index.argmax(1) if on_device else index, rows, alpha=2)

    index = ids(4, count) * (size // 4)
    args = (
        normal(size, 70),
        F.one_hot(index, size).half() if on_device else index,
        normal(count, 70),
    )
    program = assert_runs_everywhere(function, *args, folder=tmp_path, cores=4)
    args[2][:3, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan]).diag()
    torch.testing.assert_close(program(*args), function(*args), atol=0.1, rtol=0, equal_nan=True)


def gradient(by_frequency):
    backward = torch.ops.aten.embedding_dense_backward
    return lambda x, i, v: backward(v.view(2, 3, 4), i[:2, :3], 9, 2, by_frequency)


CASES = {
    "scatter_add": lambda x, i, v: x.scatter_add(0, i[:, :3], v),
    "scatter_add_of_rows": lambda x, i, v: x.scatter_add(0, i[:, :1].expand(6, 4), v),
    "scatter_add_long": lambda x, i, v: x.repeat(8, 1).scatter_add(
        0, i.repeat(11, 1), v.repeat(11, 1)
    ),
    "columns": lambda x, i, v: x.t().index_add(1, i[:, 0], v.t()),
    "index_put": lambda x, i, v: x.index_put((i - 9, i % 4), v, accumulate=True),
    "index_put_a_number": lambda x, i, v: x.index_put((i[0],), v[0, 0], accumulate=True),
    "mean": lambda x, i, v: x.scatter_reduce(0, i, v, "mean"),
    "mean_of_others": lambda x, i, v: x.scatter_reduce(0, i, v, "mean", include_self=False),
    "amax": lambda x, i, v: x.scatter_reduce(0, i, v, "amax", include_self=False),
    "counts": lambda x, i, v: torch.zeros(4).long().index_add(0, v.argmax(1), i[:, 0] * 2**30),
    "gradient": gradient(False),
    "gradient_by_frequency": gradient(True),
}


@pytest.mark.parametrize("name", CASES)
def test_other_spellings(name):
    assert_matches(CASES[name], normal(9, 4), ids(9, 6, 4), normal(6, 4), cores=2)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("bags, padding", [(None, None), (None, 3), (6, None), (70, -17)])
def test_bags(mode, bags, padding):
    bag = nn.EmbeddingBag(20, 24, mode=mode, padding_idx=padding).half()
    if bags is None:
        assert_matches(bag, torch.cat([ids(20, 4, 3), torch.full((1, 3), 3)]), cores=2)
    else:
        offsets = F.pad(ids(41, bags - 1).sort().values, (1, 0))
        assert_matches(bag, ids(20, 40), offsets, cores=2)


def test_weighted_bags_with_a_last_offset():
    bag = nn.EmbeddingBag(20, 24, mode="sum", include_last_offset=True).half()
    index, weights = ids(20, 9), normal(9)
    program = assert_matches(bag, index, torch.tensor([0, 2, 2, 9]), weights)
    for offsets in [1, 2, 2, 9], [0, 5, 2, 9], [0, 2, 2, 10]:
        with pytest.raises(ktir.Error, match="out of bounds"):
            program(index, torch.tensor(offsets), weights)


def test_the_cost_does_not_grow_with_the_table():
    def traffic(size):
        with torch.device("meta"):
            table, rows = torch.empty(size, 64).half(), torch.empty(256, 64).half()
            args = table, torch.empty(256).long(), rows
        program = ktir.compile(lambda t, i, v: t.index_add_(0, i, v)[:1], args, strict=True)
        return program.report().to_dict()["ddr_bytes"]

    assert traffic(10**6) == traffic(10**4)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(n, 16, mode="sum") for n in (50, 1000))
        self.bottom, self.top = nn.Linear(13, 16), nn.Linear(16 + 3, 1)

    def forward(self, dense, fixed, ragged, offsets):
        x = self.bottom(dense).relu()
        features = torch.stack([x, self.bags[0](fixed), self.bags[1](ragged, offsets)], 1)
        rows, columns = torch.tril_indices(3, 3, -1)
        pairs = (features @ features.mT)[:, rows, columns]
        return self.top(torch.cat([x, pairs], 1)).sigmoid()


def test_a_recommender(tmp_path):
    torch.manual_seed(0)
    args = normal(4, 13), ids(50, 4, 3), ids(1000, 11), torch.tensor([0, 4, 4, 9])
    assert_runs_everywhere(Recommender().half(), *args, folder=tmp_path)


@pytest.mark.slow
def test_a_graph_convolution(tmp_path):
    def convolve(x, edges, weight):
        source, target = edges
        degree = x.new_ones(len(x)).index_add(0, target, x.new_ones(len(target)))
        norm = degree.pow(-0.5)
        messages = (x @ weight)[source] * (norm[source] * norm[target])[:, None]
        return x.new_zeros(len(x), 16).index_add_(0, target, messages).relu()

    args = normal(80, 32), ids(80, 2, 200), normal(32, 16)
    assert_runs_everywhere(convolve, *args, folder=tmp_path, cores=4)
