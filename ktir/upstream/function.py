"""One launched function as a kernel that stands alone."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_mlir import ir

from ktir.dialect.bindings import body, children, erase_unused, to_attribute
from ktir.dialect.syntax import print_upstream
from ktir.dialect.syntax.arguments import name_arguments
from ktir.machine.formats import Format
from ktir.upstream.blocks import cut_into_blocks
from ktir.upstream.builders import ops_named
from ktir.upstream.contractions import name_contraction
from ktir.upstream.elementwise import hoist_constants, narrow_arithmetic
from ktir.upstream.intrinsics import use_intrinsics
from ktir.upstream.scratchpad import bytes_moved, forward, spill, spill_shuffled

FORWARDED_BYTES = 3 << 18
"""LX buffers become SSA values up to this total, which leaves the rest of LX to one op's block."""


class Parameter(NamedTuple):
    """What a pointer argument of a launched function points to."""

    name: str
    format: Format
    elements: int
    in_lx: bool
    outlives: bool
    """Whether anything outside the function uses the buffer."""


def exported(function: ir.Operation, parameters: Sequence[Parameter], intrinsics: str) -> str:
    module, function = standalone(function)
    _use_float16(function)
    pointers = dict(zip(parameters, body(function).arguments, strict=True))
    cut_into_blocks(function)
    kept, room = [], FORWARDED_BYTES
    for parameter, pointer in pointers.items():
        is_local = parameter.in_lx and not parameter.outlives
        if is_local and (size := bytes_moved(pointer)) <= room and forward(pointer):
            room -= size
            continue
        kept.append(parameter)
        if parameter.in_lx and not spill_shuffled(pointer, parameter.elements):
            spill(function, pointer, parameter.elements)
    respelling = [use_intrinsics] if intrinsics == "spyreop" else []
    for rewrite in (name_contraction, *respelling, narrow_arithmetic, hoist_constants):
        for generic in ops_named(function, "linalg.generic"):
            if len(generic.results) == 1:
                rewrite(generic)
    # A loop, a branch or an exchange may act even if nothing uses its results.
    acting = ("scf.", "func.", "ktdp.inter_tile")
    erase_unused(op for op in ops_named(function) if op.results and not op.name.startswith(acting))
    _keep_arguments(function, parameters, kept)
    return print_upstream(module.operation)


def standalone(function: ir.Operation) -> tuple[ir.Module, ir.Operation]:
    """A copy with only its devices beside it, and without the attributes that upstream lacks."""
    module = ir.Module.create()
    for device in (op for op in children(function.parent) if op.name == "ktdf_arch.device"):
        device.clone(ir.InsertionPoint(module.body))
    copy = function.clone(ir.InsertionPoint(module.body)).operation
    for op in (copy, *ops_named(copy)):
        for name in [name for name in op.attributes if name.startswith("ktir.")]:
            del op.attributes[name]
    return module, copy


def _use_float16(function: ir.Operation) -> None:
    """The card has one 16-bit float, and upstream calls it `f16`."""
    for op in ops_named(function):
        for result in op.results:
            if "bf16" in (spelled := str(result.type)):
                result.set_type(ir.Type.parse(spelled.replace("bf16", "f16")))


def _keep_arguments(
    function: ir.Operation, parameters: Sequence[Parameter], kept: Sequence[Parameter]
) -> None:
    for position in reversed(range(len(parameters))):
        if parameters[position] not in kept:
            body(function).erase_argument(position)
    signature = ir.FunctionType.get([ir.IndexType.get()] * len(kept), [])
    function.attributes["function_type"] = to_attribute(signature)
    name_arguments(function, [parameter.name for parameter in kept])
