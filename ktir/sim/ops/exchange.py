"""`ktdp`'s inter-tile ops: partial results that pass between cores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.addressing import Selection, axis_subscripts
from ktir.sim.affine import Set, compact
from ktir.sim.decode import Op
from ktir.sim.faults import Fault
from ktir.sim.grid import MAX_GRID
from ktir.sim.interpreter import Interpreter, rule
from ktir.sim.ops.arith import FUNCTIONS
from ktir.sim.ops.linalg import Reduction, monoid_of
from ktir.sim.ops.tensor import reshape
from ktir.sim.tensors import Shape, Strided


@dataclass
class Future:
    sent: list[Strided | Reduction]
    groups: Array
    """The groups' numbers."""
    producers: Array
    """[group, core]"""
    arrived: Array
    """The cores that reached the op."""

    @cached_property
    def partials(self) -> list[Strided]:
        return [each if isinstance(each, Strided) else each.result() for each in self.sent]


def _members(run: Interpreter, cores: Set, groups: Array) -> Array:
    inside = cores.contains([np.arange(run.grid.cores), groups[:, None]])
    return np.broadcast_to(inside, (len(groups), run.grid.cores))


def _active(run: Interpreter) -> Array:
    return np.broadcast_to(True if run.active is None else run.active, run.grid.shape).ravel()


def _table(run: Interpreter, per_core: Array) -> Array:
    return compact(per_core.reshape(run.grid.shape))


@rule("ktdp.inter_tile_produce")
def produce(run: Interpreter, op: Op) -> Future:
    numbered: Set = op.types[0].detail
    (span,) = numbered.bounds()
    groups = np.array(span[:MAX_GRID], np.int64)
    groups = groups[np.broadcast_to(numbered.contains([groups]), groups.shape)]
    producers = _members(run, op.attributes["producer_tiles_per_group"], groups)
    arrived = _active(run) & producers.any(0)
    if not arrived.any():
        return Future([], groups, producers, arrived)
    with run.masked(_table(run, arrived)):
        partials = run.run(op.blocks[0], [_table(run, groups @ producers)])
    return Future(partials, groups, producers, arrived)


def _sources(run: Interpreter, op: Op, future: Future) -> Array:
    """[consumer, producer]: whose partials each core receives."""
    consumers = _members(run, op.attributes["consumer_tiles_per_group"], future.groups)
    sources = (consumers & _active(run))[:, :, None] & future.producers[:, None, :]
    if dependency := op.attributes.get("producer_dependency_per_consumer"):
        cores = np.arange(run.grid.cores)
        sources = sources & dependency.contains(
            [cores, cores[:, None], future.groups[:, None, None]]
        )
    sources = np.asarray(sources.any(0))
    if (absent := sources & ~future.arrived).any():
        core = absent.any(0).argmax()
        raise Fault(f"waits for core {core}, which never produces", np.flatnonzero(absent.any(1)))
    run.tape.exchange(sources)
    return sources


def _from_cores(run: Interpreter, partial: Strided, cores: Array) -> Strided:
    shape = run.shape_of(partial)
    selection = Selection(shape, axis_subscripts(len(shape)), cores=_table(run, cores))
    return run.tape.take(partial, selection)


def _deliver(run: Interpreter, op: Op, values: Sequence[Strided], sources: Array) -> list[Strided]:
    consumers, delivered = _table(run, np.asarray(sources.any(1))), []
    for position, type in enumerate(op.types):
        shape = type.shape or ()
        if not consumers.any():
            value = run.tape.spread(np.zeros((), type.element.compute), run.sizes(shape, ()))
        else:  # a draft of the syntax lets the result drop a dim of size 1
            value = values[position]
            value = value if min(shape, default=0) < 0 else reshape(run, value, shape)
        delivered.append(run.tape.confine(value, consumers))
    return delivered


@rule("ktdp.inter_tile_consume")
def consume(run: Interpreter, op: Op, future: Future) -> list[Strided]:
    sources = _sources(run, op, future)
    if sources.sum(1).max() > 1:
        raise Error(f"gives core {sources.sum(1).argmax()} more than one source")
    values = [_from_cores(run, partial, sources.argmax(1)) for partial in future.partials]
    return _deliver(run, op, values, sources)


@rule("ktdp.inter_tile_reduce")
def reduce(run: Interpreter, op: Op, future: Future, *identities: Strided) -> list[Strided]:
    sources, (combiner,) = _sources(run, op, future), op.blocks
    if not sources.any():
        return _deliver(run, op, [], sources)
    monoid = monoid_of(combiner, combiner.arguments[0])
    if monoid and set(monoid.operands) == set(combiner.arguments) and (axes := _axes(run, sources)):
        function, element = FUNCTIONS[monoid.name], monoid.types[0].element
        assert isinstance(function, np.ufunc)
        if isinstance(sent := future.sent[0], Reduction) and sent.joins is function:
            total = sent.result(axes)
        else:
            total = run.tape.reduce(function, future.partials[0], axes)
            total = run.tape.round(total, element) if element.is_narrow else total
        return _deliver(run, op, [total], sources)
    counts, ranked = sources.sum(1), np.argsort(~sources, axis=1, kind="stable")
    totals = [_from_cores(run, partial, ranked[:, 0]) for partial in future.partials]
    for rank in range(1, counts.max()):
        terms = [_from_cores(run, partial, ranked[:, rank]) for partial in future.partials]
        combined = run.run(combiner, [*totals, *terms])
        if (done := (counts > 0) & (counts <= rank)).any():
            combined = run.merge(_table(run, done), totals, combined, op.types)
        totals = combined
    return _deliver(run, op, totals, sources)


def _axes(run: Interpreter, sources: Array) -> Shape:
    """The core axes along which every consumer's sources lie, if they fill those axes exactly."""
    digits = np.indices(run.grid.shape).reshape(len(run.grid.shape), run.grid.cores)
    differ = ((digits[:, :, None] != digits[:, None, :]) & sources).any((1, 2))
    axes = tuple(int(axis) - len(differ) for axis in np.flatnonzero(differ))
    size = prod(run.grid.shape[axis] for axis in axes)
    if np.isin(sources.sum(1), (0, size)).all():
        return axes
    run.tape.irregular += 1
    return ()
