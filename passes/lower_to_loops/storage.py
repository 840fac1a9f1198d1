"""How each number format is spelled in upstream KTIR, and converted to and from float32."""

from functools import cache

from torch_mlir import ir

from ktir.dialect.bindings import create
from ktir.formats import DL16, F16, F32, Format

Shape = tuple[int, ...]

_CARRIERS = {DL16: F16}
"""For a format that MLIR has no type for, the type of equal width that carries its bits."""


@cache
def element_type(format: Format) -> ir.Type:
    return ir.Type.parse(_CARRIERS.get(format, format).name)


@cache
def tensor_of(shape: Shape, format: Format = F32) -> ir.Type:
    return ir.RankedTensorType.get(list(shape), element_type(format))


def format_mark(format: Format) -> dict[str, str]:
    return {"ktir.format": format.name} if format in _CARRIERS else {}


def widen(stored: ir.Value, shape: Shape, format: Format) -> ir.Value:
    if format is F32:
        return stored
    return create("arith.extf", [stored], [tensor_of(shape)]).result


def narrow(exact: ir.Value, shape: Shape, format: Format) -> ir.Value:
    if format is F32:
        return exact
    return create("arith.truncf", [exact], [tensor_of(shape, format)], format_mark(format)).result
