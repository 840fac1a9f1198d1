"""Upstream KTIR's `ktdp` dialect: addressing, data movement and exchange between cores."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import ext
from torch_mlir.dialects.ext import Operand, Region, Result

from ktir.dialect.bindings import to_attribute, verifier
from ktir.dialect.upstream import ktdp_verifiers as verifiers
from ktir.dialect.variadics import mixed_types
from ktir.support.memo import memoized

LX_ROW = "lx_row"
"""Marks a view of global memory that stands in for LX, with so many elements for each core."""


class Ktdp(ext.Dialect, name="ktdp"):
    pass


class MemorySpaceAttr(Ktdp.Attribute, name="memory_space"):
    """`"global"` (LPDDR5) or `"ct_local"` (LX), and whose LX: -1 is the running core's."""

    kind: ir.StringAttr
    ct_id: ir.IntegerAttr


class AccessTileType(Ktdp.Type, name="access_tile"):
    """A shaped collection of coordinates, written as a tensor type of `index`."""

    shape: Any


@memoized
def tile_type(shape: tuple[int, ...]) -> ir.Type:
    points = ir.RankedTensorType.get(list(shape), ir.IndexType.get())
    return AccessTileType.get(to_attribute(points))


class TileFutureType(Ktdp.Type, name="tile_future"):
    """Partial results in flight between cores: an array of tensor types, and the groups' set."""

    partials: ir.ArrayAttr
    groups: Any


class RuntimeArgType(Ktdp.Type, name="runtime_arg"):
    """A launch-time scalar: its type, and two hints that are -1 when absent."""

    scalar: Any
    granularity: ir.IntegerAttr
    upperbound: ir.IntegerAttr


class GetComputeTileIdOp(Ktdp.Operation, name="get_compute_tile_id"):
    """The running core's coordinates in the function's `grid`."""

    coordinates: Sequence[Result[ir.IndexType]]

    verify_region_invariants = verifier(verifiers.get_compute_tile_id)


class ConstructMemoryViewOp(Ktdp.Operation, name="construct_memory_view"):
    """Interpret memory: point `p` is `sum(p[k] * strides[k])` elements past `offset`."""

    offset: Operand[ir.IndexType]
    sizes: Sequence[Operand[ir.IndexType]]
    strides: Sequence[Operand[ir.IndexType]]
    static_sizes: Any
    static_strides: Any
    coordinate_set: Any
    memory_space: MemorySpaceAttr
    view: Result[ir.MemRefType]

    verify_region_invariants = verifier(verifiers.construct_memory_view)


@mixed_types
class ConstructDistributedMemoryViewOp(Ktdp.Operation, name="construct_distributed_memory_view"):
    """Join views into one. A point belongs to the view whose `coordinate_set` contains it."""

    views: Sequence[Operand[ir.MemRefType]]
    view: Result[ir.MemRefType]

    verify_region_invariants = verifier(verifiers.construct_distributed_memory_view)


class ConstructAccessTileOp(Ktdp.Operation, name="construct_access_tile"):
    """The points `base_map(indices) + p` for `p` in the set, each placed at `order(p)`."""

    base: Operand[Any]
    indices: Sequence[Operand[ir.IndexType]]
    symbol_operands: Sequence[Operand[ir.IndexType]]
    base_map: Any
    access_tile_set: Any
    access_tile_order: Any
    tile: Result[AccessTileType]

    verify_region_invariants = verifier(verifiers.construct_access_tile)


@mixed_types
class ConstructIndirectAccessTileOp(Ktdp.Operation, name="construct_indirect_access_tile"):
    """A gather or a scatter, with one point for each value of the variables in the set.

    Each dim of `base` has a map from the captured values and then the variables. It gives the
    coordinate itself or, if the dim's kind is true, where the next index view holds it.
    """

    base: Operand[Any]
    indirect_memrefs: Sequence[Operand[ir.MemRefType]]
    captured_variables: Sequence[Operand[ir.IndexType]]
    symbol_operands: Sequence[Operand[ir.IndexType]]
    per_dim_subscript_kinds: ir.ArrayAttr
    per_dim_subscript_maps: ir.ArrayAttr
    variables_space_set: Any
    variables_space_order: Any
    tile: Result[AccessTileType]

    verify_region_invariants = verifier(verifiers.construct_indirect_access_tile)


class LoadOp(Ktdp.Operation, name="load"):
    """Read the elements at a tile's points."""

    tile: Operand[AccessTileType]
    data: Result[ir.RankedTensorType]

    verify_region_invariants = verifier(verifiers.load)


class StoreOp(Ktdp.Operation, name="store"):
    """Write the elements at a tile's points, in no order."""

    data: Operand[ir.RankedTensorType]
    tile: Operand[AccessTileType]

    verify_region_invariants = verifier(verifiers.store)


class RuntimeArgExtractOp(Ktdp.Operation, name="runtime_arg_extract"):
    """A launch-time scalar's `"value"`, `"granularity"` or `"upperbound"`."""

    argument: Operand[RuntimeArgType]
    kind: ir.StringAttr
    value: Result[Any]

    verify_region_invariants = verifier(verifiers.runtime_arg_extract)


class InterTileProduceOp(Ktdp.Operation, name="inter_tile_produce"):
    """Offer partial results to a group. The region takes the group's number and yields them."""

    producer_tiles_per_group: Any
    future: Result[TileFutureType]
    body: Region

    verify_region_invariants = verifier(verifiers.inter_tile_produce)


@mixed_types
class YieldPartialOp(Ktdp.Operation, name="yield_partial", traits=[ir.IsTerminatorTrait]):
    """End the region of `inter_tile_produce`."""

    partials: Sequence[Operand[ir.RankedTensorType]]

    verify_region_invariants = verifier(verifiers.yield_partial)


@mixed_types
class InterTileReduceOp(Ktdp.Operation, name="inter_tile_reduce"):
    """Combine a group's partials. The region takes the left values, then the right ones.

    The optional `producer_dependency_per_consumer` says whom each consumer waits for.
    """

    future: Operand[TileFutureType]
    identities: Sequence[Operand[ir.RankedTensorType]]
    consumer_tiles_per_group: Any
    reduced: Sequence[Result[ir.RankedTensorType]]
    combiner: Region

    verify_region_invariants = verifier(verifiers.inter_tile_reduce)


@mixed_types
class YieldReducedOp(Ktdp.Operation, name="yield_reduced", traits=[ir.IsTerminatorTrait]):
    """End the region of `inter_tile_reduce`."""

    values: Sequence[Operand[ir.RankedTensorType]]

    verify_region_invariants = verifier(verifiers.yield_reduced)


@mixed_types
class InterTileConsumeOp(Ktdp.Operation, name="inter_tile_consume"):
    """Receive one producer's partials unchanged.

    If a group has several producers, `producer_dependency_per_consumer` says whose.
    """

    future: Operand[TileFutureType]
    consumer_tiles_per_group: Any
    delivered: Sequence[Result[ir.RankedTensorType]]

    verify_region_invariants = verifier(verifiers.inter_tile_consume)
