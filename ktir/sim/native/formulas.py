"""Pointwise formulas: one pass that loads and widens, computes, and rounds and stores."""

from functools import cache
from typing import NamedTuple

from ktir.sim.elements import Element
from ktir.sim.native import jit
from ktir.sim.native.functions import Pointwise, Vector
from ktir.sim.native.nests import LANES, compile_nest


class Load(NamedTuple):
    """The next array."""

    element: Element
    repeats: bool
    """Whether the array stands still along the innermost loop."""


class Apply(NamedTuple):
    """A NumPy function, or a rounding, of the earlier terms that have these positions."""

    function: Pointwise | Element
    operands: tuple[int, ...]


class Store(NamedTuple):
    """The next array, after all that are loaded."""

    element: Element
    term: int


@cache
def compile_formula(terms: tuple[Load | Apply, ...], stores: tuple[Store, ...]) -> jit.Kernel:
    """The innermost loop must be dense, and it runs on to a multiple of `LANES`."""
    code, values, arrays = jit.Code(LANES), list[str](), 0
    for term in terms:
        if isinstance(term, Load):
            bits = f"i{term.element.size * 8}"
            if term.repeats:
                stored = code.repeat(f"%row{arrays}", bits)
            else:
                stored = code.load(code.at(f"%row{arrays}", "%i", bits), bits)
            values.append(code.widen(term.element, stored))
            arrays += 1
        elif isinstance(term.function, Element):
            values.append(code.round(term.function, values[term.operands[0]]))
        else:
            operands = [Vector(code, values[n]) for n in term.operands]
            values.append(operands[0].apply(term.function, *operands).name)
    for array, (element, stored_term) in enumerate(stores, arrays):
        bits = f"i{element.size * 8}"
        stored = code.narrow(element, values[stored_term])
        code.store(stored, code.at(f"%row{array}", "%i", bits), bits)
    loop = f"scf.for %i = %c0 to %count step %lanes : i64 {{\n{code}\n}}"
    return compile_nest(arrays + len(stores), loop)
