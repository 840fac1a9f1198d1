"""Drawing a `RandomProgram`: awkward shapes, views, ops and writes, and options for the planner."""

from math import prod

import torch

import ktir
from helpers.random_calls import CHANGES
from helpers.random_programs import MAX_ELEMENTS, RandomProgram, Rounding
from helpers.random_values import decades, large_integers, real_arithmetic
from ktir.machine.options import PLANNERS

NEVER, UNLESS_SMALL, ALWAYS, RESULT, ELEMENT = Rounding
SIZES = (2, 3, 1, 4, 5, 6, 7, 8, 12, 16, 31, 32, 33, 37, 63, 64, 65, 96, 100, 128, 130, 192, 256)
SIZES += (320, 509, 1024)
RANKS = (2, 1, 2, 2, 3, 3, 3, 4, 4, 5, 0, 7)
MAX_LINES = 10


def draw_program(random):
    """`random` is a `random.Random`; small draws make a simple program, so Hypothesis shrinks."""
    draw = Draw(random)
    program = draw.program
    draw.source(draw.shape(), draw.dtype)
    families = FAMILIES + (real_arithmetic,) * 8 if program.real else (*FAMILIES, large_integers)
    families += (_matmul, _window, _project, _attend) * 2 * program.precise
    for _ in range(random.randint(1, MAX_LINES)):
        x = draw.value()
        if line := random.choice(families)(draw, x, tuple(program[x].shape)):
            program.add(*line)
    made = [line.split()[0] for line in program.lines]
    text = " ".join(line.partition("=")[2] for line in program.lines)
    program.results = [name for name in made if name not in text or draw.rarely(8)] or ["x0"]
    program.options = draw.options()
    program.change = draw.choice(list(CHANGES)) if draw.rarely(4) else None
    if not program.precise and draw.rarely(2):
        program.matmul_precision = "high"
    return program


