"""Building and reading `ktir.compute`."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch_mlir import ir

from ktir.compute import Compute
from ktir.dialect.attributes import access_map, integers, read_access
from ktir.dialect.bindings import create, from_attribute, segment_sizes, to_attribute
from ktir.errors import Error
from ktir.opfuncs import OPFUNCS

_FIELDS = ("opfunc", "sizes", "maps", "reduced", "constants", "mask", "operandSegmentSizes")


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
    return _decode(*(attributes.get(name) for name in _FIELDS))


def into_of(op: ir.Operation) -> ir.Value | None:
    """The tensor that the op writes into, if it has one."""
    return op.operands[-1] if op.attributes["operandSegmentSizes"][2] else None


@cache
def _attributes(compute: Compute, into: bool) -> dict[str, ir.Attribute]:
    fields: dict[str, Any] = {
        "opfunc": compute.opfunc.name,
        "sizes": compute.sizes,
        "maps": [access_map(access, len(compute.sizes)) for access in compute.accesses],
        "reduced": compute.reduced or None,
        "constants": dict(zip(compute.opfunc.constants, compute.constants, strict=True)) or None,
        "mask": compute.mask,
        **segment_sizes(len(compute.inputs), int(compute.index is not None), int(into)),
    }
    return {name: to_attribute(value) for name, value in fields.items() if value is not None}


@cache
def _decode(*attributes: ir.Attribute | None) -> Compute:
    values: list[Any] = [None if each is None else from_attribute(each) for each in attributes]
    name, sizes, _, reduced, constants, mask, segments = values
    if name not in OPFUNCS:
        raise Error(f"has an unknown OpFunc '{name}'")
    opfunc, (inputs, indices, _) = OPFUNCS[name], segments
    sizes = integers(sizes, "sizes")
    maps = tuple(read_access(map, len(sizes)) for map in attributes[2] or ())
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
    )
