"""State that several calls of layers update, one after the other."""

import copy

import pytest
import torch
from torch import nn

import ktir
from helpers.oracle import error


class Block(nn.Module):
    def __init__(self, across):
        super().__init__()
        self.across, self.linears = across, nn.ModuleList(nn.Linear(64, 64) for _ in range(8))

    def forward(self, x, memory, rows):
        for linear in self.linears:
            x = linear(x).tanh()
        memory.index_copy_(self.across, rows, x.T if self.across else x)
        return x + memory.sum(0)


class Stack(nn.Module):
    def __init__(self, kinds):
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, kinds))
        self.register_buffer("memory", torch.zeros(64, 64))

    def forward(self, x, *rows):
        for block, own in zip(self.blocks, rows, strict=True):
            x = block(x, self.memory, own)
        return x


@pytest.mark.parametrize("kinds", [[0, 0, 0], [0, 1, 0, 1], [0, 0, 1], [1, 0, 0]], ids=str)
def test_each_call_sees_what_the_earlier_ones_wrote(kinds, tmp_path):
    """Blocks that write across the state want it in another layout than those that write along."""
    torch.manual_seed(0)
    model = Stack(kinds).half()
    reference = copy.deepcopy(model).float()
    program = ktir.compile(model, strict=True)
    for run in program, program.check:
        x, rows = torch.randn(2, 64).half(), torch.randperm(64)[: 2 * len(kinds)].split(2)
        assert error(run(x, *rows), reference(x.float(), *rows)) <= 1e-2
        assert error(model.memory, reference.memory) <= 1e-2
    assert "@layer_0" in program.ir("graph")
    program.export_superdsc(tmp_path)
    exported = torch.as_tensor(ktir.superdsc.run(tmp_path, x, *rows)[0])
    assert error(exported, reference(x.float(), *rows)) <= 2e-2
