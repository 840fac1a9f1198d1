"""Doing a large op a block at a time, since upstream keeps every live tensor in a core's LX.

An op is a tree: loads at the leaves, a store at the root. Its parallel loops become `scf.for`s
around the tree, and its reduced loops become `scf.for`s that carry a `linalg.generic`'s result.
"""

from collections.abc import Mapping, Sequence
from math import prod

from torch_mlir import ir

from ktir.dialect.affine import box
from ktir.dialect.bindings import (
    attribute_of,
    body,
    children,
    create,
    index_constant,
    region_of,
    segment_sizes,
    to_attribute,
)
from ktir.dialect.upstream.ktdp import TileFutureType, tile_type
from ktir.upstream.builders import (
    Labels,
    access_tile,
    box_shape,
    ops_named,
    outermost,
    replace,
    tensor_like,
)
from ktir.upstream.contractions import is_contraction

BLOCK_ELEMENTS = 1 << 18
"""What all the tensors of one block may hold together: 1 MiB of float32, or half of LX."""

_DIRECT, _INDIRECT = "ktdp.construct_access_tile", "ktdp.construct_indirect_access_tile"
_SAME_SHAPE = ("arith.", "linalg.fill", "tensor.empty", "ktdp.load", "ktdp.inter_tile_")

Offsets = Mapping[int, ir.Value]
"""Where the current block starts, along each loop that is cut."""


class _Irregular(Exception):
    """The op is not a tree of the kind that `ktir-lower-to-loops` builds."""


def cut_into_blocks(function: ir.Operation) -> None:
    since: set[ir.Operation] = set()
    for op in children(function):
        since.add(op)
        stores = [op] if op.name == "ktdp.store" else ops_named(op, "ktdp.store")
        if len(stores) == 1 and op.name in ("ktdp.store", "scf.if") and not op.results:
            try:
                tree = _Tree(stores[0])
            except _Irregular:
                pass
            else:
                # Cutting moves the loads, which must not pass another store.
                if since.issuperset(outermost(node) for node, _ in tree.nodes):
                    tree.cut(tree.block())
        if stores:
            since.clear()


class _Tree:
    def __init__(self, store: ir.Operation) -> None:
        value, tile = store.operands
        self.store = store
        self.extents: list[int] = list(value.type.shape)
        self.parallel = range(len(self.extents))
        self.nodes: list[tuple[ir.Operation, Labels]] = []
        """Each op, after its operands, with the loop along each dim of its result."""
        self.generics: list[tuple[ir.Operation, Labels, list[ir.Operation]]] = []
        """Each generic, with its loops and the ops that make its inputs."""
        self._trace(value, self.parallel)
        self._trace(tile, self.parallel)

    def _trace(self, value: ir.Value, labels: Labels) -> list[ir.Operation]:
        if not isinstance(value, ir.OpResult) or len(list(value.uses)) != 1:
            raise _Irregular
        op = value.owner.operation
        shape = [self.extents[label] for label in labels]
        if op.name == "linalg.generic" and len(op.results) == 1:
            ops = self._trace_generic(op, labels)
        elif op.name.startswith(_SAME_SHAPE) and op.name != "arith.constant":
            produces = op.name == "ktdp.inter_tile_produce"
            operands = children(op)[-1].operands if produces else op.operands
            shaped = (each for each in operands if not isinstance(each.type, ir.FloatType))
            ops = [earlier for each in shaped for earlier in self._trace(each, labels)]
        elif box_shape(op) == shape or _is_indirect_box(op, shape):
            ops = []
        else:
            raise _Irregular
        self.nodes.append((op, labels))
        return [*ops, op]

    def _trace_generic(self, op: ir.Operation, labels: Labels) -> list[ir.Operation]:
        maps = attribute_of(op, "indexing_maps")
        if not all(each.is_projected_permutation for each in maps):
            raise _Irregular
        *read, written = ([expr.position for expr in each.results] for each in maps)
        loops, inputs = dict(zip(written, labels, strict=True)), []
        for operand, dims in zip(op.operands, read, strict=False):
            for dim, extent in zip(dims, operand.type.shape, strict=True):
                if loops.setdefault(dim, len(self.extents)) == len(self.extents):
                    self.extents.append(extent)
            inputs += self._trace(operand, [loops[dim] for dim in dims])
        self.generics.append((op, [loops[dim] for dim in sorted(loops)], inputs))
        return [*inputs, *self._trace(op.operands[-1], labels)]

    def block(self) -> list[int]:
        """Shorten the loop that most elements depend on until all fit. Lanes are cut last."""
        tiles = [own for op, own in self.nodes if op.name in (_DIRECT, _INDIRECT)]
        tensors = [own for op, own in self.nodes if op.name not in (_DIRECT, _INDIRECT)]
        for op, loops, _ in self.generics:
            if not is_contraction(op):  # ktir-cpu spreads each operand over all the loops
                tensors += [loops] * len(op.operands)
        block, lanes = list(self.extents), {own[-1] for own in tiles if own}

        def elements(along: int | None = None) -> int:
            counted = (own for own in tensors if along is None or along in own)
            return sum(prod(block[loop] for loop in own) for own in counted)

        while elements() > BLOCK_ELEMENTS:
            long = (loop for loop, extent in enumerate(block) if extent > 1)
            loop = max(long, key=lambda n: (n not in lanes or block[n] > 128, elements(n)))
            block[loop] = max(n for n in range(1, block[loop]) if self.extents[loop] % n == 0)
        return block

    def cut(self, block: Sequence[int]) -> None:
        if block == self.extents:
            return
        offsets: dict[int, ir.Value] = {}
        root = outermost(self.store)
        ops = [*(op for op, _ in self.nodes if outermost(op) == op), root]
        for op, labels in self.nodes:
            _resize(op, [block[loop] for loop in labels])
        for loop in (loop for loop in self.parallel if block[loop] < self.extents[loop]):
            offsets[loop] = _repeat(ops, self.extents[loop], block[loop])
        for op, loops, inputs in reversed(self.generics):
            for loop in loops:
                if loop not in offsets and block[loop] < self.extents[loop]:
                    offsets[loop] = _repeat([*inputs, op], self.extents[loop], block[loop])
            _advance_positions(op, loops, offsets)
        for op, labels in self.nodes:
            if op.name in (_DIRECT, _INDIRECT):
                starts = {dim: offsets[loop] for dim, loop in enumerate(labels) if loop in offsets}
                advanced = _direct if op.name == _DIRECT else _indirect
                with ir.InsertionPoint(op):
                    replace(op, advanced(op, [block[loop] for loop in labels], starts))


