"""The back end's rules for copies between cores."""

from collections.abc import Iterator, Mapping

import numpy as np

from ktir.machine.backend_rules import Rule
from ktir.machine.formats import Array
from ktir.superdsc.interpreter.bundle import Call
from ktir.superdsc.interpreter.formats import FP32
from ktir.superdsc.interpreter.operation import Operand, Operation
from ktir.superdsc.interpreter.opfuncs import Kind


def check(op: Operation) -> Iterator[str]:
    if op.opfunc.kind is not Kind.SHUFFLE:
        return
    source, result = op.inputs[0], op.output
    for operand in (source, result):
        operand_slices = operand.node.get("coordinates_", {}).get("coreIdToWkSlice_")
        if not operand_slices.value:
            yield operand_slices.breach(Rule.SHUFFLE_FORM, "is empty")
        if (label := operand.label["dsType_"]).value != "OUTPUT":
            yield label.breach(Rule.SHUFFLE_FORM, "is not OUTPUT")
        if operand.symbolic:
            yield operand.addresses.breach(Rule.SHUFFLE_FORM, "holds symbols")
    first, second = sorted((source, result), key=lambda operand: int(operand.starts.flat[0]))
    if first.starts.flat[0] + first.footprint > second.starts.flat[0] and not first.symbolic:
        yield second.addresses.breach(Rule.SHUFFLE_OVERLAP, "starts inside the other buffer")
    if imbalance := _imbalance(op):
        yield source.node.get("coordinates_").breach(Rule.SHUFFLE_BALANCE, imbalance)


def _imbalance(op: Operation) -> str | None:
    old, new = op.inputs[0].work, op.work
    sources, destinations = old.cores.size, new.cores.size * (1 + len(op.copies))
    meets = np.ones((1, 1), int)  # whether each source tile meets each destination tile
    for dim, size in new.sizes.items():
        a, b = old.tile[dim], new.tile[dim]
        gap = np.subtract.outer(np.arange(0, size, a), np.arange(0, size, b))
        meets = np.kron(meets, (-a < gap) & (gap < b))
    if np.ptp(meets.sum(0)) or np.ptp(meets.sum(1)):
        return "some cores exchange with more cores than others do"
    if destinations % sources or (destinations > sources and meets.sum(0).max() > 1):
        return f"{sources} source cores feed {destinations}, and not as a plain broadcast"
    divides = all(old.slices[dim] % count == 0 for dim, count in new.slices.items())
    if op.copies and destinations == sources and not divides:
        return f"the repeated split {new.slices} does not divide the source's, {old.slices}"
    return None


class History:
    """What the earlier calls of a bundle left at each address, as far as shuffles care."""

    def __init__(self) -> None:
        self._staggered: set[tuple[bool, int]] = set()
        self._shuffled: set[tuple[bool, int]] = set()

    def check(self, op: Operation, call: Call, starts: Mapping[Operand, Array]) -> Iterator[str]:
        places = {operand: (operand.in_lx, int(own.min())) for operand, own in starts.items()}
        dense = {places[each] for each in op.inputs if each.stick in each.varies}
        staggered, shuffles = bool(dense & self._staggered), op.opfunc.kind is Kind.SHUFFLE
        if shuffles and call.in_loop:
            yield call.filename.breach(Rule.SHUFFLE_LOOP, "is called in a loop")
        if shuffles and staggered:
            yield call.filename.breach(Rule.SHUFFLE_STAGGER, "moves what dl16tofp32 has widened")
        if op.index and dense & self._shuffled:
            yield call.filename.breach(Rule.SHUFFLE_READER, "reads a shuffle's result")

        output = op.output
        # A gather is how staggered data is put back in order.
        staggered = (
            (staggered and not op.index) or op.name == "dl16tofp32"
        ) and output.format is FP32
        for marked, holds in (
            (self._staggered, staggered and output.stick in output.varies),
            (self._shuffled, shuffles),
        ):
            (marked.add if holds else marked.discard)(places[output])
