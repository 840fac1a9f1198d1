"""What a `ktir.attention` says, as plain values, and how to build and read one."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch_mlir import ir

from ktir.compute import Access, Sizes
from ktir.dialect.attributes import access_map, integers, read_access
from ktir.dialect.bindings import attribute_of, create
from ktir.dialect.compute import trips_around
from ktir.errors import Error

FAR = 1 << 40
"""A band's limit on a side where it has none."""
MAX_HEAD_LOOPS = 4
DTYPES = ("f16", "bf16", "f32")

STEPS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "bias"), 1),
    **dict.fromkeys(("keep", "hide", "clip"), 2),
    **dict.fromkeys(("tanh", "widen"), 0),
}
"""How many arguments each kind of step has, besides the scores."""


class Band(NamedTuple):
    """Query `i` sees key `j` if `low <= j - i <= high`. `Band(high=0)` is causal."""

    low: int = -FAR
    high: int = FAR

    def __and__(self, other: "Band") -> "Band":
        return Band(max(self.low, other.low), min(self.high, other.high))

    def seen(self, queries: int, keys: int) -> NDArray[np.int64]:
        """Counts the keys that each query sees."""
        rows = np.arange(queries)
        return (np.minimum(rows + self.high + 1, keys) - np.maximum(rows + self.low, 0)).clip(0)


class Step(NamedTuple):
    """A pointwise change to the scores. Its arguments are operands of the op, and then numbers."""

    name: str
    numbers: tuple[float, ...] = ()

    @property
    def operands(self) -> int:
        return STEPS[self.name] - len(self.numbers)

    @property
    def tests(self) -> bool:
        """Whether the step's first argument is a boolean mask."""
        return self.name in ("keep", "hide")


class Attention(NamedTuple):
    """`softmax(steps(query @ key.T * scale)) @ value`, over the keys in a band."""

    sizes: Sizes
    """The loops over heads, and then over queries, keys, a key's width and a value's width."""
    dtype: str
    scale: float
    band: Band
    steps: tuple[Step, ...]
    is_safe: bool
    """Whether a query that sees no key gives zeros, and not NaN."""

    @property
    def hidden_macs(self) -> int:
        """Counts the multiply-adds of the two products that lie outside the band."""
        *heads, queries, keys, width, value_width = self.sizes
        hidden = queries * keys - int(self.band.seen(queries, keys).sum())
        return prod(heads) * hidden * (width + value_width)

    @property
    def loops(self) -> list[tuple[int, ...]]:
        """Lists the loops along the dims of each operand, and then of the first result."""
        *heads, i, j, d, e = range(len(self.sizes))
        others = [(i, j)] * sum(step.operands for step in self.steps)
        return [(*heads, *matrix) for matrix in ((i, d), (j, d), (j, e), *others, (i, e))]

    @property
    def result_loops(self) -> list[tuple[int, ...]]:
        """Lists the loops that are dims of the result, and those of the logsumexp."""
        loops = self.loops[-1]
        return [tuple(n for n in each if self.sizes[n] > 1) for each in (loops, loops[:-1])]


def build_attention(
    attention: Attention,
    operands: Sequence[ir.Value],
    accesses: Sequence[Access],
    results: Sequence[ir.Type],
) -> ir.Operation:
    """Builds the op. `accesses` has a map for each operand, and one for the first result."""
    attributes = {
        "sizes": attention.sizes,
        "maps": [access_map(access, len(attention.sizes)) for access in accesses],
        "dtype": attention.dtype,
        "scale": attention.scale,
        "band": None if attention.band == Band() else attention.band,
        "steps": [(step.name, *step.numbers) for step in attention.steps] or None,
        "safe": ir.UnitAttr.get() if attention.is_safe else None,
    }
    return create("ktir.attention", operands, results, attributes)


def read_attention(op: ir.Operation) -> tuple[Attention, list[Access]]:
    """Reads what the op says, and its maps."""
    sizes, dtype = integers(attribute_of(op, "sizes"), "sizes"), attribute_of(op, "dtype")
    if not 4 <= len(sizes) <= 4 + MAX_HEAD_LOOPS or min(sizes) < 1:
        raise Error(f"expects 4 to {4 + MAX_HEAD_LOOPS} positive sizes, but has {list(sizes)}")
    if dtype not in DTYPES:
        raise Error(f"expects a dtype among {', '.join(DTYPES)}, but has {dtype}")
    limits = integers(attribute_of(op, "band", Band()), "band")
    if len(limits) != 2 or max(map(abs, limits)) > FAR:
        raise Error(f"expects a band of two limits within {FAR}, but has {list(limits)}")
    steps = tuple(map(_read_step, attribute_of(op, "steps", ())))
    if any(step.name == "bias" for step in steps[:-1]):
        raise Error("expects no step after a bias")
    scale, is_safe = attribute_of(op, "scale"), "safe" in op.attributes
    maps = [read_access(map, len(sizes), trips_around(op)) for map in op.attributes["maps"]]
    return Attention(sizes, dtype, scale, Band(*limits), steps, is_safe), maps


def _read_step(fields: object) -> Step:
    name, *numbers = fields if isinstance(fields, tuple) and fields else (fields,)
    if not isinstance(name, str) or name not in STEPS:
        raise Error(f"expects each step to be one of {', '.join(STEPS)}, but has {name}")
    step = Step(name, tuple(numbers))
    least, most = int(step.tests or name == "bias"), 0 if name == "clip" else STEPS[name]
    if not least <= step.operands <= most or not all(type(n) is float for n in numbers):
        raise Error(f"cannot give the numbers {numbers} to the step {name}")
    return step
