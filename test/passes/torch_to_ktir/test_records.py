"""A plugin states all that the compiler needs to know of a new op, in one record."""

import pytest
import torch
from torch import nn

import ktir
from helpers.oracle import error
from ktir.passes.torch_to_ktir.dims import Along, Product, argument
from ktir.passes.torch_to_ktir.primitives import matmul, reduce
from ktir.passes.torch_to_ktir.table import OPS, Place, declare, op_named, rule


@torch.library.custom_op("records_test::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor, scale: float) -> torch.Tensor:
    return x @ weight.T * scale


@torch.library.custom_op("records_test::shares", mutates_args=())
def shares(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x / x.sum(dim, keepdim=True)


project.register_fake(lambda x, weight, _: x.new_empty(*x.shape[:-1], len(weight)))
shares.register_fake(lambda x, _: torch.empty_like(x))


@pytest.fixture(autouse=True)
def _plugin():
    @rule("records_test::project", dims=Product(transposed=True), place=Place.DEVICE)
    def lower_project(x, weight, scale):
        return matmul(x, weight.transpose()) * scale

    @rule("records_test::shares", dims=Along(argument(1), identity=0))
    def lower_shares(x, dim):
        return x / reduce("sum", x, [dim])

    yield
    del OPS["records_test.project"], OPS["records_test.shares"]


class Projection(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(outputs, inputs).half(), requires_grad=False)

    def forward(self, x):
        return project(x, self.weight, 0.125)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = Projection(64, 256), Projection(256, 64)

    def forward(self, x):
        return self.down(shares(self.up(x), 0))


def test_a_new_op_is_lowered_and_counted():
    model, x = Model(), torch.rand(8, 64).half()
    program = ktir.compile(model, (x,), strict=True)
    assert error(program.check(x), model(x)) < 5e-3
    assert f"ktir.macs = {2 * 8 * 64 * 256}" in program.ir("graph")


def test_a_new_op_is_padded(caplog):
    model, rows = Model(), torch.export.Dim("rows", max=64)
    program = ktir.compile(model, (torch.rand(20, 64).half(),), dynamic_shapes=({0: rows},))
    program(torch.rand(20, 64).half())
    caplog.set_level("INFO", "ktir")
    for count in 19, 23:
        x = torch.rand(count, 64).half()
        assert error(program(x), model(x)) < 5e-3
    assert not [message for message in caplog.messages if "Compiling" in message]


def test_a_new_op_is_sharded():
    model, x = Model(), torch.rand(8, 64).half()
    plan = {"up": "colwise", "down": "rowwise"}
    program = ktir.compile(model, (x,), cards=2, tp_plan=plan, strict=True)
    graph = program.ir("graph")
    assert "all_reduce" in graph and "all_gather" not in graph
    assert error(program(x), model(x)) < 5e-3


def test_a_rule_keeps_the_facts_that_were_declared(monkeypatch):
    monkeypatch.setitem(OPS, "aten.logsumexp", before := op_named("aten.logsumexp"))
    rule("logsumexp")(lambda x, *_: x)
    declare("logsumexp", place=Place.DEVICE)
    record = op_named("aten.logsumexp.default")
    assert record.lower and record.dims is before.dims and record.place is Place.DEVICE
    with pytest.raises(ValueError, match="already has a rule"):
        rule("logsumexp")(lambda x, *_: x)


WEIGHT = torch.arange(-64, 64, dtype=torch.int8).reshape(16, 8)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (x.roll(3, 1), x.narrow(1, 2, 5), torch.var_mean(x, 1)[0]),
        lambda x: (x.roll(3, 0), torch.var_mean(x, 0)[0]),
        lambda x: x.slice_scatter(x[:, :4] * 2, 1, 4, 8).select_scatter(x.sum(1), 1, 0).sum(0),
        lambda x: torch._int_mm((x * 50).to(torch.int8), WEIGHT).float().amax(0),
    ],
)
def test_padding_that_follows_from_a_description_is_exact(model):
    rows = torch.export.Dim("rows", min=8, max=64)
    program = ktir.compile(model, (torch.rand(20, 16),), dynamic_shapes=({0: rows},))
    for count in 19, 23:
        x = torch.rand(count, 16)
        assert error(program(x), model(x)) < 1e-5