def _is_indirect_box(op: ir.Operation, shape: Sequence[int]) -> bool:
    identity = to_attribute(ir.AffineMap.get_identity(len(shape)))
    return bool(
        op.name == _INDIRECT
        and op.attributes["variables_space_set"] == box(tuple(shape))
        and op.attributes["variables_space_order"] == identity
    )


def _resize(op: ir.Operation, shape: Sequence[int]) -> None:
    values = [op.result]
    if op.name == "ktdp.inter_tile_produce":
        partial, groups = children(op)[-1].operands[0], op.result.type.params[1]
        op.result.set_type(TileFutureType.get(to_attribute([partial.type]), groups))
    elif op.name == "ktdp.inter_tile_reduce":
        values += [*body(op).arguments, *(each for inner in children(op) for each in inner.results)]
    for value in values:
        if isinstance(value.type, ir.RankedTensorType):
            value.set_type(tensor_like(value, shape))


def _repeat(ops: Sequence[ir.Operation], extent: int, step: int) -> ir.Value:
    """Move ops into a loop, and give its counter. If the last has a result, it accumulates."""
    last = ops[-1]
    carried = [last.operands[-1]] if last.results else []
    types = [value.type for value in carried]
    with ir.InsertionPoint(last):
        bounds = [index_constant(number) for number in (0, extent, step)]
        loop = create("scf.for", [*bounds, *carried], types, regions=1)
    if carried:
        last.result.replace_all_uses_with(loop.result)
    with region_of(loop, [ir.IndexType.get(), *types]) as (counter, *so_far):
        end = create("scf.yield", list(last.results))
    if carried:
        last.operands[len(last.operands) - 1] = so_far[0]
    for op in ops:
        op.move_before(end)
    return counter


def _advance_positions(generic: ir.Operation, loops: Labels, offsets: Offsets) -> None:
    for op in children(generic):
        if op.name == "linalg.index" and (loop := loops[attribute_of(op, "dim")]) in offsets:
            with ir.InsertionPoint(op):
                replace(op, _add(op.clone().result, offsets[loop]))


def _direct(tile: ir.Operation, shape: Sequence[int], starts: Offsets) -> ir.Value:
    view, *anchor = tile.operands
    for dim, start in starts.items():
        anchor[dim] = _add(anchor[dim], start)
    return access_tile(view, anchor, shape)


def _indirect(tile: ir.Operation, shape: Sequence[int], starts: Offsets) -> ir.Value:
    """Capture the starts too, and add each to its variable."""
    base, views, captured, _ = tile.attributes["operandSegmentSizes"]
    dim, first = ir.AffineExpr.get_dim, captured + len(starts)
    variables = [dim(first + n) for n in range(len(shape))]
    for position, n in enumerate(starts, captured):
        variables[n] = dim(position) + variables[n]
    shift = ir.AffineMap.get(first + len(shape), 0, [*map(dim, range(captured)), *variables])
    attributes = {name: tile.attributes[name] for name in tile.attributes} | {
        "per_dim_subscript_maps": [
            ir.AffineMap.get(shift.n_dims, 0, [expr.compose(shift) for expr in each.results])
            for each in attribute_of(tile, "per_dim_subscript_maps")
        ],
        "variables_space_set": box(tuple(shape)),
        **segment_sizes(base, views, first, 0),
    }
    operands = [*tile.operands, *starts.values()]
    return create(tile.name, operands, [tile_type(tuple(shape))], attributes).result


def _add(left: ir.Value, right: ir.Value) -> ir.Value:
    return create("arith.addi", [left, right], [left.type]).result
