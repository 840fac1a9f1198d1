"""The `plan` attribute, which carries `ktir-plan`'s decisions to the passes that apply them.

    plan = {lane = 1, steps = [{position = 4, core = [[1, 8], [0, 4]], time = [[0, 2]], loop = 0}]}

`lane` is the loop along the stick, or -1 for none; `staggered` and `swap` may go with it. There
is a step for each device op that the op becomes: its place in the program, and (loop, factor)
pairs for its fold.
"""

from functools import cache
from typing import Any

from torch_mlir import ir

from ktir.dialect.bindings import from_attribute, to_attribute
from ktir.errors import Error
from ktir.fold import Digits, Fold
from ktir.planning.dataflow import Choice, Decision

_NO_LANE = -1


def plan_attribute(choice: Choice | None, decisions: tuple[Decision, ...]) -> ir.Attribute | None:
    fields: dict[str, Any] = {}
    if choice is not None:
        flags = {name: True for name in ("staggered", "swap") if getattr(choice, name)}
        fields = {"lane": _NO_LANE if choice.lane is None else choice.lane, **flags}
    if decisions:
        fields["steps"] = [
            {"position": position, **_fold_fields(fold), **({} if loop is None else {"loop": loop})}
            for position, fold, loop in decisions
        ]
    return to_attribute(fields) if fields else None


@cache
def _fold_fields(fold: Fold) -> dict[str, ir.Attribute]:
    return {name: to_attribute(digits) for name, digits in vars(fold).items() if digits}


def read_plan(attribute: ir.Attribute) -> tuple[Choice | None, tuple[Decision, ...]]:
    try:
        fields = {entry.name: entry.attr for entry in attribute}
        steps = tuple(_decision(step) for step in fields.pop("steps", ()))
        if not fields:
            return None, steps
        lane, flags = _integer(fields.pop("lane")), {k: bool(v) for k, v in fields.items()}
        return Choice(None if lane == _NO_LANE else lane, **flags), steps
    except (AttributeError, KeyError, TypeError, ValueError):
        raise Error(f"cannot read plan = {attribute}") from None


def _decision(step: ir.DictAttr) -> Decision:
    fields = {entry.name: entry.attr for entry in step}
    fold = _fold(fields.get("core"), fields.get("time"))
    loop = _integer(fields["loop"]) if fold.time else None
    return Decision(_integer(fields["position"]), fold, loop)


def _integer(attribute: ir.Attribute) -> int:
    return int(ir.IntegerAttr(attribute).value)


@cache
def _fold(core: ir.Attribute | None, time: ir.Attribute | None) -> Fold:
    return Fold(_digits(core), _digits(time))


def _digits(attribute: ir.Attribute | None) -> Digits:
    digits = dict(() if attribute is None else from_attribute(attribute))
    if not all(type(n) is int and type(f) is int and n >= 0 and f > 1 for n, f in digits.items()):
        raise ValueError(digits)
    return tuple(digits.items())
