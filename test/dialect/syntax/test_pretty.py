"""The custom syntax reads back to the same module, and bad text gets an error at its place."""

import random
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch_mlir import ir

import ktir
from ktir.dialect.context import mlir_context
from ktir.dialect.module import STAGES
from ktir.dialect.syntax import print_pretty, read_upstream

EVERY_OP = (Path(__file__).parents[1] / "ktir_round_trip.mlir").read_text()


class Cache(nn.Module):
    """A gather, a scatter into state, staggered float32, infinite padding and a host call."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({'"{0}" ktir é': nn.Embedding(100, 200)})
        self.register_buffer("rows", torch.zeros(32, 200))

    def forward(self, ids, positions):
        (table,) = self.layers.values()
        self.rows.index_copy_(0, positions, y := table(ids))
        return y.float().softmax(-1).clamp(0, 0.3).sort().values


def half(*shape):
    return (torch.randn(shape).half(),)


PROGRAMS = {
    "cache": lambda: ktir.compile(Cache().half(), (torch.arange(8), torch.arange(8))),
    "masked": lambda: ktir.compile(nn.Softmax(-1), half(8, 100)),
    "tiled": lambda: ktir.compile(nn.Softmax(-1), half(2048, 1024), cores=1),
    "split": lambda: ktir.compile(nn.Linear(2048, 64).half(), half(2, 2048)),
    "convolution": lambda: ktir.compile(
        nn.Sequential(nn.Conv2d(64, 64, 3, 2, 1), nn.AvgPool2d(2)).half(), half(1, 64, 8, 8)
    ),
    "int8": lambda: ktir.compile(nn.Linear(256, 128).half(), half(8, 256), quantize="int8"),
    "fp8": lambda: ktir.compile(nn.Linear(256, 128).half(), half(8, 256), quantize="fp8"),
}


def generic(text):
    with mlir_context():
        return read_upstream(text).operation.get_asm()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_stage_reads_back(name):
    program = PROGRAMS[name]()
    for stage in STAGES:
        text, located = (program.ir(stage, locations=each, pretty=True) for each in (False, True))
        assert generic(text) == generic(located) == program.ir(stage, locations=False)
        assert not re.search(r'"(ktir|ktdp)\.\w+"\(|#ktir\.(layout|fold|plan|lx|ddr)', text)
        assert all(len(line) <= 160 for line in text.splitlines() if 'dense<"' not in line)


def test_locations_survive():
    with mlir_context():
        module = read_upstream(EVERY_OP, "every.mlir").operation
        again = read_upstream(print_pretty(module, locations=True)).operation
        places = [[], []]
        for each, found in zip((module, again), places, strict=True):
            each.walk(lambda op, found=found: found.append(op.location) or ir.WalkResult.ADVANCE)
        assert places[0] == places[1]


def test_an_error_points_at_its_column():
    text = "func.func @f(%x: tensor<8xf16>) {\n  %0 = ktir.compute abs(%x[i * i]) -> [i] for (i: 8)"
    with pytest.raises(ktir.Error, match="<text>:2:30: error: non-affine"):
        generic(text + " : tensor<8xf16>\n  return\n}")


def test_the_deepest_nest_reads_back():
    op = "%0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) : tensor<8xf16>\n"
    nest = "ktir.time_loop 1 {\n" * 120 + op + "ktir.yield }\n" * 120
    with mlir_context():
        module = read_upstream(f"func.func @f(%x: tensor<8xf16>) {{\n{nest} return }}").operation
        assert generic(print_pretty(module)) == module.get_asm()


def test_damaged_text_is_read_or_refused():
    tokens = re.findall(r"[%!#@]?[\w.]+\s*|\S\s*", re.sub("//.*", "", EVERY_OP))
    spare = [*tokens, "9" * 30, "-1", "nan", "t99", "%x:99999999999"]
    draw, refused = random.Random(0), 0
    for _ in range(300):
        damaged, at = [*tokens], draw.randrange(len(tokens))
        damaged[at : at + draw.randrange(3)] = draw.sample(spare, draw.randrange(2))
        try:
            generic("".join(damaged))
        except ktir.Error as error:
            assert re.match(r"<text>:\d+:\d+: error: ", str(error))
            refused += 1
    assert refused > 150
