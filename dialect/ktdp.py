"""Upstream KTIR's `ktdp` dialect: addressing, data movement and exchange between cores."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import ext
from torch_mlir.dialects.ext import Operand, Region, Result

from ktir.dialect.variadics import mixed_types


class Ktdp(ext.Dialect, name="ktdp"):
    pass


class MemorySpaceAttr(Ktdp.Attribute, name="memory_space"):
    """`"global"` (LPDDR5) or `"ct_local"` (LX), and whose LX: -1 is the running core's."""

    kind: ir.StringAttr
    ct_id: ir.IntegerAttr


class AccessTileType(Ktdp.Type, name="access_tile"):
    """A shaped collection of coordinates, written as a tensor type of `index`."""

    shape: Any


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
    coordinates: Sequence[Result[ir.IndexType]]


class ConstructMemoryViewOp(Ktdp.Operation, name="construct_memory_view"):
    offset: Operand[ir.IndexType]
    sizes: Sequence[Operand[ir.IndexType]]
    strides: Sequence[Operand[ir.IndexType]]
    static_sizes: Any
    static_strides: Any
    coordinate_set: Any
    memory_space: MemorySpaceAttr
    view: Result[ir.MemRefType]


@mixed_types
class ConstructDistributedMemoryViewOp(Ktdp.Operation, name="construct_distributed_memory_view"):
    views: Sequence[Operand[ir.MemRefType]]
    view: Result[ir.MemRefType]


class ConstructAccessTileOp(Ktdp.Operation, name="construct_access_tile"):
    base: Operand[Any]
    indices: Sequence[Operand[ir.IndexType]]
    symbol_operands: Sequence[Operand[ir.IndexType]]
    base_map: Any
    access_tile_set: Any
    access_tile_order: Any
    tile: Result[AccessTileType]


@mixed_types
class ConstructIndirectAccessTileOp(Ktdp.Operation, name="construct_indirect_access_tile"):
    base: Operand[Any]
    indirect_memrefs: Sequence[Operand[ir.MemRefType]]
    captured_variables: Sequence[Operand[ir.IndexType]]
    symbol_operands: Sequence[Operand[ir.IndexType]]
    per_dim_subscript_kinds: ir.ArrayAttr
    per_dim_subscript_maps: ir.ArrayAttr
    variables_space_set: Any
    variables_space_order: Any
    tile: Result[AccessTileType]


class LoadOp(Ktdp.Operation, name="load"):
    tile: Operand[AccessTileType]
    data: Result[ir.RankedTensorType]


class StoreOp(Ktdp.Operation, name="store"):
    data: Operand[ir.RankedTensorType]
    tile: Operand[AccessTileType]


class RuntimeArgExtractOp(Ktdp.Operation, name="runtime_arg_extract"):
    argument: Operand[RuntimeArgType]
    kind: ir.StringAttr
    value: Result[Any]


class InterTileProduceOp(Ktdp.Operation, name="inter_tile_produce"):
    producer_tiles_per_group: Any
    future: Result[TileFutureType]
    body: Region


@mixed_types
class YieldPartialOp(Ktdp.Operation, name="yield_partial", traits=[ir.IsTerminatorTrait]):
    partials: Sequence[Operand[ir.RankedTensorType]]


@mixed_types
class InterTileReduceOp(Ktdp.Operation, name="inter_tile_reduce"):
    future: Operand[TileFutureType]
    identities: Sequence[Operand[ir.RankedTensorType]]
    consumer_tiles_per_group: Any
    reduced: Sequence[Result[ir.RankedTensorType]]
    combiner: Region


@mixed_types
class YieldReducedOp(Ktdp.Operation, name="yield_reduced", traits=[ir.IsTerminatorTrait]):
    values: Sequence[Operand[ir.RankedTensorType]]


@mixed_types
class InterTileConsumeOp(Ktdp.Operation, name="inter_tile_consume"):
    future: Operand[TileFutureType]
    consumer_tiles_per_group: Any
    delivered: Sequence[Result[ir.RankedTensorType]]
