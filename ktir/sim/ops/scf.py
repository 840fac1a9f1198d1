"""`scf` and `func`: control flow, in which the cores need not agree."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.decode import Block, Op
from ktir.sim.interpreter import Interpreter, Operand, rule

_MAX_CALL_DEPTH = 32


@rule("scf.if")
def branch(run: Interpreter, op: Op, condition: Operand) -> list[object]:
    taken = run.known(condition)
    here = run.among_active(taken)
    if here.all() or not here.any():
        return run.run(op.blocks[0 if here.all() else 1])
    with run.masked(taken):
        these = run.run(op.blocks[0])
    with run.masked(~taken):
        those = run.run(op.blocks[1])
    return run.merge(taken, these, those, op.types)


@rule("scf.for")
def loop(
    run: Interpreter, op: Op, lower: Operand, upper: Operand, step: Operand, *initial: object
) -> list[object]:
    lower, upper, step = map(run.known, (lower, upper, step))
    if run.among_active(step).min() < 1:
        raise Error(f"has a step of {run.among_active(step).min()}, which is not positive")
    trips = -((lower.astype(np.int64) - upper) // np.maximum(step, 1))
    fewest, most = int(run.among_active(trips).min()), int(run.among_active(trips).max())
    (body,), carried = op.blocks, list(initial)
    run.spend(max(most, 0))
    for trip in range(most):
        arguments = [np.asarray(lower + trip * step), *carried]
        if trip < fewest:
            carried = run.run(body, arguments)
        else:
            carried = _run_on(run, trip < trips, body, arguments, carried)
    return carried


@rule("scf.parallel")
def parallel(run: Interpreter, op: Op, *operands: Operand) -> list[object]:
    *bounds, _ = op.segments(operands)
    return _each_point(run, op, *([run.uniform(value) for value in each] for each in bounds))


@rule("scf.forall")
def forall(run: Interpreter, op: Op, *operands: Operand) -> list[object]:
    names = ("staticLowerBound", "staticUpperBound", "staticStep")
    pairs = zip(names, op.segments(operands), strict=False)
    return _each_point(run, op, *(run.sizes(op.attributes[name], own) for name, own in pairs))


def _each_point(
    run: Interpreter, op: Op, lower: Sequence[int], upper: Sequence[int], steps: Sequence[int]
) -> list[object]:
    """A core takes the points of a parallel loop in turn."""
    if op.results:
        raise Error("cannot be simulated with results; use scf.for")
    if min(steps, default=1) < 1:
        raise Error(f"has a step of {min(steps)}, which is not positive")
    ranges = list(map(range, lower, upper, steps))
    run.spend(max(prod(map(len, ranges)), *map(len, ranges), 0))
    for point in product(*ranges):
        run.run(op.blocks[0], [np.asarray(counter) for counter in point])
    return []


@rule("scf.index_switch")
def switch(run: Interpreter, op: Op, choice: Operand) -> list[object]:
    default, *blocks = op.blocks
    cases = dict(zip(op.attributes["cases"], blocks, strict=True))
    return run.run(cases.get(run.uniform(choice), default))


@rule("cf.assert")
def assertion(run: Interpreter, op: Op, condition: Operand) -> None:
    if not run.among_active(run.known(condition)).all():
        raise Error(f"fails: {op.attributes['msg']}")


@rule("scf.while")
def while_loop(run: Interpreter, op: Op, *initial: object) -> list[object]:
    (before, after), carried = op.blocks, list(initial)
    condition, *results = run.run(before, carried)
    going = run.known(condition)
    while run.among_active(going).any():
        carried = _run_on(run, going, after, results, carried)
        condition, *results = _run_on(run, going, before, carried, [np.asarray(False), *results])
        going = run.known(condition)
    return results


def _run_on(
    run: Interpreter, cores: Array, block: Block, arguments: list[object], otherwise: list[object]
) -> list[Any]:
    """What a block yields on some cores. The others keep what they have."""
    if run.among_active(cores).all():
        return run.run(block, arguments)
    with run.masked(cores):
        yielded = run.run(block, arguments)
    return run.merge(cores, yielded, otherwise, block.yielded_types)


@rule("scf.execute_region")
def execute_region(run: Interpreter, op: Op) -> list[object]:
    return run.run(op.blocks[0])


@rule("func.call")
def call(run: Interpreter, op: Op, *arguments: object) -> list[object]:
    callee = run.functions.get(op.attributes["callee"])
    if callee is None:
        raise Error(f"calls @{op.attributes['callee']}, which has no body")
    if len(run.callers) >= _MAX_CALL_DEPTH:
        raise Error(f"nests calls more than {_MAX_CALL_DEPTH} deep")
    run.callers.append(run.values)
    run.values = {}
    results = run.run(callee.blocks[0], arguments)
    run.values = run.callers.pop()
    return results
