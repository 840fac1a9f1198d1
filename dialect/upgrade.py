"""Reading the IR of release 0.1.0, in which kernels and time loops were numbers on each op.

Before:  compute {kernel = 0, loop = 3, memory = {space = "lx", address = 0}}, and another like it
After:   kernel { time_loop { compute {memory = #ktir.lx<0>}, and the other } }
"""

import re
from itertools import groupby

from torch_mlir import ir

from ktir.compute import Choice
from ktir.dialect.attributes import Placement, memory_attribute, plan_attribute, read_fold
from ktir.dialect.bindings import OpError, attribute_of, children, functions, ops_in
from ktir.dialect.ops import ComputeOp, KernelOp, TimeLoopOp
from ktir.dialect.regions import enclose
from ktir.errors import Error

_TAG = re.compile(r"\b(?:(?:memory|plan)\s*=\s*\{|(?:kernel|loop)\s*=)")


def holds_tags(code: str) -> bool:
    return bool(_TAG.search(code))


def upgrade(module: ir.Operation) -> None:
    """Rewrite whatever tags the module has, and verify it."""
    for function in functions(module).values():
        for op in children(function):
            if op.name.startswith("ktir."):
                _upgrade_dictionaries(op)
        for run in _runs(function, "kernel"):
            enclose(run, KernelOp)
        kernels = [op for op in ops_in(function) if isinstance(op.opview, KernelOp)]
        for run in (run for parent in (function, *kernels) for run in _runs(parent, "loop")):
            enclose(run, TimeLoopOp, {"trips": _trips(run[0])})
    module.verify()


def _upgrade_dictionaries(op: ir.Operation) -> None:
    attributes = op.attributes
    if isinstance(attributes.get("memory"), ir.DictAttr):
        match attribute_of(op, "memory"):
            case {"space": "ddr" | "lx" as space, "address": int(address)}:
                attributes["memory"] = memory_attribute(Placement(space, address))
    if isinstance(attributes.get("plan"), ir.DictAttr):
        match attribute_of(op, "plan"):  # the folds that it lists will be found again
            case {"lane": int(lane), **rest}:
                flags = (rest.get(name) is True for name in ("staggered", "swap"))
                attributes["plan"] = plan_attribute(Choice(None if lane < 0 else lane, *flags))
            case {"steps": _}:
                del attributes["plan"]


def _runs(parent: ir.Operation, tag: str) -> list[list[ir.Operation]]:
    """The ops that share each number, which they lose."""

    def take(op: ir.Operation) -> object:
        if not isinstance(op.opview, ComputeOp) or tag not in op.attributes:
            return None
        number = attribute_of(op, tag)
        del op.attributes[tag]
        return number

    runs: dict[int, list[ir.Operation]] = {}
    for number, group in groupby(ops_in(parent), take):
        if number is not None:
            run = list(group)
            if type(number) is not int or runs.setdefault(number, run) is not run:
                message = f"has {tag} = {number}, which must number one run of adjacent ops"
                raise OpError(run[0], message)
    return list(runs.values())


def _trips(op: ir.Operation) -> int:
    try:
        return read_fold(op.attributes.get("fold"), len(attribute_of(op, "sizes"))).trips
    except Error as error:
        raise OpError(op, str(error)) from None
