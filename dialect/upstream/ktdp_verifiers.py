"""What each `ktdp` op must satisfy.

A compiled model has thousands of these ops but few distinct ones. So each verifier only gathers
attributes and types, and a cached function judges them.
"""

from collections.abc import Iterable

from torch_mlir import ir

from ktir.dialect.bindings import children, from_attribute
from ktir.dialect.upstream.ktdp_groups import check_delivery, check_producers, constraints
from ktir.errors import Error
from ktir.support.memo import memoized

DYNAMIC = -(2**63)
"""MLIR's marker for a size or stride that an operand gives."""

_DEPENDENCY = "producer_dependency_per_consumer"
_SCALARS = (ir.IndexType, ir.IntegerType, ir.FloatType)

Types = tuple[ir.Type, ...]


def get_compute_tile_id(op: ir.Operation) -> None:
    if not len(op.results):
        raise Error("expects at least one result")


def construct_memory_view(op: ir.Operation) -> None:
    names = ("static_sizes", "static_strides", "coordinate_set", "memory_space")
    _memory_view(op.result.type, *_attributes(op, *names, "operandSegmentSizes"))


@memoized
def _memory_view(
    view: ir.MemRefType,
    sizes: ir.Attribute,
    strides: ir.Attribute,
    coordinates: ir.Attribute,
    space: ir.Attribute,
    segments: ir.DenseI32ArrayAttr,
) -> None:
    for name, entries, given in (("sizes", sizes, segments[1]), ("strides", strides, segments[2])):
        if not isinstance(entries, ir.DenseI64ArrayAttr):
            raise Error(f"expects static_{name} to be an array<i64>, but has {entries}")
        _expect(view.rank, f"{name} for {view}", len(entries))
        _expect(list(entries).count(DYNAMIC), f"operands for dynamic {name}", given)
    for dim, (size, extent) in enumerate(zip(sizes, view.shape, strict=True)):
        if DYNAMIC < size < 0 or (DYNAMIC not in (size, extent) and size != extent):
            raise Error(f"has size {size} for dim {dim} of {view}")
    _set(coordinates, "coordinate_set")
    kind, core = map(from_attribute, space.params)
    if kind not in ("global", "ct_local") or core < -1:
        raise Error(f"has an unknown memory space '{kind}' with ct_id {core}")
    if kind == "global" and core != -1:
        raise Error("has a ct_id on global memory, which belongs to no core")


def construct_distributed_memory_view(op: ir.Operation) -> None:
    whole = op.result.type
    if not len(op.operands):
        raise Error("expects at least one view")
    for part in _types(op.operands):
        if (part.rank, part.element_type) != (whole.rank, whole.element_type):
            raise Error(f"expects the rank and element type of {whole}, but has {part}")


def construct_access_tile(op: ir.Operation) -> None:
    names = ("base_map", "access_tile_set", "access_tile_order", "operandSegmentSizes")
    _access_tile(op.operands[0].type, op.result.type, *_attributes(op, *names))


@memoized
def _access_tile(
    base: ir.Type,
    tile: ir.Type,
    anchor: ir.Attribute,
    points: ir.Attribute,
    order: ir.Attribute,
    segments: ir.DenseI32ArrayAttr,
) -> None:
    anchor = _map(anchor, "base_map")
    _expect(_rank(base), f"subscripts for {base}", len(anchor.results))
    _expect(anchor.n_dims, "operands for base_map", segments[1])
    _expect(base.rank, "dims in access_tile_set", _set(points, "access_tile_set").n_dims)
    _arrangement("access_tile", points, order, tile, symbols=segments[2])


def construct_indirect_access_tile(op: ir.Operation) -> None:
    names = ("per_dim_subscript_kinds", "per_dim_subscript_maps", "operandSegmentSizes")
    space = _attributes(op, "variables_space_set", "variables_space_order")
    _indirect_access_tile(_types(op.operands), op.result.type, *_attributes(op, *names), *space)


