"""How each of `main`'s load-time values follows from its arguments, in terms that programs share.

A load function makes many results at once, and differs from one program to the next. So a result
is described by just the calls that lead to it: `t(%3)` in one program and `t(%7)` in another have
the same recipe, and are the same value if those two arguments are the same tensor.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.aten import Slot, leaves, read_function, substitute
from ktir.dialect.bindings import attribute_of, body, functions, ops_in
from ktir.dialect.module import main_of


class Derivation(NamedTuple):
    recipe: str
    """A digest of the calls."""
    arguments: tuple[int, ...]
    """The positions in `main` of what they read, in the order in which they first do."""


def derivations_of(module: ir.Operation) -> dict[ir.Value, Derivation]:
    """Says how each argument, literal and result of a load-time call on those is derived."""
    main, known = main_of(module), functions(module)
    found = {x: Derivation(str(x.type), (n,)) for n, x in enumerate(body(main).arguments)}
    for op in ops_in(main):
        if op.name == "torch.vtensor.literal":
            found[op.result] = _derived((str(op.attributes["value"]), str(op.result.type)), ())
        elif op.name == "func.call" and all(operand in found for operand in op.operands):
            function = known[attribute_of(op, "callee")]
            if attribute_of(function, "ktir.kind") == "load":
                given = [found[operand] for operand in op.operands]
                found.update(zip(op.results, _results(function, given, op), strict=True))
    return found


def _results(function: ir.Operation, given: list[Derivation], op: ir.Operation) -> list[Derivation]:
    if not len(function.regions[0].blocks):
        return [_derived((str(function), n), given) for n in range(len(op.results))]
    arguments, calls, results, _ = read_function(function)
    found: dict[Slot | None, Derivation] = dict(zip(arguments, given, strict=True))

    def of(slot: Slot) -> Derivation:
        if slot.literal is None:
            return found[slot]
        return _derived((slot.literal.tobytes(), slot.shape, slot.dtype.name), ())

    for call in calls:
        operands = [of(slot) for slot in leaves(call.args, Slot)]
        constants = substitute(call.args, Slot, lambda _: ...)
        for n, slot in enumerate(call.results):
            found[slot] = _derived((call.name, constants, n, slot and slot.dtype.name), operands)
    return [of(slot) for slot in results]


def _derived(step: object, operands: Sequence[Derivation]) -> Derivation:
    places: dict[int, int] = {}
    reads = [
        (operand.recipe, [places.setdefault(n, len(places)) for n in operand.arguments])
        for operand in operands
    ]
    return Derivation(hashlib.sha256(repr((step, reads)).encode()).hexdigest()[:32], tuple(places))
