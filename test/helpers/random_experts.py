"""Mixtures of experts of any sizes, under any routing, in a form that the test chooses."""

import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.nn import functional
from transformers.integrations.moe import use_experts_implementation

import ktir
from helpers.oracle import error
from helpers.runs import three_runs
from ktir.passes.torch_to_ktir.experts.estimates import Estimates

FORMS = ("gathered", "wide", "in_blocks")
GATES = {
    "halves": lambda x: functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "interleaved": lambda x: x.clamp(-2, 2)[..., ::2] * (x[..., 1::2] + 1),
    "none": lambda x: x.relu().square(),
    "by feature": lambda x: x * torch.linspace(0.5, 1.5, x.shape[-1]).to(x.dtype),
    "mixing": lambda x: x - x.mean(-1, keepdim=True),
}


@contextmanager
def in_form(form, size=64):
    """Makes one form, or one size of block, seem fastest wherever the lowering can use it."""
    with patch.object(Estimates, form, lambda _, own=size: -1 if own == size else inf):
        yield


@dataclass
class RandomExperts:
    form: str
    tokens: int
    experts: int = 3
    chosen: int = 2
    width: int = 72
    inner: int = 40
    gate: str = "halves"
    routing: str = "skewed"
    has_bias: bool = False
    is_transposed: bool = False
    has_norm: bool = False
    dtype: torch.dtype = torch.float16
    options: dict = field(default_factory=dict)

    @classmethod
    def draw(cls, random):
        form, experts = random.choice(FORMS), random.choice((3, 1, 2, 5))
        small = ktir.Target(lx_bytes=random.choice((2**14, 2**16)), cores=random.choice((2, 4, 32)))
        options = [{}, {"numerics": "dl16"}, {"target": small}, {"planner": "baseline"}]
        return cls(
            form,
            random.choice((1, 2, 5) if form == "gathered" else (70, 1, 7, 64, 131)),
            experts,
            random.randint(1, min(experts, 3)),
            *(random.choice((64, 7, 72, 128, 200)) for _ in range(2)),
            random.choice(list(GATES)),
            random.choice(("skewed", "one", "even")),
            *(random.choice((False, False, True)) for _ in range(3)),
            random.choice((torch.float16, torch.float16, torch.bfloat16, torch.float32)),
            random.choice(options),
        )

    def module(self):
        has_gate, case = self.gate in ("halves", "interleaved"), self
        flags = {"has_bias": self.has_bias, "is_transposed": self.is_transposed}

        @use_experts_implementation(has_gate=has_gate, has_post_expert_norm=self.has_norm, **flags)
        class Experts(torch.nn.Module):
            act_fn = _apply_gate = staticmethod(GATES[case.gate])

            def __init__(self, config):
                super().__init__()
                first = "gate_up_proj" if has_gate else "up_proj"
                sizes = (case.inner * (1 + has_gate), case.width), (case.width, case.inner)
                for name, (rows, depth) in zip((first, "down_proj"), sizes, strict=True):
                    weight = torch.randn(case.experts, rows, depth) / depth**0.5
                    weight = weight.mT.contiguous() if case.is_transposed else weight
                    setattr(self, name, torch.nn.Parameter(weight))
                    bias = torch.randn(case.experts, rows) * case.has_bias / 4
                    setattr(self, f"{name}_bias", torch.nn.Parameter(bias))

            def _apply_post_expert_norm(self, rows, _):
                return rows.tanh()

        return Experts(SimpleNamespace(_experts_implementation="eager")).to(self.dtype).eval()

    def inputs(self):
        shape = self.tokens, self.chosen
        index = {
            "skewed": (torch.rand(shape).sqrt() * self.experts).long(),
            "one": torch.full(shape, self.experts - 1),
            "even": torch.arange(self.tokens * self.chosen).view(shape) % self.experts,
        }[self.routing]
        x, shares = torch.randn(self.tokens, self.width), torch.rand(shape)
        return x.to(self.dtype), index, shares.to(self.dtype)

    def expected(self, module, x, index, shares):
        """One choice after another, in float32."""
        up, up_bias, down, down_bias = (each.detach().float() for each in module.parameters())
        up, down = (each.mT if self.is_transposed else each for each in (up, down))
        total = torch.zeros(x.shape)
        for token, choice in torch.ones_like(index).nonzero():
            own = index[token, choice]
            y = down[own] @ GATES[self.gate](up[own] @ x[token].float() + up_bias[own])
            y += down_bias[own]
            total[token] += (y.tanh() if self.has_norm else y) * shares[token, choice].float()
        return total

    def check(self, tolerance=None):
        torch.manual_seed(0)
        module, inputs = self.module(), self.inputs()
        with in_form(self.form):
            program = ktir.compile(module, inputs, strict=True, **self.options)
        usual = {torch.float16: 1e-2, torch.bfloat16: 3e-2, torch.float32: 1e-5}[self.dtype]
        expected = self.expected(module, *inputs)
        with tempfile.TemporaryDirectory() as folder:
            for (result,) in three_runs(program, inputs, folder):
                assert error(result, expected) <= (tolerance or usual)
        return program
