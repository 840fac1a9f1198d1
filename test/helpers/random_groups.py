"""Drawing a linear layer whose weight is in groups, with the result that it must give."""

from dataclasses import dataclass

import torch
from torch import nn

import ktir
from helpers.oracle import error
from helpers.quantized import FLOAT8, in_groups
from helpers.runs import three_runs
from ktir.frontend.quantised.schemes import grouped_linear

KINDS = ("searched", "int4", "int4 with offsets", "float8 weights", "float8")


class Stored(nn.Module):
    """A layer as a checkpoint has it, with random values and scales. `wide` is what they mean."""

    def __init__(self, kind, inputs, outputs, size, dtype):
        super().__init__()
        self.size, self.rounds = size, kind == "float8"
        shape = (outputs, inputs // size)
        self.scales = nn.Buffer((torch.rand(shape) / 20 + 0.002).to(dtype))
        self.offsets = nn.Buffer(self.scales * 2.0) if "offsets" in kind else None
        scales = self.scales.float().repeat_interleave(size, 1)
        if "float8" in kind:
            self.weight = nn.Buffer((torch.randn(outputs, inputs) * 4).to(FLOAT8))
            wide = self.weight.float() * scales
        else:
            wide = (torch.randint(-8, 8, (outputs, inputs)) + 2 * ("offsets" in kind)) * scales
            self.weight = nn.Buffer(wide.to(dtype))
        self.wide = lambda: wide

    def forward(self, x):
        block = (1, self.size)
        return grouped_linear(x, self.weight, self.scales, block, None, self.offsets, self.rounds)


@dataclass
class GroupedLayer:
    kind: str
    rows: tuple[int, ...]
    inputs: int
    outputs: int
    size: int
    """The inputs in one of a checkpoint's groups."""
    dtype: torch.dtype = torch.float16
    numerics: str = "ieee"
    lx_bytes: int = ktir.Target().lx_bytes
    cores: int = 32
    planner: str = "joint"
    style: str | None = None
    """How two cards divide it."""

    @classmethod
    def draw(cls, random):
        kind, style = random.choice(KINDS), random.choice((None, None, "colwise", "rowwise"))
        size = random.choice((128, 128, 32, 64, 256, *(100, 96) * (kind != "float8")))
        inputs = size * random.randint(1, 3) * (2 if style == "rowwise" else 1)
        if kind == "searched" and style != "rowwise":
            inputs = random.choice((inputs, 2, 7, 129, 300))
        return cls(
            kind,
            random.choice(((), (1,), (2,), (5,), (2, 3), (33,), (2, 450))),
            inputs,
            random.choice((4, 64, 70, 130, 256)),
            size,
            random.choice((torch.float16, torch.float16, torch.bfloat16, torch.float32)),
            random.choice(("ieee", "dl16")),
            random.choice((ktir.Target().lx_bytes, 4096, 65536)),
            random.choice((32, 32, 1, 3)),
            random.choice(("joint", "joint", "baseline")),
            style,
        )

    @torch.no_grad()
    def check(self, folder):
        """Compiles it, checks all three runs, and gives the program."""
        torch.manual_seed(0)
        if self.kind == "searched":
            layer = nn.Linear(self.inputs, self.outputs, bias=False).to(self.dtype)
            shares = layer.weight.float().chunk(2 if self.style == "rowwise" else 1, 1)
            weight = torch.cat(list(map(in_groups, shares)), 1)
        else:
            layer = Stored(self.kind, self.inputs, self.outputs, self.size, self.dtype)
            weight = layer.wide()
        x = self._input()
        program = ktir.compile(
            nn.Sequential(layer),
            (x,),
            quantize=None if "float8" in self.kind else "int4",
            strict=True,
            numerics=self.numerics,
            planner=self.planner,
            target=ktir.Target(cores=self.cores, lx_bytes=self.lx_bytes),
            **({"cards": 2, "tp_plan": {"0": self.style}} if self.style else {}),
        )
        # Errors are measured against the size of a typical sum, since a few sums may all be small.
        expected = x.float() @ weight.T
        typical = (x.float().square() @ weight.T.square()).sqrt().max()
        for (result,) in three_runs(program, (x,), folder):
            assert result.shape == expected.shape
            missed = (
                error(result, expected) * expected.abs().max() / max(typical, expected.abs().max())
            )
            assert missed < (1.2e-2 if self.dtype == torch.bfloat16 else 5e-3)
        return program

    def _input(self):
        """Gives rows that the scheme can round without loss, so that the test can be tight."""
        if self.kind == "float8":
            x = (torch.randn(*self.rows, self.inputs) * 50).to(FLOAT8).float()
            x[..., :: self.size] = 448
            steps = 2.0 ** torch.randint(-9, -5, (*self.rows, self.inputs // self.size))
            return (x * steps.repeat_interleave(self.size, -1)).to(self.dtype)
        x = torch.randint(-119, 120, (*self.rows, self.inputs)).float()
        x[..., 0], x[..., -1] = 119, -119
        return (x * 2.0 ** torch.randint(-8, -5, (*self.rows, 1))).to(self.dtype)
