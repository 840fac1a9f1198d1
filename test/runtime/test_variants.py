"""Which variants a program keeps, saves and hands out."""

import pytest
import torch
from torch import nn

import ktir


def test_a_card_drops_variants_whose_weights_are_gone():
    model = nn.Linear(256, 256).half()
    program = ktir.compile(model, card=ktir.Card(ktir.Target(ddr_bytes=400_000)))
    for rows in range(4, 10):
        model.weight = nn.Parameter(torch.eye(256).half() * rows)
        x = torch.ones(rows, 256).half()
        torch.testing.assert_close(program(x), model(x))


def test_a_saved_program_has_one_precision(tmp_path):
    model, exact, rounded = nn.Linear(64, 64), torch.randn(4, 64), torch.randn(5, 64)
    program = ktir.compile(model)
    torch.set_float32_matmul_precision("high")
    try:
        program(rounded)
    finally:
        torch.set_float32_matmul_precision("highest")
    program(exact)
    program.save(tmp_path)
    torch.testing.assert_close(ktir.load(tmp_path)(exact), model(exact))
    with pytest.raises(ktir.Error, match="shape"):
        ktir.load(tmp_path)(rounded)


def test_a_program_whose_sizes_vary_is_not_frozen():
    sizes = ({0: torch.export.Dim("n", max=16)},)
    with pytest.raises(ktir.Error, match="cannot be frozen"):
        ktir.compile(nn.Softmax(0), (torch.ones(7, 8),), dynamic_shapes=sizes).frozen()


def test_the_entry_point_of_a_training_step_takes_steps():
    model, x = nn.Linear(8, 1), torch.randn(4, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    step = ktir.compile_training(model, optimizer, lambda y: y.square().mean())
    assert step(x) > step.entry("step")(x)
