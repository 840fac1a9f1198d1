"""Random writes through random views give what PyTorch's own in-place ops give."""

import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ktir.frontend.fx_passes.functional import remove_writes

VIEWS = [
    lambda x: x[-1] if x.ndim > 1 else x[None],
    lambda x: x[..., ::2],
    lambda x: x.transpose(0, -1),
    lambda x: x.permute(*range(1, x.ndim), 0),
    lambda x: x.reshape(-1),  # a view or a copy, as the strides fall
    lambda x: x.contiguous(),
    lambda x: x.to(torch.float32),
    lambda x: x.to(x.dtype, copy=True),
    lambda x: x + 1,
]
WRITES = [
    lambda x, other: x.add_(other.sum() % 7),
    lambda x, other: x.mul_(2).neg_(),
    lambda x, other: x.copy_(other.max().clone()),
]


class Program(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def forward(self, *inputs):
        rng, live = random.Random(self.seed), list(inputs)
        for _ in range(16):
            if rng.random() < 0.65:
                live.append(rng.choice(VIEWS)(rng.choice(live[-3:])))
            else:
                live.append(rng.choice(WRITES)(rng.choice(live), rng.choice(live)))
        return [x.clone() for x in live]


@pytest.mark.parametrize("seed", range(12))
def test_writes_through_views(seed):
    inputs = torch.arange(24.0).view(2, 3, 4), torch.arange(6.0).view(3, 2)
    module = torch.export.export(Program(seed), inputs).graph_module
    latest = remove_writes(module.graph)
    placeholders, output = module.graph.find_nodes(op="placeholder"), module.graph.output_node()
    output.args = ((*output.args[0], *(latest.get(node, node) for node in placeholders)),)
    module.graph.lint()
    ours = torch.fx.Interpreter(module).run(*inputs)
    assert torch.equal(inputs[0].flatten(), torch.arange(24.0))
    torch.testing.assert_close(ours, (*Program(seed)(*inputs), *inputs), rtol=0, atol=0)


def test_a_write_through_an_unknown_view_is_left_to_pytorch():
    graph = make_fx(lambda x: x.diagonal().zero_(), tracing_mode="fake")(torch.ones(2, 2)).graph
    assert remove_writes(graph) is None
