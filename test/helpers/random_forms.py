"""Drawing a layer that takes one of the forms for small models, and the card that it runs on."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

import ktir
from helpers.runs import assert_runs_match


@dataclass
class Case:
    """An expression of some inputs. It is compared with PyTorch in float32."""

    expression: str
    shapes: dict[str, tuple[int, ...]]
    options: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float16

    @torch.no_grad()
    def check(self, folder):
        """Compiles it, checks all three runs, and gives the report."""
        torch.manual_seed(0)
        function = eval(f"lambda {', '.join(self.shapes)}: {self.expression}", {"F": F})
        inputs = tuple(torch.randn(shape).to(self.dtype) for shape in self.shapes.values())
        program = ktir.compile(function, inputs, strict=True, **self.options)
        is_exact = self.dtype == torch.float32 and self.options.get("numerics") != "dl16"
        tolerance = 1e-5 if is_exact else 1.5e-2 if self.dtype == torch.bfloat16 else 6e-3
        assert_runs_match(program, function, inputs, folder, tolerance)
        return program.report().to_dict()


def _options(random):
    lx_bytes = random.choice((ktir.Target().lx_bytes, 4096, 65536))
    return {
        "numerics": random.choice(("ieee", "dl16")),
        "planner": random.choice(("joint", "joint", "baseline")),
        "target": ktir.Target(cores=random.choice((32, 32, 1, 3)), lx_bytes=lx_bytes),
    }


def layer_norm(random):
    rows = random.choice(((), (1,), (5,), (2, 3), (33,), (3, 70), (2, 1, 4)))
    width = random.choice((2, 7, 64, 100, 128, 384, 1000))
    shapes, x = {"x": (*rows, width), "w": (width,), "b": (width,), "m": (width, 70)}, "x"
    if rows and random.random() < 0.3:
        shapes["x"], x = (*rows[:-1], width, rows[-1]), "x.transpose(-1, -2)"
    affine = random.choice(("w, b", "w, None", "None, None"))
    norm = f"F.layer_norm({x}, ({width},), {affine}, eps=0.1)"
    norm += random.choice(("", f" + {x}", "[..., 1:]", " @ m"))
    return Case(norm, shapes, _options(random) | {"fast_math": True})


def convolution(random):
    """The image is an input with few channels, or else is computed and has whole sticks."""
    rank, is_stem = random.choice((1, 2, 2)), random.random() < 0.5
    channels = random.choice((1, 3, 5, 40) if is_stem else (64, 128))
    kernel, stride, dilation = (
        [random.choice(among) for _ in range(rank)]
        for among in ((1, 2, 3, 7) if is_stem else (2, 3), (1, 2, 2, 3), (1, 1, 2))
    )
    padding = [random.randint(0, taps) for taps in kernel]
    sides = [taps * 2 + random.choice((0, 1, 6, 12)) for taps in kernel]
    groups = 1 if is_stem else random.choice((1, 1, 2))
    shapes = {
        "x": (*random.choice(((), (1,), (2,))), channels * groups, *sides),
        "w": (random.choice((2, 64, 130)), channels, *kernel),
    }
    settings = f"{stride}, {padding}, {dilation}, {groups}"
    expression = f"F.conv{rank}d({'x' if is_stem else 'x.relu()'}, w, None, {settings})"
    dtype = random.choice((torch.float16, torch.float16, torch.bfloat16, torch.float32))
    return Case(expression, shapes, _options(random), dtype)


def ragged_attention(random):
    """The keys and values are computed with their heads side by side, as a projection has them."""
    heads, width = random.choice((1, 2)), random.choice((64, 64, 24))
    queries, keys = random.choice((1, 4, 70, 520)), random.choice((513, 550, 700))
    shapes = {"q": (queries, heads * width), "k": (keys, heads * width), "v": (keys, heads * width)}
    split = (f"({x} * 0.5).view(-1, {heads}, {width}).transpose(0, 1)" for x in shapes)
    return Case(f"F.scaled_dot_product_attention({', '.join(split)})", shapes, _options(random))
