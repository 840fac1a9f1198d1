"""Strided copies that convert as they go. There is one kernel for each choice of element types."""

from collections import Counter
from functools import cache

from ktir.sim.elements import Element
from ktir.sim.native import jit
from ktir.sim.native.nests import LANES, compile_nest

WORTH_COMPILING = 1 << 21
_FORESEEN = 16
_FEW = 4
"""A cast to or from float32 moves runs of this many elements."""
_work: Counter[tuple[Element, Element | None, Element]] = Counter()

_INNERMOST = """
%size0 = arith.constant {sizes[0]} : i64
%size1 = arith.constant {sizes[1]} : i64
%dense0 = arith.cmpi eq, %step0, %size0 : i64
%dense1 = arith.cmpi eq, %step1, %size1 : i64
%dense = arith.andi %dense0, %dense1 : i1
%densely = arith.select %dense, %count, %c0 : i64
%few = arith.constant {few} : i64
%after_vectors = arith.remui %densely, %lanes : i64
%vectors_end = arith.subi %densely, %after_vectors : i64
%after_groups = arith.remui %densely, %few : i64
%groups_end = arith.subi %densely, %after_groups : i64
scf.for %i = %c0 to %vectors_end step %lanes : i64 {{
  {vectors}
}}
scf.for %i = %vectors_end to %groups_end step %few : i64 {{
  {groups}
}}
scf.for %i = %groups_end to %count step %c1 : i64 {{
  {scalars}
}}
"""


def kernel_for(
    source: Element, via: Element | None, target: Element, work: int
) -> jit.Kernel | None:
    """The copy from `source` to `target` that rounds to `via` on its way, or None to use NumPy.

    `work` is in elements. Until they add up to `WORTH_COMPILING`, NumPy is done sooner.
    """
    _work[source, via, target] += work
    if _work[source, via, target] < WORTH_COMPILING or not jit.is_on():
        return None
    if source is target and via is None:
        return _compile((source.size, source.size), None) if source.size <= 8 else None
    if source.widen and target.narrow and (via is None or via.narrow):
        return _compile((source.size, target.size), (source, via, target))
    return None


def foresee(source: Element, via: Element | None, target: Element, work: int) -> None:
    """Counts a copy that is yet to run, if its kernel could join others that wait to be compiled.

    It counts several times, since a kernel costs less in a batch, and a traced step runs often.
    """
    if jit.is_waiting():
        kernel_for(source, via, target, work * _FORESEEN)


@cache
def _compile(
    sizes: tuple[int, int], conversion: tuple[Element, Element | None, Element] | None
) -> jit.Kernel:
    def body(lanes: int, stride: str) -> jit.Code:
        code = jit.Code(lanes)
        skips = (code.op(f"arith.muli %i, %{stride}{n} : i64") for n in range(2))
        given, made = (code.at(f"%row{n}", skip) for n, skip in enumerate(skips))
        value = code.load(given, f"i{sizes[0] * 8}")
        if conversion:
            source, via, target = conversion
            value = code.narrow(target, code.round(via, code.widen(source, value)))
        code.store(value, made, f"i{sizes[1] * 8}")
        return code

    vectors, groups, scalars = body(LANES, "size"), body(_FEW, "size"), body(1, "step")
    loops = _INNERMOST.format(
        sizes=sizes, few=_FEW, vectors=vectors, groups=groups, scalars=scalars
    )
    return compile_nest(2, loops)
