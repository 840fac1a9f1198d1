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
from ktir.tools import opt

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
        return y.float().softmax(-1).clamp(0, 0.3).lgamma()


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
        plain = program.ir(stage, locations=False, pretty=False)
        assert generic(text) == generic(located) == plain
        assert not re.search(r'"(ktir|ktdp)\.\w+"\(|#ktir\.(layout|fold|plan|lx|ddr)', text)
        assert all(len(line) <= 160 for line in text.splitlines() if 'dense<"' not in line)


def locations_in(module):
    found = []
    module.walk(lambda op: found.append(op.location) or ir.WalkResult.ADVANCE)
    return found


@pytest.mark.slow
def test_layers_pass_through_ktir_opt_in_both_forms_with_their_locations(tmp_path):
    blocks = (nn.TransformerEncoderLayer(64, 1, 128, batch_first=True) for _ in range(4))
    program = ktir.compile(nn.Sequential(*blocks).half().eval(), half(1, 8, 64))
    assert 'ktir.kind = "layer"' in program.ir("scratchpad")
    path, ops = tmp_path / "stage.mlir", program.report().to_dict()["ops"]
    for stage in STAGES:
        path.write_text(text := program.ir(stage, locations=True, pretty=False))
        for form in ([], ["--mlir-print-op-generic"]):
            assert opt.main([str(path), "-o", str(path), "--mlir-print-debuginfo", *form]) == 0
            assert ('"func.func"' in path.read_text()) == bool(form)
            with mlir_context():
                before = read_upstream(text, "unstated").operation
                after = read_upstream(path.read_text()).operation
                assert before.get_asm() == after.get_asm()
                # MLIR's own syntax leaves out some ops, such as the body of a linalg.matmul.
                for old, new in zip(locations_in(before), locations_in(after), strict=True):
                    assert old == new or (stage == "loops" and "unstated" in str(old))
        if stage != "loops":  # too late for a report, which names each call's module and line
            assert ktir.compile(path).report().to_dict()["ops"] == ops


def test_locations_survive():
    with mlir_context():
        module = read_upstream(EVERY_OP, "every.mlir").operation
        again = read_upstream(print_pretty(module, locations=True)).operation
        assert locations_in(module) == locations_in(again)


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


@pytest.mark.slow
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
