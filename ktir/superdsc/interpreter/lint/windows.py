"""The back end's rules for convolutions and pools."""

from collections.abc import Iterator
from math import prod

from ktir.machine.backend_rules import Rule
from ktir.superdsc.interpreter.fields import Field
from ktir.superdsc.interpreter.lint.ops import unsplit
from ktir.superdsc.interpreter.operation import Operation
from ktir.superdsc.interpreter.opfuncs import DEPTHWISE, Kind

_PADDING = "padded_fullspan_wunneeded"


def _fields(op: Operation) -> Iterator[str]:
    if op.work.windows:
        for field, wanted in _wanted_fields(op):
            if field.value != wanted:
                yield field.breach(Rule.WINDOW_FIELDS, f"is not {wanted!r}")


def _wanted_fields(op: Operation) -> Iterator[tuple[Field, object]]:
    source = op.inputs[0]
    for dim in op.work.windows:
        yield source.node.get("padding_", {}).get(dim), _PADDING
        yield source.coordinates.get(dim, {}).get("padding"), _PADDING
    if op.name == DEPTHWISE or not source.in_lx:
        yield source.label["memOrg_"][source.node["component_"].text()].get("isPadded"), 1
    if op.name != DEPTHWISE:
        yield source.layout.get("stickRepl_"), [1]
        if op.root.get("coreFoldProp_").value:  # the lean schema has neither field
            yield op.dsc.get("pdsRelation_", {}).get("isPdsReuse"), 1


def _placement(op: Operation) -> Iterator[str]:
    if op.opfunc.kind is not Kind.WINDOW and op.name != "conv2d":
        return
    yield from unsplit(op, [window.tap for window in op.work.windows.values()], Rule.TAPS_UNSPLIT)
    if op.output.in_lx:
        yield op.output.node["component_"].breach(Rule.WINDOW_RESULT, "is LX")
    if op.opfunc.arity == 1 and op.inputs[0].in_lx:
        yield op.inputs[0].node["component_"].breach(Rule.POOL_INPUT, "is LX")


def _conv2d(op: Operation) -> Iterator[str]:
    if op.name != "conv2d":
        return
    yield from _convolution(op, Rule.CONV_SHAPE, most_taps=3)
    entries, channels = op.dsc["N_"].get("paddingSizes_"), op.inputs[0].stick
    if prod(_taps(op)) < 2:
        yield entries.breach(Rule.CONV_SHAPE, "has one tap in all")
    if op.work.sizes[channels] % op.inputs[0].format.lanes or channels in op.masks:
        yield op.dsc["N_"][f"{channels}_"].breach(Rule.CONV_SHAPE, "ends within a stick")
    width = "j" if "j" in op.work.sizes else "i"
    if (window := op.work.windows.get(width)) and window.stride > 1 and window.total > window.span:
        ragged = f"the windows cover {window.span} of {window.total} columns"
        yield entries[width].breach(Rule.CONV_SHAPE, ragged)


def _depthwise(op: Operation) -> Iterator[str]:
    if op.name == DEPTHWISE:
        yield from _convolution(op, Rule.DEPTHWISE_SHAPE, most_taps=9)


def _avgpool(op: Operation) -> Iterator[str]:
    if op.name == "avgpoolfwd":
        yield from _undilated(op, Rule.POOL_SHAPE)
        if len(taps := _taps(op)) != 2 or min(taps) < 2:
            yield op.dsc["N_"].get("paddingSizes_").breach(Rule.POOL_SHAPE, f"has {taps} taps")


def _convolution(op: Operation, rule: Rule, most_taps: int) -> Iterator[str]:
    yield from _undilated(op, rule)
    if max(taps := _taps(op), default=1) > most_taps:
        yield op.dsc["N_"]["paddingSizes_"].breach(rule, f"has {taps} taps")
    for operand in op.operands:
        if operand.gaps:
            yield operand.node["backGapCore_"].breach(rule, f"has the gaps {operand.gaps}")
    if any(window.stride > 1 for window in op.work.windows.values()):
        yield from unsplit(op, sorted({"i", "j", *op.work.windows}), rule)


def _undilated(op: Operation, rule: Rule) -> Iterator[str]:
    for dim, window in op.work.windows.items():
        if window.dilation > 1:
            dilation = op.dsc["N_"]["paddingSizes_"][dim]["dilation_"]
            yield dilation.breach(rule, f"is {window.dilation}")


def _taps(op: Operation) -> list[int]:
    return [op.work.sizes[window.tap] for window in op.work.windows.values()]


CHECKS = (_fields, _placement, _conv2d, _depthwise, _avgpool)
