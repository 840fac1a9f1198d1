"""Building and reading `ktir.compute`."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from ktir.compute import Compute
from ktir.dialect.attributes import access_map, fold_attribute, integers, read_access, read_fold
from ktir.dialect.bindings import attribute_of, create, from_attribute, segment_sizes, to_attribute
from ktir.errors import Error
from ktir.opfuncs import OPFUNCS
from ktir.support.memo import memoized

_SEGMENTS = "operandSegmentSizes"
_FIELDS = ("opfunc", "sizes", "maps", "reduced", "constants", "mask", "spread", "source", _SEGMENTS)


def create_compute(
    compute: Compute, operands: Sequence[ir.Value], result: ir.Type, into: ir.Value | None = None
) -> ir.Operation:
    """Build the op. `operands` are the inputs, then the index if there is one."""
    attributes = _attributes(compute, into is not None)
    operands = [*operands] if into is None else [*operands, into]
    return create("ktir.compute", operands, [result], attributes)


def build_compute(
    compute: Compute, operands: Sequence[ir.Value], result: ir.Type, into: ir.Value | None = None
) -> ir.Value:
    return create_compute(compute, operands, result, into).result


def read_compute(op: ir.Operation) -> Compute:
    attributes = op.attributes
    fields = [attributes.get(name) for name in _FIELDS]
    return _decode(trips_around(op) if _counts_trips(attributes.get("maps")) else (), *fields)


def operands_of(op: ir.Operation) -> tuple[list[ir.Value], ir.Value | None]:
    """The inputs and any index, which have a map each, and then the tensor written into."""
    operands = list(op.operands)
    return operands, operands.pop() if _writes_into(op.attributes[_SEGMENTS]) else None


def trips_around(op: ir.Operation) -> tuple[int, ...]:
    """Gives the trip count of each time loop that holds an op, outermost first."""
    parent = op.operation.parent
    if parent is None or parent.name != "ktir.time_loop":
        return ()
    return (*trips_around(parent), attribute_of(parent, "trips"))


@memoized
def _writes_into(segments: ir.Attribute) -> bool:
    return bool(segments[2])


@memoized
def _counts_trips(maps: ir.Attribute) -> bool:
    return any(isinstance(map, ir.AffineMapAttr) and map.value.n_symbols > 1 for map in maps)


@memoized
def _attributes(compute: Compute, into: bool) -> dict[str, ir.Attribute]:
    fields: dict[str, object] = {
        "opfunc": compute.opfunc.name,
        "sizes": compute.sizes,
        "maps": [access_map(access, len(compute.sizes)) for access in compute.accesses],
        "reduced": compute.reduced or None,
        "constants": dict(zip(compute.opfunc.constants, compute.constants, strict=True)) or None,
        "mask": compute.mask,
        "source": compute.source and fold_attribute(compute.source, len(compute.sizes)),
        "spread": ir.UnitAttr.get() if compute.spread else None,
        **segment_sizes(len(compute.inputs), int(compute.index is not None), int(into)),
    }
    return {name: to_attribute(value) for name, value in fields.items() if value is not None}


@memoized
def _decode(trips: tuple[int, ...], *attributes: ir.Attribute | None) -> Compute:
    values: list[Any] = [None if each is None else from_attribute(each) for each in attributes]
    name, sizes, _, reduced, constants, mask, _, source, segments = values
    if name not in OPFUNCS:
        raise Error(f"has an unknown OpFunc '{name}'")
    opfunc, (inputs, indices, _) = OPFUNCS[name], segments
    sizes = integers(sizes, "sizes")
    maps = tuple(read_access(map, len(sizes), trips) for map in attributes[2] or ())
    if len(maps) != inputs + indices + 1:
        raise Error(f"expects {inputs + indices + 1} maps, but has {len(maps)}")
    constants = constants or {}
    if (
        not isinstance(constants, dict)
        or sorted(constants) != sorted(opfunc.constants)
        or not all(isinstance(value, float) for value in constants.values())
    ):
        raise Error(f"expects the float constants {list(opfunc.constants)} for {name}")
    if not isinstance(mask, float | None):
        raise Error("expects the mask to be a float")
    return Compute(
        opfunc,
        sizes,
        inputs=maps[:inputs],
        result=maps[-1],
        reduced=integers(reduced or (), "reduced"),
        index=maps[inputs] if indices else None,
        constants=tuple(constants[constant] for constant in opfunc.constants),
        mask=mask,
        source=None if source is None else read_fold(attributes[-2], len(sizes)),
        spread=attributes[_FIELDS.index("spread")] is not None,
    )
