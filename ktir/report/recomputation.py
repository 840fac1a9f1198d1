"""What a training step gains and pays by working out activations again in its backward pass."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from ktir.dialect.locations import CHECKPOINT, is_backward
from ktir.dialect.schedule import Buffer, Exchange, Kernel, Schedule


class Recomputation(NamedTuple):
    recomputed_us: float
    """The time of the forward ops that run a second time."""
    recomputation_saves_bytes: int
    """What they hand to the backward pass, less what is kept for them to start from, and less the
    most that LPDDR5 holds of it at one time. The backward pass's own intermediates count towards
    that most, since what is recomputed may have taken their place in LX."""


def recomputation_of(schedule: Schedule, times: Sequence[float]) -> Recomputation:
    """The schedule is as it runs, and `times` are those of its device ops."""
    ops, made = schedule.device_ops, _recomputed(schedule)
    results = {op.buffers[-1] for op in ops if not is_backward(op.source.module)}
    handed, kept, time_us = dict[Buffer, int](), set[Buffer](), 0.0
    for position, (op, time) in enumerate(zip(ops, times, strict=True) if made else ()):
        if is_backward(op.source.module):
            handed |= dict.fromkeys(op.buffers[:-1], position)
        elif op.buffers[-1] in made:
            kept.update(x for x in op.buffers[:-1] if x in results and x not in made)
            time_us += time
    changes, total = Counter[int](), -sum(x.layout.bytes for x in kept - handed.keys())
    total += sum(x.layout.bytes for x in handed.keys() & made.keys())
    starts = made | {op.buffers[-1]: n for n, op in enumerate(ops) if is_backward(op.source.module)}
    for buffer in handed.keys() & starts.keys():
        if not buffer.memory.in_lx:
            changes[starts[buffer]] += buffer.layout.bytes
            changes[handed[buffer] + 1] -= buffer.layout.bytes
    peak = max(accumulate(change for _, change in sorted(changes.items())), default=0)
    return Recomputation(time_us, max(total - peak, 0))


def _recomputed(schedule: Schedule) -> dict[Buffer, int]:
    """What follows from the start of a checkpoint by forward ops, and after how many ops."""
    made, count = dict[Buffer, int](), 0
    for step in schedule.steps:
        if isinstance(step, Exchange) and step.source in made:
            made[step.result] = count
        for op in step.ops if isinstance(step, Kernel) else ():
            follows = any(map(made.__contains__, op.buffers[:-1]))
            if op.source.module == CHECKPOINT or (follows and not is_backward(op.source.module)):
                made.setdefault(op.buffers[-1], count)
            count += 1
    return made
