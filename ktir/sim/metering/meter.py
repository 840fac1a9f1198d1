"""Tracing a kernel to find its device ops, and where each one's operands come from.

A load is no op of its own. It is charged to the first op that reads its value, through any casts
and reshapes, and later readers find that value in LX. A store is charged to the op that made its
value. So a load, an `arith.extf`, an add and a store are one op, as they are in a plan.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from math import prod
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np

from ktir.cost import MEASURED_BITS
from ktir.dialect.upstream.ktdp import LX_ROW
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.decode import Block, Op, Type
from ktir.sim.interpreter import Interpreter
from ktir.sim.metering.kinds import (
    is_move,
    is_restickify,
    is_time_loop,
    is_work,
    loops_of,
    matrix_factors,
    regroups_nibbles,
    scales,
)
from ktir.sim.metering.steps import Product, Step
from ktir.sim.metering.traffic import Access, Ring, access_of, extent_of, ring_of
from ktir.sim.ops.exchange import Future
from ktir.sim.ops.ktdp import Tile, parts_of
from ktir.sim.ops.linalg import Reduction, loop_sizes
from ktir.sim.pointers import Binding, lowest
from ktir.sim.tape import Tape
from ktir.sim.tensors import Shape, Strided, Value
from ktir.target import STICK_BYTES

_MOST_ELEMENTS = 1 << 40
_SOFTMAX_PASSES = 5  # a maximum, a difference, an exponential, a sum and a quotient


@dataclass(eq=False)
class Source:
    """A tensor that was loaded from LPDDR5, or that an op made."""

    elements: int
    bits: int
    born: int
    maker: Step | None = None
    load: tuple[Op, Hashable, Access] | None = None
    first_reader: Step | None = None
    held_until: int | None = None
    """When it was last read from LX, if it ever was."""


class Flow(NamedTuple):
    """Where a value comes from."""

    sources: tuple[Source, ...] = ()
    bits: int = 0
    """The width of the narrowest type that it has had."""
    block: Hashable = None
    """What is equal for two values that are the same block of an operand."""
    loaded_bits: int = 0
    """The width that it had in memory, if it comes straight from there."""
    sticks: int = 0
    """How many sticks it has, if each holds one element."""


class Touched(NamedTuple):
    """What a tile reaches."""

    in_ddr: list[tuple[Hashable, Access]]
    exchange: Step | None
    """The exchange, if it reaches the LX of other cores."""
    is_sparse: bool


class Meter(Interpreter):
    """An interpreter that also notes each device op. Its tape need not be played."""

    def __init__(
        self,
        tape: Tape,
        functions: Mapping[str, Op],
        absolute: Callable[[bool], Binding],
        stand_ins_are_lx: bool,
    ) -> None:
        super().__init__(tape, functions, absolute)
        self.steps: list[Step] = []
        self._stand_ins_are_lx = stand_ins_are_lx
        ops = [op for function in functions.values() for op in function.walk()]
        repeated = (op for op in ops if op.name == "func.func" or is_time_loop(op))
        self._trips = {block for op in repeated for block in op.blocks}
        self._work = {op: matrix_factors(op) for op in ops if is_work(op)}
        self._open: dict[Op, Step] = {}
        """The steps of the current trip, which further blocks of the same ops add to."""
        self._flows: WeakKeyDictionary[Strided, Flow] = WeakKeyDictionary()
        self._sources: list[Source] = []
        self._lx_views: dict[Hashable, int] = {}
        self._clock, self._picked, self._in_body = count(), 0, False

    def run(self, block: Block, arguments: Sequence[object] = ()) -> list[Any]:
        outer = self._open
        self._open = {} if block in self._trips else outer
        try:
            return super().run(block, arguments)
        finally:
            self._open = outer

    def choose(self, condition: Value, this: object, that: object, type: Type) -> object:
        chosen = super().choose(condition, this, that, type)
        if isinstance(chosen, Strided) and chosen not in self._flows:
            self._flows[chosen] = self._flow(this, that)
        return chosen

    def evaluate(self, op: Op, operands: Sequence[Any]) -> object:
        if self._in_body or op.name.startswith(("scf.", "func.", "ktdp.inter_tile_produce")):
            return super().evaluate(op, operands)
        self._in_body = True
        try:
            value = super().evaluate(op, operands)
        finally:
            self._in_body = False
        results = [self._own(each) for each in (value if type(value) is list else [value])]
        if op.name == "ktdp.store":
            self._store(op, *operands)
        for position, result in enumerate(results):
            if isinstance(result, Strided):
                self._flows[result] = self._describe(op, operands, result, position)
        return results if type(value) is list else results[0]

    def finish(self) -> int:
        """Charge the loads that no op has read, and give the most bytes of LX in use at once."""
        changes = []
        for source in self._sources:
            if source.load and not source.first_reader:
                op, _, access = source.load
                step = self._step(op, Flow((source,), source.bits), 0)
                step.points[np.unique(access.cores)] += source.elements
                step.result_bits = step.bits
            if source.held_until is not None:
                size = -(-source.elements * source.bits // 8 // STICK_BYTES) * STICK_BYTES
                changes += [(source.born, size), (source.held_until, -size)]
        values = max(accumulate(size for _, size in sorted(changes)), default=0)
        return values + sum(self._lx_views.values())

    def _own(self, result: object) -> object:
        """A result as an object of its own, since an op may hand its operand back unchanged."""
        if isinstance(result, Reduction):
            result = result.result()
        if isinstance(result, Strided) and result in self._flows:
            return self.tape.reinterpret(result, result.element)
        return result

    def _flow(self, *values: object) -> Flow:
        flows = [self._flows[v] for v in values if isinstance(v, Strided) and v in self._flows]
        flows = [flow for flow in flows if flow.bits]
        sources = dict.fromkeys(source for flow in flows for source in flow.sources)
        return flows[0]._replace(sources=tuple(sources)) if flows else Flow()

    def _describe(self, op: Op, operands: Sequence[Any], result: Strided, position: int) -> Flow:
        bits, elements = _bits(op.types[position]), prod(self.shape_of(result))
        if op.name == "ktdp.load":
            return self._load(op, operands[0], elements, bits)
        if op.name.startswith("ktdp.inter_tile_"):
            return self._exchange(op, operands[0], position, elements, bits)
        if op in self._work and not self._is_part_of_neighbour(op, operands):
            step = self._open[op] if position else self._compute(op, operands, result)
            return self._made(step, elements, bits)
        is_structured = op.name.startswith("linalg.")
        flow = self._flow(*operands[: -len(op.results) if is_structured else None])
        if op.name == "tensor.extract_slice":
            offsets = [each.tobytes() for each in operands if isinstance(each, np.ndarray)]
            return flow._replace(block=(flow.block, *offsets))
        bits = bits // 2 if regroups_nibbles(op) else bits
        for source in flow.sources:
            if source.maker and bits < source.bits:  # the op itself rounds its result
                source.bits = source.maker.result_bits = bits
        return flow._replace(bits=min(flow.bits, bits))

    def _is_part_of_neighbour(self, op: Op, operands: Sequence[Any]) -> bool:
        """Whether an op scales a reduction by a constant, or copies one that cores combined.

        It is also free to rearrange a narrow format, whose sticks a matmul reads as they are.
        """
        flows = [flow for flow in map(self._flow, operands) if flow.bits]
        if flows and flows[0].bits < MEASURED_BITS and is_restickify(op):
            return True
        if len(flows) != 1 or len(flows[0].sources) != 1 or not (step := flows[0].sources[0].maker):
            return False
        if is_restickify(step.op) and is_move(op):
            step.copy = step.copy or op
            return step.copy is op
        return (step.reduces and scales(op)) or (step.partial_sums > 1 and is_move(op))

    def _made(self, step: Step, elements: int, bits: int) -> Flow:
        step.bits, step.result_bits = step.bits or bits, bits
        self._sources.append(source := Source(elements, bits, next(self._clock), maker=step))
        return Flow((source,), bits, source, sticks=elements * step.is_sparse)

    def _step(self, op: Op, first: Flow, points: int, *others: Flow) -> Step:
        """Add a block to an op: so many points on each core that is here, and these inputs."""
        if op not in self._open:
            self._open[op] = Step(op, np.zeros(self.grid.cores, np.int64))
            self.steps.append(self._open[op])
        step = self._open[op]
        step.points += self._here() * points
        step.bits = next((flow.bits for flow in (first, *others) if flow.bits), step.bits)
        for position, flow in enumerate((first, *others)):
            for source in flow.sources:
                if source.load and not source.first_reader:
                    source.first_reader, (_, site, access) = step, source.load
                    step.reads.setdefault((position, site), []).append(access)
                elif step not in (source.maker, source.first_reader):
                    source.held_until = next(self._clock) + 2  # beyond the birth of the result
        return step

    def _here(self) -> Array:
        return np.broadcast_to(
            True if self.active is None else self.active, self.grid.shape
        ).ravel()

    def _compute(self, op: Op, operands: Sequence[Any], result: Strided) -> Step:
        flows, shape = [self._flow(each) for each in operands], self.shape_of(result)
        if maps := op.attributes.get("indexing_maps"):
            shape = loop_sizes(self, op, operands, maps)
            used = {value for inner in op.walk() for value in inner.operands}
            # An initial value that the body ignores only gives the result its shape.
            flows = [
                f if a in used else Flow()
                for f, a in zip(flows, op.blocks[0].arguments, strict=True)
            ]
            flows[0] = self._flow(operands[0])
        points = prod(shape) * (_SOFTMAX_PASSES if op.name == "linalg.softmax" else 1)
        if not (factors := self._work[op]):
            step = self._step(op, flows[0], points, *flows[1:])
            step.reduces = prod(shape) > prod(self.shape_of(result))
            step.is_sparse = 0 < prod(shape) <= max(flow.sticks for flow in flows)
            return step
        left, right = (flows[n] for n in factors)
        rest = (flow for n, flow in enumerate(flows) if n not in factors)
        step = self._step(op, left, points, right, *rest)
        step.bits = max(left.bits, right.bits)
        product = step.product = step.product or _product(op, factors, shape)
        product.blocks += 1
        product.results += all(source.maker is not step for source in flows[-1].sources)
        product.lefts.add(left.block)
        product.rights.add(right.block)
        return step

    def _accesses(self, op: Op, tile: Tile) -> Touched:
        in_ddr, remote, is_sparse = list[tuple[Hashable, Access]](), [], False
        for view, part in parts_of(self, tile):
            if view.op is None:
                continue
            memory, (space, core) = view.tensor, view.op.attributes["memory_space"]
            row = view.op.attributes.get(LX_ROW) if self._stand_ins_are_lx else None
            if row is not None and (type(row) is not int or not 0 < row < _MOST_ELEMENTS):
                raise Error(f"has a view whose {LX_ROW} is {row}, not a number of elements")
            access = access_of(memory, part, self.grid, self._picked)
            is_sparse |= access.is_sparse
            if space != "ct_local" and not row:
                self._picked += access.picked
                in_ddr.append(((op, memory.place), access))
                continue
            key, size = (memory.place, lowest(view.shift)), memory.element.size
            held = (row or extent_of(memory, len(view.shape))) * size
            self._lx_views[key] = max(self._lx_views.get(key, 0), held)
            pitch = held if row else cast(Binding, memory.place).buffer.memory.pitch
            if (row or core >= 0) and (access.starts * STICK_BYTES // pitch != access.cores).any():
                remote.append((access, pitch))
        if not remote:
            return Touched(in_ddr, None, is_sparse)
        step = self._step(tile.op, Flow(bits=size * 8), prod(tile.selection.shape))
        step.ring = ring_of([access for access, _ in remote], remote[0][1])
        return Touched(in_ddr, step, is_sparse)

    def _load(self, op: Op, tile: Tile, elements: int, bits: int) -> Flow:
        sources, block = list(self._flow(getattr(tile.view, "tensor", None)).sources), []
        touched = [self._accesses(op, each) for each in (tile, *tile.indices)]
        for in_ddr, exchange, _ in touched:
            for site, access in in_ddr:
                sources.append(Source(elements, bits, next(self._clock), load=(op, site, access)))
                self._sources.append(sources[-1])
                block.append(access.starts[:1].tobytes())
            sources += self._made(exchange, elements, bits).sources if exchange else ()
        starts = (s.start for s in tile.selection.subscripts if not isinstance(s.start, Strided))
        block += (np.asarray(start).tobytes() for start in starts)
        return Flow(tuple(sources), bits, tuple(block), bits, elements * touched[0].is_sparse)

    def _store(self, op: Op, value: Strided, tile: Tile) -> None:
        flow, in_ddr = self._flow(value), self._accesses(op, tile).in_ddr
        makers = [source.maker for source in flow.sources]
        # The ring delivers to LX alone, so it takes a copy to bring its data to LPDDR5.
        step = makers[0] if makers and all(m and not (m.ring and in_ddr) for m in makers) else None
        if step is None:
            step, bits = (
                self._step(op, flow, prod(self.shape_of(value))),
                _bits(op.operand_types[0]),
            )
            step.bits, step.result_bits = flow.loaded_bits or step.bits or bits, bits
        for site, access in in_ddr:
            step.writes.setdefault((-1, site), []).append(access)
        for site, access in (pair for each in tile.indices for pair in self._accesses(op, each)[0]):
            step.reads.setdefault((len(step.op.operands), site), []).append(access)

    def _exchange(self, op: Op, future: Future, position: int, elements: int, bits: int) -> Flow:
        flow = self._flow(*future.partials[position : position + 1])
        if op.name == "ktdp.inter_tile_consume":
            step = self._step(op, Flow(bits=bits), elements)
            step.ring = Ring(max(elements * bits // 8, 1), 1, True)
            return flow
        makers = [source.maker for source in flow.sources if source.maker]
        step = makers[0] if makers else self._step(op, flow, elements)
        flow = flow if makers else self._made(step, elements, bits)
        step.partial_sums = int(future.producers.sum(1).max(initial=1))
        step.shared += elements * (step.partial_sums > 1)
        return flow


def _product(op: Op, factors: tuple[int, int], shape: Shape) -> Product:
    loops = loops_of(op)
    (left, right), result = (loops[n] for n in factors), loops[-1]
    roles = result - right, (result & right) - left, (left | right) - result
    rows, columns, depth = (prod(shape[loop] for loop in role) for role in roles)
    return Product(rows, columns, depth)


def _bits(type: Type) -> int:
    return type.element.size * 8
