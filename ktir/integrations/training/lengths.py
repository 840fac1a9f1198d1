"""The sizes of a batch that `dynamic_shapes` leaves free, and tracing with symbols for them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sympy
import torch
from torch import Tensor
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ktir.frontend.calling.calls import Call
from ktir.frontend.torch_private import FakeTensorMode, SymbolicMode, free_size
from ktir.frontend.varying.ranges import Range, ranges_of, require_in_range


class Length(NamedTuple):
    """One size that varies, which several dims of the batch may have."""

    range: Range
    dims: tuple[tuple[int, int], ...]
    """For each dim that has this size, the position of its tensor in the batch, and the dim."""


Lengths = tuple[Length, ...]


def lengths_of(spec: object, model: torch.nn.Module, call: Call) -> Lengths:
    """Raises if a size is out of range. As for any tracer, a size of 0 or 1 does not vary."""
    shapes = {name: each.shape for name, each in zip(call.names, call.specs, strict=True)}
    ranges = [] if spec is None else ranges_of(spec, model, call, shapes)
    require_in_range(ranges, shapes)
    tied: dict[object, list[Range]] = {}
    for each in ranges:
        if shapes[each.input][each.dim] > 1 and each.least < each.most:
            tied.setdefault((each.name or each, each.step, each.offset), []).append(each)
    return tuple(
        Length(group[0], tuple((call.names.index(x.input), x.dim) for x in group))
        for group in tied.values()
    )


def sizes_of(lengths: Lengths, shapes: Sequence[Sequence[int]]) -> list[int]:
    return [shapes[at][dim] for at, dim in (each.dims[0] for each in lengths)]


def resized(
    shapes: Iterable[Sequence[int]], lengths: Lengths, sizes: Iterable[int]
) -> list[list[int]]:
    """The shapes of a batch with another size for each length."""
    changed = list(map(list, shapes))
    for length, size in zip(lengths, sizes, strict=True):
        for at, dim in length.dims:
            changed[at][dim] = size
    return changed


def symbol(number: int) -> sympy.Symbol:
    """What stands for a length in a formula."""
    return sympy.Symbol(f"length{number}", integer=True, positive=True)


def hints(sizes: Iterable[int | torch.SymInt]) -> list[int]:
    """The values that sizes have in the batch that is traced, which fixes none of them."""
    return [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]


def dynamic_shapes(
    lengths: Lengths, tensors: int, draws: Sequence[Sequence[sympy.Expr]]
) -> dict[str, object]:
    """Gives the varying dims of the compiled step, whose random numbers vary with its batch."""
    batch, dims = [dict[int, object]() for _ in range(tensors)], dict[sympy.Expr, object]()
    for number, (allowed, places) in enumerate(lengths):
        most = allowed.most if allowed.is_bounded else None
        dims[symbol(number)] = own = Dim(symbol(number).name, min=allowed.least, max=most)
        for at, dim in places:
            batch[at][dim] = own
    drawn = [{n: dims.get(x, Dim.AUTO) for n, x in enumerate(s) if x.free_symbols} for s in draws]
    return {"batch": batch} | ({"draws": drawn} if drawn else {})


class Symbols:
    """Tensors to trace with, and what the trace then takes their sizes to be."""

    def __init__(self, call: Call, lengths: Lengths, device: torch.device) -> None:
        self._facts, shapes = ShapeEnv(), [spec.shape for spec in call.specs]
        self.mode = (SymbolicMode if lengths else FakeTensorMode)(
            allow_non_fake_inputs=True, shape_env=self._facts, static_shapes=True
        )
        self._sizes = [
            free_size(self._facts, symbol(number).name, size)
            for number, size in enumerate(sizes_of(lengths, shapes))
        ]
        self._names = {size.node.expr: symbol(n) for n, size in enumerate(self._sizes)}
        with self.mode:
            self.batch: list[Tensor] = [
                torch.empty(shape, dtype=spec.dtype, device=device)
                for shape, spec in zip(
                    resized(shapes, lengths, self._sizes), call.specs, strict=True
                )
            ]

    def formula(self, size: int | torch.SymInt) -> sympy.Expr:
        known = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
        return known.xreplace(self._names)

    def condition(self) -> str | None:
        """What the lengths must meet for the model to take the path that was traced."""
        return self._facts.produce_guards_expression(self._sizes) if self._sizes else None


def holds(condition: str | None, sizes: Sequence[int]) -> bool:
    """Evaluates a condition. If the sizes are another trace's symbols, it guards that trace."""
    return condition is None or bool(_FACTS.evaluate_guards_expression(condition, sizes))


_FACTS = ShapeEnv()
