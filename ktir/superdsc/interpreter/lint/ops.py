"""The back end's rules for masks, reductions, conversions, fp8 and memory."""

from collections.abc import Iterable, Iterator
from math import prod

from ktir.machine.backend_rules import Rule
from ktir.superdsc.interpreter.coordinates import read_levels, special_levels
from ktir.superdsc.interpreter.formats import FP32
from ktir.superdsc.interpreter.memory import SPAN_BYTES
from ktir.superdsc.interpreter.operation import Operation
from ktir.superdsc.interpreter.opfuncs import Kind


def unsplit(op: Operation, dims: Iterable[str], rule: Rule) -> Iterator[str]:
    for dim in dims:
        if (count := op.work.slices.get(dim, 1)) > 1:
            yield op.root["numWkSlicesPerDim_"][dim].breach(rule, f"is {count}")


def _masks(op: Operation) -> Iterator[str]:
    if op.mask_value is None:
        return
    field = op.dsc["coordinateMasking_"]
    yield from unsplit(op, op.masks, Rule.MASK_UNSPLIT)
    if (count := sum(map(len, op.masks.values()))) > 1:
        yield field.breach(Rule.MASK_FORM, f"has {count} ranges")
    bits = int(op.mask_value.view("u4"))
    if op.inputs[0].format is FP32 and bits >> 16 != bits & 0xFFFF:
        yield field.breach(Rule.MASK_FORM, f"masks with 0x{bits:08X}")
    if op.opfunc.kind is not Kind.STICK_REDUCTION and op.name != "exp":
        yield field.breach(Rule.MASK_OP, f"masks the input of {op.name}")


def _reductions(op: Operation) -> Iterator[str]:
    if op.output.in_lx and op.opfunc.kind.reduces:
        yield from unsplit(op, op.reduced, Rule.SPLIT_SUM_RESULT)
    real = [dim for dim in op.reduced if op.work.sizes[dim] > 1 and dim in op.inputs[0].varies]
    if op.opfunc.kind in (Kind.STICK_REDUCTION, Kind.NONSTICK_REDUCTION) and len(real) > 1:
        yield from unsplit(op, real, Rule.REDUCED_DIMS)
    if op.opfunc.kind is Kind.TOPK:
        yield from unsplit(op, op.reduced, Rule.TOPK_SPLIT)
        if (k := prod(op.work.tile[dim] for dim in op.created)) > 4:
            yield op.dsc["N_"].breach(Rule.TOPK_SPLIT, f"gives each core {k} results")


def _conversions(op: Operation) -> Iterator[str]:
    data = (*op.inputs, op.output)
    if op.opfunc.kind is Kind.CONVERSION and any(len(each.scales) < 2 for each in data):
        yield op.dsc["N_"].breach(Rule.CONVERSION_DIMS, f"{op.name} has only its stick dim")
    if op.opfunc.kind is Kind.RESTICKIFY:
        for operand in op.operands:
            if min(operand.scales.values()) < 0:
                scale = operand.label["scale_"]
                yield scale.breach(Rule.RESTICKIFY_SCALES, f"is {scale.value}")


def _fp8(op: Operation) -> Iterator[str]:
    if op.name == "batchmatmulfp8":
        yield from unsplit(op, op.reduced, Rule.FP8_DEPTH)
    if op.name == "qfp8wt":
        yield from unsplit(op, [op.output.parts[0][0]], Rule.FP8_WEIGHT)


def _memory(op: Operation) -> Iterator[str]:
    for operand in op.operands:
        if operand.in_lx and operand.gaps:
            yield operand.node["backGapCore_"].breach(Rule.LX_GAP, f"has the gaps {operand.gaps}")
        if not operand.in_lx and operand.footprint > SPAN_BYTES:
            yield operand.node.breach(Rule.SPAN, f"spans {operand.footprint} bytes")


def _coordinates(op: Operation) -> Iterator[str]:
    for operand in op.operands:
        for dim in operand.scales:
            if special := special_levels(op, operand, dim):
                rule, (wanted, *tolerated) = special
                entry = operand.coordinates.get(dim)
                if entry.value is None:
                    yield entry.breach(rule, "is missing")
                elif (given := read_levels(entry)) not in (wanted, *tolerated):
                    yield entry.breach(rule, f"has the (alpha_, factor_) of {given}, not {wanted}")


CHECKS = (_masks, _reductions, _conversions, _fp8, _memory, _coordinates)
