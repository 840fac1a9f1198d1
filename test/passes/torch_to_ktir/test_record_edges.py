"""Padding and sharding that follow from an op's record, where that alone would not be enough."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import ktir
from ktir.passes.torch_to_ktir.dims import Reduction, argument
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.table import rule


class IntegerProduct(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.register_buffer("weight", torch.randint(100, 128, (depth, 8), dtype=torch.int8))

    def forward(self, x):
        return torch._int_mm(x, self.weight)


@pytest.mark.filterwarnings("ignore::ktir.HostOpWarning")
@pytest.mark.parametrize("style", ["colwise", "rowwise"])
def test_integer_sums_on_cards_are_exact_or_refused(style):
    def run(depth):
        model = nn.Sequential(IntegerProduct(depth))
        x = torch.randint(100, 128, (5, depth), dtype=torch.int8)
        return ktir.compile(model, cards=2, tp_plan={"0": style})(x), model(x)

    assert torch.equal(*run(512))
    with pytest.raises(ktir.Error, match="int32"):
        run(2000)


def test_the_padding_of_a_second_tensor_is_not_reduced():
    @torch.library.custom_op("edges::dot", mutates_args=())
    def dot(x: torch.Tensor, y: torch.Tensor, dim: int) -> torch.Tensor:
        return (x * y).sum(dim)

    dot.register_fake(lambda x, y, dim: (x * y).sum(dim))

    @rule("edges::dot", dims=Reduction(argument(2), identity=0))
    def lower(x, y, dim, *, out):
        return reduce("sum", x * y, [dim]).reshape(out.shape)

    x = torch.rand(4, 5) + 1
    program = ktir.compile(lambda x: dot(x, x.log(), 1), dynamic_shapes=({1: Dim("n", max=16)},))
    torch.testing.assert_close(program(x), dot(x, x.log(), 1))


def test_a_variances_correction_is_the_calls_own_size():
    table, x = torch.randn(40, 6), torch.randn(7, 6)

    def spread(x):
        return (table + x[0]).var(0, correction=x.shape[0])

    program = ktir.compile(spread, dynamic_shapes=({0: Dim("n", min=4, max=16)},))
    torch.testing.assert_close(program(x), spread(x))


def test_a_long_dim_is_taken_in_blocks_wherever_it_stands():
    x = torch.empty(8, 64, 2**20, dtype=torch.half, device="meta")
    report = ktir.compile(lambda x: x.sum((0, 2)), (x,)).report().to_dict()
    assert report["ddr_bytes"] < 1.5 * x.nbytes


@pytest.mark.parametrize("style", ["colwise", "rowwise"])
def test_long_integer_sums_on_cards_can_be_cast(style):
    class Scaled(IntegerProduct):
        def forward(self, x):
            return super().forward(x).float() * 1e-6

    model, x = nn.Sequential(Scaled(2000)), torch.randint(100, 128, (5, 2000), dtype=torch.int8)
    program = ktir.compile(model, cards=2, tp_plan={"0": style}, strict=True)
    torch.testing.assert_close(program(x), model(x))