class Draw:
    def __init__(self, random, program=None):
        self.choice, self.randint = random.choice, random.randint
        self.program = program or RandomProgram(real=self.rarely(3), precise=self.rarely(5))
        self.aliases, self.dtypes = self.rarely(4), list(self.program.dtypes.values())
        self.sample = lambda items, count: random.sample(list(items), count)
        self.dtype = self.choice([self.dtypes[0], *self.dtypes])

    def rarely(self, odds):
        return self.randint(1, odds) == odds

    def options(self):
        target = {"cores": self.choice((32, 1, 2, 3, 4, 5, 7, 12, 16, 31, 32))}
        if self.rarely(2):
            target["lx_bytes"] = self.choice((65536, 16384, 4096, 1024))
        if self.rarely(3):
            target["span_bytes"] = self.choice((262144, 65536, 16384))
        return {
            "target": ktir.Target(**target),
            "planner": PLANNERS[self.rarely(3)],
            "lx_planning": not self.rarely(5),
            "numerics": "dl16" if self.rarely(6) and self.program.fits_dl16 else "ieee",
        }

    def size(self, room=MAX_ELEMENTS):
        return 0 if self.rarely(150) else self.choice([n for n in SIZES if n <= max(room, 1)])

    def shape(self):
        sizes, rank = [], self.choice(RANKS)
        for left in reversed(range(rank)):
            sizes.append(self.size(MAX_ELEMENTS // 2 // prod(n or 1 for n in sizes) // 2**left))
        return self.sample(sizes, rank)

    def source(self, shape, dtype, is_buffer=False):
        real = self.program.real and dtype.is_floating_point
        return self.program.source(shape, dtype, is_buffer, real and decades(self, dtype))

    def alias(self, shape, dtype):
        """A new input or buffer that overlaps one that is there, if any has room for it."""
        for source in self.program.sources:
            room = source.values.numel() - prod(shape)
            if source.values.dtype == dtype and room >= 0 and not source.view:
                start = self.choice((0, room, min(room, 1)))
                view = f"{source.name}.view(-1)[{start}:{start + prod(shape)}].view({shape})"
                same = source.values.shape == shape and self.rarely(2)
                return self.program.alias(source.name if same else view, self.rarely(4))
        return None

    def value(self):
        """Mostly the latest, so that lines form chains."""
        names = self.program.names
        return self.choice(names[::-1]) if self.rarely(3) else names[-1]

    def dim(self, shape):
        return self.randint(0, len(shape) - 1)

    def like(self, shape, dtype=None):
        """An operand of this shape: a value that has it, or a view of a new tensor."""
        program, shape = self.program, tuple(shape)
        known = [n for n in program.names if program[n].shape == shape]
        known = [n for n in known if dtype in (None, program[n].dtype)]
        if known and self.rarely(2):
            return self.choice(known)
        dtype = dtype or (self.choice(self.dtypes) if self.rarely(6) else self.dtype)
        if self.aliases and (alias := self.alias(shape, dtype)):
            return alias
        stored, view = list(shape), ""
        if shape and self.rarely(4):
            dim, start = self.dim(shape), self.choice((1, 3, 32, 64))
            start = start if prod(shape) * start < MAX_ELEMENTS * shape[dim] else 1
            stored[dim] += start + self.randint(0, 2)
            view = f".narrow({dim}, {start}, {shape[dim]})"
        if len(shape) > 1 and self.rarely(3):
            a, b = self.sample(range(len(shape)), 2)
            stored[a], stored[b] = stored[b], stored[a]
            view = f".transpose({a}, {b}){view}"
        return self.source(stored, dtype, self.rarely(4)) + view

    def broadcast(self, shape, dtype=None):
        if self.rarely(2):
            shape = [1 if self.rarely(3) else n for n in shape[self.randint(0, len(shape)) :]]
        return self.like(shape, dtype)

    def slices(self, shape):
        """The text of a subscript, and the shape that it leaves."""
        parts, left = [], []
        for size in shape:
            start, stop, step = 0, size, 1
            if size > 1 and self.rarely(2):
                edges = [n for n in (0, 1, 2, 5, 32, 64, 128, size // 2, size - 1) if n < size]
                start = self.choice(edges)
                stop = self.choice([size, start + 1, *(n for n in edges if n > start)])
                step = self.choice((1, 1, 1, 2, 3, 64))
            parts.append(":" if (start, stop, step) == (0, size, 1) else f"{start}:{stop}:{step}")
            left.append(len(range(start, stop, step)))
        return f"[{', '.join(parts) or '...'}]", left

    def rows(self, size, distinct):
        count = self.randint(1, min(size, 5) if distinct else 70)
        stride = self.choice([n for n in (1, 7, 11) if size % n or n == 1])
        rows = (torch.arange(count) * stride + self.randint(0, size - 1)) % size
        return self.program.given(rows), count


def _with(shape, dim, size):
    return (*shape[:dim], size, *shape[dim + 1 :])


def _permute(draw, x, shape):
    return f"{x}.permute({draw.sample(range(len(shape)), len(shape))})", NEVER


def _slice(draw, x, shape):
    if shape and 0 not in shape and draw.rarely(4):
        dim = draw.dim(shape)
        return f"{x}.select({dim}, {draw.randint(0, shape[dim] - 1)})", NEVER
    return x + draw.slices(shape)[0], NEVER


def _reshape(draw, x, shape):
    """Merge a run of dims, and cut it again elsewhere."""
    start = draw.randint(0, len(shape))
    stop = draw.randint(min(start + 1, len(shape)), len(shape))
    left, sizes = prod(shape[start:stop]), []
    for _ in range(draw.randint(0, 2) if left and len(shape) < 7 else 0):
        sizes.append(draw.choice([n for n in range(1, min(left, 1024) + 1) if left % n == 0]))
        left //= sizes[-1]
    return f"{x}.reshape({[*shape[:start], left, *sizes, *shape[stop:]]})", NEVER


def _repeat(draw, x, shape):
    count, dim = draw.choice((2, 3, 64)), draw.randint(0, len(shape))
    if prod(shape) * count > MAX_ELEMENTS:
        return None
    if dim == len(shape) or draw.rarely(2):
        return f"{x}.unsqueeze({dim}).expand({[*shape[:dim], count, *shape[dim:]]})", NEVER
    counts = _with((1,) * len(shape), dim, count)
    return draw.choice((f"{x}.repeat({counts})", f"{x}.repeat_interleave({count}, {dim})")), NEVER


def _rearrange(draw, x, shape):
    if not shape:
        return None
    dim, widths = draw.dim(shape), (0, 1, 2, 32, 64, -1)
    pads = [draw.choice(widths) for _ in range(2 * draw.randint(1, min(len(shape), 2)))]
    return draw.choice(
        (
            f"F.pad({x}, {pads}, value=1)",
            f"{x}.flip({dim})",
            f"{x}.roll({draw.choice(SIZES)}, {dim})",
            f"{x}.tril({draw.randint(-2, 2)})",
        )
    ), NEVER


def _cat(draw, x, shape):
    if not shape or draw.rarely(4):
        return f"torch.stack([{x}, {draw.like(shape)}], {draw.randint(0, len(shape))})", NEVER
    dim = draw.dim(shape)
    others = [_with(shape, dim, draw.size(shape[dim] * 2)) for _ in range(draw.randint(1, 2))]
    pieces = [x, *(draw.like(other if draw.rarely(2) else shape) for other in others)]
    return f"torch.cat([{', '.join(draw.sample(pieces, len(pieces)))}], {dim})", NEVER


def _gather(draw, x, shape):
    if not shape or 0 in shape:
        return None
    dim = draw.dim(shape)
    return f"{x}.index_select({dim}, {draw.rows(shape[dim], distinct=False)[0]})", NEVER


def _cast(draw, x, shape):
    return f"{x}.to({draw.choice(list(draw.program.dtypes))}, copy=True)", NEVER


def _on_floats(family):
    def guarded(draw, x, shape):
        return (family if draw.program[x].is_floating_point() else _cast)(draw, x, shape)

    return guarded


@_on_floats
def _unary(draw, x, shape):
    if draw.program.real and draw.program.tolerance(x) > 1:
        return None  # the noisy worlds could all miss the steep part of a function
    return draw.choice(
        [
            *((form.format(x), NEVER) for form in ("-{}", "{}.relu()", "{}.clamp(-3, 5)")),
            *((form.format(x), UNLESS_SMALL) for form in ("{} + 1", "{} * 2", "{0} * {0}")),
            *((form.format(x), RESULT) for form in ("{}.tanh()", "{}.sigmoid()", "F.gelu({})")),
            # These turn padding of zeros into infinities.
            (f"({x}.abs() + 1).log()", RESULT),
            (f"({x}.abs() + 1).rsqrt()", RESULT),
        ]
    )


@_on_floats
def _binary(draw, x, shape):
    a, b = draw.sample((x, draw.broadcast(shape)), 2)
    form = draw.choice(("{} + {}", "{} * {}", "torch.maximum({}, {})"))
    return form.format(a, b), UNLESS_SMALL


def _select(draw, x, shape):
    """Rounding could change the outcome of a comparison, so those take exact values only."""
    if draw.program.is_exact(x) and draw.rarely(2):
        dim = draw.randint(-1, len(shape) - 1)
        forms = ("{0} > 0", "{0} == {0}.amax({1}, True)", "{0}.bool().any({1})", "{0}.argmax({1})")
        return draw.choice(forms).format(x, dim), NEVER
    return f"torch.where({draw.broadcast(shape, torch.bool)}, {x}, {draw.broadcast(shape)})", NEVER


@_on_floats
def _reduce(draw, x, shape):
    dims = draw.sample(range(len(shape)), draw.randint(min(len(shape), 1), min(len(shape), 2)))
    name, rounding = draw.choice(
        (("sum", UNLESS_SMALL), ("amax", NEVER), ("amin", NEVER), ("mean", ALWAYS))
    )
    return f"{x}.{name}({dims}, {draw.rarely(2)})", rounding


@_on_floats
def _normalise(draw, x, shape):
    if draw.program.real and draw.program.tolerance(x) > 1:
        return None  # as in `_unary`
    dim = draw.randint(-1, len(shape) - 1)
    return draw.choice(
        (
            (f"{x} + {x}.amax({dim}, True)", UNLESS_SMALL),
            (f"{x}.softmax({dim})", RESULT),
            (f"F.layer_norm({x}, {shape[-1:]}, eps=1.0)", ALWAYS),
            (f"{x}.cumsum({dim})", UNLESS_SMALL),
        )
    )


@_on_floats
def _matmul(draw, x, shape):
    if not shape:
        return None
    on_left = len(shape) == 1 or not draw.rarely(3)
    k = shape[-1 if on_left else -2]
    n = draw.size(MAX_ELEMENTS // max(k, prod(shape) // (k or 1), 1))
    batch = [1 if draw.rarely(4) else size for size in shape[draw.randint(0, len(shape)) : -2]]
    batch = batch if prod(batch) * k * n <= MAX_ELEMENTS else []
    other = draw.like((*batch, k, n) if on_left else (*batch, n, k), draw.program[x].dtype)
    return f"{x} @ {other}" if on_left else f"{other} @ {x}", UNLESS_SMALL


@_on_floats
def _project(draw, x, shape):
    """Two matmuls, the second of which wants other boxes than the first makes: a shuffle's job."""
    dtype, rows = draw.program[x].dtype, draw.choice((16, 31, 32, 48))
    if len(shape) != 2 or not 0 < shape[0] <= 64 or not 64 < shape[1] <= 192:
        shape = (rows, draw.choice((100, 128, 192)))
        x = draw.like(shape, dtype)
    weight = draw.source((shape[1], draw.choice((192, 256))), dtype)
    hidden = draw.program.add(f"{x} @ {weight}", UNLESS_SMALL)
    return hidden and (f"{hidden}.clamp(-3, 5) @ {weight}.T", UNLESS_SMALL)


@_on_floats
def _attend(draw, x, shape):
    """Long enough to go in blocks where LX is small. Its mask may hide whole rows."""
    dtype, (queries, keys) = draw.program[x].dtype, draw.sample((70, 128, 200, 256, 300, 333), 2)
    heads, groups, width = draw.randint(1, 2), draw.randint(1, 2), draw.choice((3, 8, 64))
    query = draw.like((heads * groups, queries, width), dtype)
    key, value = (draw.like((heads, keys, width), dtype) for _ in "kv")
    band = f"tril({draw.randint(-80, 80)}).triu({draw.randint(-400, -80)})"
    mask = draw.choice(("", "is_causal=True", f"torch.ones({queries}, {keys}).bool().{band}"))
    operands = ", ".join(filter(None, (f"{query}.tanh(), {key}.tanh(), {value}", mask)))
    return f"F.scaled_dot_product_attention({operands}, enable_gqa=True)", ALWAYS


@_on_floats
def _window(draw, x, shape):
    if len(shape) not in (2, 3, 4) or 0 in shape:
        return None
    rank = draw.choice([n for n in (1, 2) if len(shape) - n in (1, 2)])
    kernel = [draw.randint(1, min(3, size)) for size in shape[-rank:]]
    settings = f"{draw.randint(1, 3)}, {[draw.randint(0, size // 2) for size in kernel]}"
    if draw.rarely(2):
        name, rounding = draw.choice((("max", NEVER), ("avg", ALWAYS)))
        return f"F.{name}_pool{rank}d({x}, {kernel}, {settings})", rounding
    channels = shape[-1 - rank]
    groups = draw.choice([1, channels, *([2] if channels % 2 == 0 else [])])
    outputs = groups * draw.choice((1, 2, 5) if groups > 2 else (1, 3, 64, 70))
    weight = draw.like((outputs, channels // groups, *kernel), draw.program[x].dtype)
    settings += f", {draw.randint(1, 2)}, {groups}"
    return f"F.conv{rank}d({x}, {weight}, None, {settings})", UNLESS_SMALL


@_on_floats
def _write(draw, x, shape):
    """A source is cloned, since PyTorch leaves a write that overlaps its source undefined."""
    tensor = draw.program[x]
    if 0 in tensor.stride():
        return None
    if shape and 0 not in shape and draw.rarely(3):
        dim = draw.dim(shape)
        rows, count = draw.rows(shape[dim], distinct=True)
        source = draw.like(_with(shape, dim, count), tensor.dtype)
        return f"{x}.index_copy_({dim}, {rows}, {source}.clone())", NEVER
    subscript, left = draw.slices(shape)
    name, rounding = draw.choice((("copy_", NEVER), ("add_", UNLESS_SMALL)))
    source = draw.broadcast(left, tensor.dtype if draw.program.real else None)  # lest it overflow
    return f"{x}{subscript}.{name}({source}.clone())", rounding


FAMILIES = (_unary, _binary, _binary, _permute, _slice, _reshape, _reshape, _repeat, _rearrange)
FAMILIES += (_cat, _gather, _cast, _select, _reduce, _normalise, _matmul, _matmul, _window, _write)
FAMILIES += (_project, _attend)
REPEATABLE = tuple(family for family in FAMILIES if family not in (_select, _attend))
"""Their lines are as sound on other values. A comparison is so only on exact ones."""