@memoized
def _indirect_access_tile(
    operands: Types,
    tile: ir.Type,
    kinds: ir.ArrayAttr,
    maps: ir.ArrayAttr,
    segments: ir.DenseI32ArrayAttr,
    points: ir.Attribute,
    order: ir.Attribute,
) -> None:
    base, views = operands[0], list(operands[1 : 1 + segments[1]])
    _expect(_rank(base), f"subscripts for {base}", len(kinds))
    _expect(base.rank, "per_dim_subscript_maps", len(maps))
    if not all(isinstance(kind, ir.BoolAttr) for kind in kinds):
        raise Error(f"expects booleans in per_dim_subscript_kinds, but has {kinds}")
    _expect(sum(kind.value for kind in kinds), "index views", len(views))
    variables = _set(points, "variables_space_set").n_dims
    for dim, (kind, attribute) in enumerate(zip(kinds, maps, strict=True)):
        subscript = _map(attribute, f"subscript {dim}")
        _expect(variables, "intermediate variables", subscript.n_dims - segments[2])
        if not kind.value:
            _expect(1, f"result in direct subscript {dim}", len(subscript.results))
            continue
        view = views.pop(0)
        _expect(view.rank, f"subscripts for {view}", len(subscript.results))
        if not isinstance(view.element_type, ir.IntegerType | ir.IndexType):
            raise Error(f"expects an index view of integers, but has {view}")
    _arrangement("variables_space", points, order, tile, symbols=segments[3])


def _arrangement(
    prefix: str, points: ir.Attribute, order: ir.Attribute, tile: ir.Type, symbols: int
) -> None:
    """The set, the order that arranges its points, and the tile that they fill."""
    points, order = _set(points, f"{prefix}_set"), _map(order, f"{prefix}_order")
    shape = _tile_shape(tile)
    _expect(points.n_symbols, f"symbols for {prefix}_set", symbols)
    _expect(points.n_dims, f"dims in {prefix}_order", order.n_dims)
    # Only an order that splits dims can change the rank, and only into a static shape.
    if DYNAMIC in shape or not any(word in str(order) for word in ("floordiv", "mod")):
        _expect(points.n_dims, f"results in {prefix}_order", len(order.results))
    _expect(len(order.results), "dims in the tile", len(shape))


def load(op: ir.Operation) -> None:
    _transfer(op.operands[0].type, op.result.type)


def store(op: ir.Operation) -> None:
    _transfer(op.operands[1].type, op.operands[0].type)


@memoized
def _transfer(tile: ir.Type, data: ir.RankedTensorType) -> None:
    if (shape := _tile_shape(tile)) != data.shape:
        extents = ", ".join("?" if extent == DYNAMIC else str(extent) for extent in shape)
        raise Error(f"expects a tensor of the tile's shape [{extents}], but has {data}")


def runtime_arg_extract(op: ir.Operation) -> None:
    argument, kind = op.operands[0].type, op.attributes["kind"].value
    scalar = _type_in(argument.params[0], _SCALARS, "a run-time argument that is a scalar")
    hints = dict(
        zip(("granularity", "upperbound"), map(from_attribute, argument.params[1:]), strict=True)
    )
    if any(hint < 1 and hint != -1 for hint in hints.values()):
        raise Error(f"expects hints that are positive, but has {list(hints.values())}")
    if kind != "value" and hints.get(kind, -1) == -1:
        raise Error(f"extracts '{kind}', which the argument's type does not give")
    if op.result.type != (expected := scalar if kind == "value" else ir.IndexType.get()):
        raise Error(f"expects a result of type {expected}, but has {op.result.type}")


def inter_tile_produce(op: ir.Operation) -> None:
    partials, groups = _future(op.result.type)
    _region(op, (ir.IndexType.get(),), "ktdp.yield_partial", partials)
    check_producers(groups, _cores(op, "producer_tiles_per_group"))
    _expect(1, "use of its future", len(list(op.result.uses)))


def inter_tile_reduce(op: ir.Operation) -> None:
    partials = _delivery(op, reduces=True)
    _expect_types(partials, "identities", _types(op.operands)[1:])
    _region(op, partials * 2, "ktdp.yield_reduced", partials)

    def check_pure(inner: ir.Operation) -> ir.WalkResult:
        if inner.name.startswith(("ktdp.load", "ktdp.store", "ktdp.inter_tile")) and inner != op:
            impure.append(inner.name)
        return ir.WalkResult.ADVANCE

    impure: list[str] = []
    op.walk(check_pure)
    if impure:
        raise Error(f"expects a pure combiner, but it has a {impure[0]}")


def inter_tile_consume(op: ir.Operation) -> None:
    _delivery(op, reduces=False)


def yield_partial(op: ir.Operation) -> None:
    _inside(op, "ktdp.inter_tile_produce")


def yield_reduced(op: ir.Operation) -> None:
    _inside(op, "ktdp.inter_tile_reduce")


