"""Respelling a `linalg.generic`'s body with `spyreop`, which IBM's scheduler wants for `math`.

Before:  1 / (1 + math.exp(-x))
After:   spyreop.sigmoid x
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.bindings import attribute_of, body, children, create, erase_unused, region_of
from ktir.dialect.scalars import Math, Scalar
from ktir.dialect.upstream.spyreop import INTRINSICS, PREDICATES
from ktir.opfuncs import OPFUNCS
from ktir.support.memo import memoized
from ktir.upstream.builders import replace
from ktir.upstream.elementwise import is_widened_float16

_BY_OPFUNC = {each.opfunc: name for name, each in INTRINSICS.items() if each.opfunc}
_BY_OPFUNC |= dict.fromkeys(PREDICATES, "spyreop.compare")
_ONE_FOR_ONE = {
    "math.exp": "spyreop.exp",
    "math.sqrt": "spyreop.sqrt",
    "arith.divf": "spyreop.realdiv",
}


class _Call(NamedTuple):
    name: str
    attributes: Mapping[str, object]


def use_intrinsics(generic: ir.Operation) -> None:
    """A body that is just what an OpFunc means becomes one op. Others keep their shape."""
    *ops, end = children(generic)
    *inputs, _ = body(generic).arguments
    numbers = [attribute_of(op, "value") for op in ops if op.name == "arith.constant"]
    call = _recognise(_code(generic), tuple(n for n in numbers if isinstance(n, float)))
    if call and ("f32" in INTRINSICS[call.name].types or is_widened_float16(generic)):
        with ir.InsertionPoint(end):
            end.operands[0] = create(call.name, inputs, [inputs[0].type], call.attributes).result
        erase_unused(ops)
        return
    for op in ops:
        if (name := _ONE_FOR_ONE.get(op.name)) and str(op.result.type) in INTRINSICS[name].types:
            with ir.InsertionPoint(op):
                replace(op, create(name, op.operands, [op.result.type]).result)


def _code(op: ir.Operation) -> Hashable:
    """An op's body, in a form that is equal for equal code."""
    numbers = {value: n for n, value in enumerate(body(op).arguments)}
    lines: list[Hashable] = [tuple(value.type for value in numbers)]
    for inner in children(op):
        attributes = tuple(inner.attributes[name] for name in inner.attributes)
        lines.append((inner.name, attributes, *map(numbers.get, inner.operands)))
        numbers |= {value: n for n, value in enumerate(inner.results, len(numbers))}
    return tuple(lines)


@memoized
def _recognise(code: Hashable, numbers: tuple[float, ...]) -> _Call | None:
    """Lower each OpFunc that has an intrinsic, with the body's first constants for its own."""
    scratch, single = ir.Module.create(), ir.F32Type.get()
    for opfunc, name in ((OPFUNCS[key], name) for key, name in _BY_OPFUNC.items()):
        if len(constants := numbers[: len(opfunc.constants)]) < len(opfunc.constants):
            continue
        with ir.InsertionPoint(scratch.body):
            lowered = create("linalg.generic", regions=1)
        with region_of(lowered, [single] * (opfunc.arity + 1)) as (*inputs, _):
            create("linalg.yield", [opfunc.meaning(Math, *map(Scalar, inputs), *constants).value])
        if _code(lowered) == code:
            values = [ir.FloatAttr.get(single, each) for each in constants] or [opfunc.name]
            return _Call(name, dict(zip(INTRINSICS[name].attributes, values, strict=False)))
    return None
