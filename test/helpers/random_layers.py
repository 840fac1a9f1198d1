"""Drawing a `RandomProgram` that repeats a layer, of which one copy may differ in one thing."""

import re
from math import prod

import torch

from helpers.random_lines import NEVER, REPEATABLE, UNLESS_SMALL, Draw
from helpers.random_programs import RandomProgram

DIFFERENCES = ("nothing", "constant", "hook", "weight", "branch")
_NAME = re.compile(r"\b[xv]\d+\b")


def draw_layers(random, difference):
    """Each layer has the same random lines, on its own tensors, and then a product."""
    draw = Draw(random, program := RandomProgram())
    draw.aliases = False
    batch = draw.choice(((), (), (2,), (1, 3)))
    shape = (*batch, draw.choice((8, 1, 5, 33, 64)), draw.choice((64, 7, 100, 128)))
    x = first = program.add(f"{draw.source(shape, draw.dtype)} + 1", UNLESS_SMALL)
    count = draw.randint(2, 4) + (difference != "nothing")
    odd, lines = draw.randint(0, count - 1), None
    for number in range(count):
        start, differs = len(program.lines), difference if number == odd else "nothing"
        if lines is None:
            _draw_lines(draw, x)
            lines, own = range(start, len(program.lines)), program.sources[1:]
            made = [f"v{n}" for n in lines]
        elif (made := _repeat(program, lines, own, {first: x})) is None:
            break
        if (x := _finish(draw, x, made, differs)) is None:
            break
        stop = len(program.lines)
        if differs == "hook":
            x = program.add(f"{x}.flip(-1)", NEVER)
        program.layers.append((range(start, stop), range(stop, len(program.lines))))
    read = set(_NAME.findall(" ".join(line.partition("=")[2] for line in program.lines)))
    made = [f"v{n}" for n in range(len(program.lines))]
    program.results = [name for name in made if name not in read or draw.rarely(60)]
    program.options = draw.options()
    return program


def _draw_lines(draw, x):
    for _ in range(draw.randint(1, 4)):
        if line := draw.choice(REPEATABLE)(draw, x, tuple(draw.program[x].shape)):
            draw.program.add(*line)
        x = draw.program.names[-1] if draw.program.names[-1].startswith("v") else x


def _repeat(program, lines, sources, names):
    """Adds these lines again, on new tensors. Gives their names, unless one grows too large."""
    for source in sources:
        names[source.name] = program.given(
            source.values.flatten().roll(len(program.lines)).view_as(source.values),
            source.is_buffer,
        )
    for n in lines:
        name, _, expression = program.lines[n].partition(" = ")
        expression = _NAME.sub(lambda found: names.get(found[0], found[0]), expression)
        names[name] = program.add(expression, program.roundings[n])
        if names[name] is None:
            return None
    return [names[f"v{n}"] for n in lines]


def _finish(draw, x, made, difference):
    """Brings the last value back to the shape of `x`, with enough ops to be worth a function."""
    program, shape = draw.program, tuple(draw.program[x].shape)
    dtype = next(name for name, each in program.dtypes.items() if each == draw.dtype)
    if made and (size := program[made[-1]].numel()):
        flat = f"{made[-1]}.flatten()[:{prod(shape)}].repeat({-(-prod(shape) // size)})"
        x = f"({x} + {flat}[:{prod(shape)}].view({shape}).to({dtype}).clamp(-4, 4))"
    inner = shape[-1] + 64 * (difference == "weight")
    up, down = (_sparse(draw, *sizes) for sizes in ((shape[-1], inner), (inner, shape[-1])))
    lines = [
        f"{x}.clamp(-9, 9) @ {up}",
        "{0}.abs() - 4" if difference == "branch" else "{0}.relu() - 4",
        f"{{0}} @ {down}",
        "{0} + 2" if difference == "constant" else "{0} + 1",
        *["(-{0}).clamp(-9, 9) + 1"] * 4,
    ]
    for line in lines:
        if (x := program.add(line.format(x), UNLESS_SMALL)) is None:
            return None
    return x


def _sparse(draw, rows, columns):
    """A weight with one element of 1 or -1 in each column, which keeps products exact."""
    weight, each = torch.zeros(rows, columns, dtype=draw.dtype), torch.arange(columns)
    weight[(3 * each + draw.randint(0, rows)) % rows, each] = (1 - each % 3 % 2 * 2).to(draw.dtype)
    return draw.program.given(weight, is_buffer=True)