def _inside(op: ir.Operation, parent: str) -> None:
    if op.parent is None or op.parent.name != parent:
        raise Error(f"expects to end the region of a {parent}")


def _delivery(op: ir.Operation, reduces: bool) -> Types:
    """Check what both ways of receiving a future share, and give its partials' types."""
    future = op.operands[0]
    partials, groups = _future(future.type)
    _expect_types(partials, "results", _types(op.results))
    consumers = _cores(op, "consumer_tiles_per_group")
    if (dependency := op.attributes.get(_DEPENDENCY)) is not None:
        form = _set(dependency, _DEPENDENCY)
        if form.n_dims != 1 or form.n_symbols not in (1, 2):
            raise Error(f"expects {_DEPENDENCY} to be over (producer)[consumer, optional group]")
    source = future.owner if isinstance(future, ir.OpResult) else None
    if source is None or source.name != "ktdp.inter_tile_produce":
        raise Error("expects a future that comes straight from a ktdp.inter_tile_produce")
    producers = _cores(source, "producer_tiles_per_group")
    check_delivery(groups, producers, consumers, dependency, reduces)
    return partials


def _region(op: ir.Operation, arguments: Types, terminator: str, yielded: Types) -> None:
    blocks = op.regions[0].blocks
    _expect(1, "block", len(blocks))
    _expect_types(arguments, "block arguments", _types(blocks[0].arguments))
    inner = children(op)
    if not inner or inner[-1].name != terminator:
        raise Error(f"expects its region to end in {terminator}")
    _expect_types(yielded, "yielded values", _types(inner[-1].operands))


def _cores(op: ir.Operation, name: str) -> ir.Attribute:
    form = _set(attribute := op.attributes.get(name), name)
    if (form.n_dims, form.n_symbols) != (1, 1):
        raise Error(f"expects {name} to be over (core)[group], but has {attribute}")
    return attribute


@memoized
def _future(future: ir.Type) -> tuple[Types, ir.Attribute]:
    """A future's partials, and the set of its groups."""
    partials, groups = (parameter.maybe_downcast() for parameter in future.params)
    form = _set(groups, "the future's groups")
    if (form.n_dims, form.n_symbols) != (1, 0):
        raise Error(f"expects the future's groups to have one dim and no symbol, but has {groups}")
    if not len(partials):
        raise Error("expects a future of at least one partial")
    expected = "partials that are ranked tensors"
    return tuple(_type_in(each, (ir.RankedTensorType,), expected) for each in partials), groups


@memoized
def _tile_shape(tile: ir.Type) -> list[int]:
    tensor = _type_in(tile.params[0], (ir.RankedTensorType,), "a tile with a shape")
    if not isinstance(tensor.element_type, ir.IndexType):
        raise Error(f"expects a tile of index, but has one of {tensor.element_type}")
    return list(tensor.shape)


def _type_in(parameter: ir.Attribute, kinds: tuple[type, ...], expected: str) -> ir.Type:
    parameter = parameter.maybe_downcast()
    if not isinstance(parameter, ir.TypeAttr) or not isinstance(parameter.value, kinds):
        raise Error(f"expects {expected}, but has {parameter}")
    return parameter.value


def _rank(base: ir.Type) -> int:
    if not isinstance(base, ir.MemRefType | ir.RankedTensorType):
        raise Error(f"expects a base that is a ranked memref or tensor, but has {base}")
    return int(base.rank)


def _set(attribute: ir.Attribute | None, name: str) -> ir.AffineMap:
    if not isinstance(attribute, ir.IntegerSetAttr):
        raise Error(f"expects an integer set for {name}, but has {attribute}")
    return constraints(attribute)[0]


def _map(attribute: ir.Attribute, name: str) -> ir.AffineMap:
    if not isinstance(attribute, ir.AffineMapAttr) or attribute.value.n_symbols:
        raise Error(f"expects an affine map without symbols for {name}, but has {attribute}")
    return attribute.value


def _attributes(op: ir.Operation, *names: str) -> list[ir.Attribute]:
    attributes = op.attributes
    return [attributes[name] for name in names]


def _types(values: Iterable[ir.Value]) -> Types:
    return tuple(value.type for value in values)


def _expect(count: int, what: str, found: int) -> None:
    if count != found:
        raise Error(f"expects {count} {what}, but has {found}")


def _expect_types(types: Types, what: str, found: Types) -> None:
    if types != found:
        expected, given = (", ".join(map(str, each)) for each in (types, found))
        raise Error(f"expects {what} of types ({expected}), but has ({given})")
