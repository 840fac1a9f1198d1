"""How each number format is spelled in upstream KTIR, and converted to and from float32."""

from torch_mlir import ir

from ktir.dialect.bindings import create
from ktir.machine.formats import DL16, F32, Format
from ktir.support.memo import memoized

Shape = tuple[int, ...]


@memoized
def element_type(format: Format) -> ir.Type:
    return ir.Type.parse(format.carrier.name)


@memoized
def tensor_of(shape: Shape, format: Format = F32) -> ir.Type:
    return ir.RankedTensorType.get(list(shape), element_type(format))


def format_mark(format: Format) -> dict[str, str]:
    return {"ktir.format": format.name} if format is DL16 else {}


def widen(stored: ir.Value, shape: Shape, format: Format) -> ir.Value:
    if format is F32:
        return stored
    name = "arith.sitofp" if format.storage.kind == "i" else "arith.extf"
    return create(name, [stored], [tensor_of(shape)]).result


def narrow(exact: ir.Value, shape: Shape, format: Format) -> ir.Value:
    if format is F32:
        return exact
    name = "arith.fptosi" if format.storage.kind == "i" else "arith.truncf"
    return create(name, [exact], [tensor_of(shape, format)], format_mark(format)).result
