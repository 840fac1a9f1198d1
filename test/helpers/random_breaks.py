"""Random uses of memory that one call of one graph does not show.

Tensors hold small integers and every step is exact, so ktir must agree with PyTorch to the bit.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

import ktir
from helpers.sharing import assert_same_memory

BREAK = "torch._dynamo.graph_break()"
DTYPES = torch.float16, torch.bfloat16, torch.float32
LARGE = 257, 128
"""Over 32,768 elements, which a runtime might be tempted to sample."""


def _integers(random, shape, dtype):
    generator = torch.Generator().manual_seed(random.randrange(2**16))
    return torch.randint(-3, 4, shape, generator=generator).to(dtype)


def _view(random, name, tensor):
    dim, other = (random.randrange(tensor.ndim) for _ in range(2))
    size = tensor.shape[dim]
    start, pieces = random.randrange(size), len(tensor.chunk(3, dim))
    views = [
        f"{name}.transpose({dim}, {other})",
        f"{name}[{':, ' * dim}{start}::{random.randint(1, 2)}]",
        f"{name}.chunk(3, {dim})[{random.randrange(pieces)}]",
        f"{name}.unsqueeze({dim})" if tensor.ndim < 3 else f"{name}.select({dim}, {start})",
        f"{name}.contiguous()",
        f"{name}.reshape(-1)",
    ]
    return random.choice(views)


@dataclass
class GraphBreaks:
    """Views and writes, with graph breaks between them, through `torch.compile`."""

    source: torch.Tensor
    is_transposed: bool
    lines: list[str]
    dynamic: bool

    @classmethod
    def draw(cls, random):
        shape = random.randint(2, 6), random.choice([3, 8, 70])
        source = _integers(random, shape, random.choice(DTYPES))
        drawn = cls(source, random.random() < 0.3, [], random.random() < 0.2)
        values = {"x": drawn._argument()}

        def add(line):
            exec(line, {}, values)
            drawn.lines.append(line)

        def define(expression):
            add(f"v{len(values)} = {expression(*random.choice(list(values.items())))}")

        define(lambda name, _: f"{name} * 2")
        for _ in range(random.randint(1, 2)):
            for _ in range(random.randint(1, 3)):
                define(partial(_view, random))
            drawn.lines.append(BREAK)
            write = random.choice(["add_(1)", "neg_()", "mul_(2)", "clamp_(min=0)", "zero_()"])
            add(f"{random.choice(list(values))}.{write}")
            define(lambda name, _: f"{name} + 1")
        drawn.lines.append(f"return {', '.join(values)}")
        return drawn

    def check(self):
        scope = {"torch": torch}
        exec("\n    ".join(["def run(x):", *self.lines]), scope)
        torch.compiler.reset()
        compiled = torch.compile(scope["run"], backend="ktir", dynamic=self.dynamic)
        assert_same_memory(compiled(self._argument()), scope["run"](self._argument()))

    def _argument(self):
        return self.source.t().contiguous().t() if self.is_transposed else self.source.clone()

    def __repr__(self):
        kind = f"{self.source.dtype}{[*self.source.shape]}{' transposed' * self.is_transposed}"
        return "\n".join([f"x: {kind}", *self.lines, f"dynamic: {self.dynamic}"])


class _Large(nn.Module):
    def __init__(self, values, holder):
        super().__init__()
        if holder == "buffer":
            self.register_buffer("large", values)
        else:
            self.large = nn.Parameter(values) if holder == "parameter" else values

    def forward(self, x):
        return x + self.large


@dataclass
class HiddenWrites:
    """Writes to a few elements of a large tensor between calls, which PyTorch does not count."""

    values: torch.Tensor
    holder: str
    writes: list[str]

    @classmethod
    def draw(cls, random):
        values = _integers(random, LARGE, random.choice(DTYPES))
        writes = []
        for _ in range(random.randint(1, 3)):
            row, column = map(random.randrange, LARGE)
            place = random.choice([f"{row}, {column}", f"{row}", f":, {column}"])
            writes.append(f"large.data[{place}] {random.choice(['= 9', '+= 1', '*= -1'])}")
        holder = random.choice(["parameter", "buffer", "attribute"])
        return cls(values.t().contiguous().t() if random.random() < 0.3 else values, holder, writes)

    @torch.no_grad()
    def check(self):
        model, x = _Large(self.values.clone(), self.holder), self.values[0].clone()
        program = ktir.compile(model, (x,), strict=True)
        for write in "pass", *self.writes:
            exec(write, {"large": model.large})
            assert torch.equal(program(x), model(x)), f"after {write}"

    def __repr__(self):
        return "\n".join([f"large: {self.holder} of {self.values.dtype}", *self.writes])
