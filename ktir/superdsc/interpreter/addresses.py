"""Binds an op's symbols, and checks the addresses that result."""

from collections.abc import Mapping

import numpy as np

from ktir.machine.formats import Array
from ktir.superdsc.interpreter.memory import HBM_BYTES, LX_BYTES, STICK_BYTES, USABLE_LX_BYTES
from ktir.superdsc.interpreter.operation import Operand, Operation


def bind(op: Operation, operand: Operand, symbols: Mapping[int, int], strict: bool) -> Array:
    """Each core's start address, arranged like `Work.cores`.

    Unless `strict`, tiles may lie anywhere, so long as no two tiles of the output overlap.
    """
    starts = operand.starts
    if operand.symbolic:
        try:
            starts = np.reshape([symbols[id] for id in starts.ravel().tolist()], starts.shape)
        except KeyError as error:
            operand.addresses.fail(f"symbol {error} is not bound to an address")

    def refuse(wrong: Array, why: str) -> None:
        if wrong.any():
            core, start = operand.work.cores[wrong][0], starts[wrong][0]
            operand.addresses.fail(f"core {core} starts at {start}, {why}")

    lanes = operand.digits[operand.stick][-1:]
    shares_a_stick = operand is op.index and lanes and lanes[0].size < operand.format.lanes
    alignment = operand.format.width if shares_a_stick else STICK_BYTES
    refuse(starts % alignment != 0, f"which is not a multiple of {alignment}")
    lx_bytes = USABLE_LX_BYTES if strict else LX_BYTES
    limit, memory = (lx_bytes, "LX") if operand.in_lx else (HBM_BYTES, "HBM")
    refuse(
        (starts < 0) | (starts > limit - operand.footprint),
        f"so its {operand.footprint} bytes leave the {limit} usable bytes of {memory}",
    )

    offsets = operand.work.coordinates @ operand.slice_steps if operand.unified else 0
    misplaced = starts - offsets != starts.flat[0]
    if strict and (operand.unified or operand.in_lx):
        refuse(misplaced, f"which is not its tile of the tensor at {starts.flat[0]}")
    if operand is op.output and not operand.in_lx and (misplaced.any() or not operand.unified):
        shared = op.last_of_each_group(starts)
        refuse(starts != shared, "unlike the other cores of its reduction")
        if operand.page is None and _overlap(shared, operand):
            operand.addresses.fail("the output tiles of two cores overlap")
    return starts


def _overlap(starts: Array, operand: Operand) -> bool:
    sticks = starts.ravel()
    for digits in operand.digits.values():
        for size, stride in digits:
            if stride >= STICK_BYTES:
                sticks = np.add.outer(sticks, np.arange(size) * stride).ravel()
    return np.unique(sticks).size < sticks.size
