"""One launched function as a kernel that stands alone."""

from collections.abc import Callable, Mapping, Sequence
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
from ktir.upstream.generics import spell_as_generics
from ktir.upstream.groups import form_groups, fuse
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


Pointers = Mapping[Parameter, ir.Value]


def exported(function: ir.Operation, parameters: Sequence[Parameter], intrinsics: str) -> str:
    module, function = _alone(function)
    _use_float16(function)
    pointers = dict(zip(parameters, body(function).arguments, strict=True))
    respell = _for_scheduler if intrinsics == "spyreop" else _for_interpreter
    kept = respell(function, pointers)
    # A loop, a branch or an exchange may act even if nothing uses its results.
    acting = ("scf.", "func.", "ktdp.inter_tile")
    erase_unused(op for op in ops_named(function) if op.results and not op.name.startswith(acting))
    _keep_arguments(function, parameters, kept)
    _drop_our_attributes(function)
    return print_upstream(module.operation)


def _for_interpreter(function: ir.Operation, pointers: Pointers) -> list[Parameter]:
    """Respell a function for ktir-cpu, and give the parameters that it still has."""
    cut_into_blocks(function)
    room = FORWARDED_BYTES

    def forward_if_small(pointer: ir.Value) -> bool:
        nonlocal room
        is_forwarded = (size := bytes_moved(pointer)) <= room and forward(pointer)
        room -= size * is_forwarded
        return is_forwarded

    kept = _without_lx(function, pointers, forward_if_small)
    for rewrite in (name_contraction, narrow_arithmetic, hoist_constants):
        for generic in ops_named(function, "linalg.generic"):
            if len(generic.results) == 1:
                rewrite(generic)
    return kept


def _for_scheduler(function: ir.Operation, pointers: Pointers) -> list[Parameter]:
    """Respell a function for IBM's scheduler, which cuts large ops into blocks by itself."""
    spell_as_generics(function)
    kept = _without_lx(function, pointers, fuse)
    form_groups(function)
    return kept


def _without_lx(
    function: ir.Operation, pointers: Pointers, as_value: Callable[[ir.Value], bool]
) -> list[Parameter]:
    """Turns each LX buffer into a value if `as_value` can, and otherwise into global memory."""
    kept = []
    for parameter, pointer in pointers.items():
        if parameter.in_lx and not parameter.outlives and as_value(pointer):
            continue
        kept.append(parameter)
        if parameter.in_lx and not spill_shuffled(pointer, parameter.elements):
            spill(function, pointer, parameter.elements)
    return kept


def standalone(function: ir.Operation) -> tuple[ir.Module, ir.Operation]:
    """A copy with only its devices beside it, and without the attributes that upstream lacks."""
    module, copy = _alone(function)
    _drop_our_attributes(copy)
    return module, copy


def _alone(function: ir.Operation) -> tuple[ir.Module, ir.Operation]:
    module = ir.Module.create()
    for device in (op for op in children(function.parent) if op.name == "ktdf_arch.device"):
        device.clone(ir.InsertionPoint(module.body))
    return module, function.clone(ir.InsertionPoint(module.body)).operation


def _drop_our_attributes(function: ir.Operation) -> None:
    for op in (function, *ops_named(function)):
        for name in [name for name in op.attributes if name.startswith("ktir.")]:
            del op.attributes[name]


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
