"""Checks a finished plan against the rules of IBM's back end.

A plan that breaks one still has a meaning. Pinned splits, hand-written IR and the plans that older
releases stored must go on running, so a breach is a warning here, and an error only at export.
"""

from ktir.dialect.locations import source_of
from ktir.dialect.schedule import Schedule
from ktir.errors import BackEndWarning, warn
from ktir.machine.backend_checks import broken_rule


def verify_back_end(schedule: Schedule) -> None:
    """Warn once for each rule that is broken, with the first op that breaks it."""
    ops = [op for function in (schedule, *schedule.layers) for op in function.device_ops]
    firsts = {broken_rule(op.geometry, op.in_lx): op for op in reversed(ops)}
    for rule, op in firsts.items():
        if rule is not None:
            where = f"{op.geometry.compute.opfunc.name} at {source_of(op.op.location)}"
            outcome = "this plan runs in the simulator, but cannot be exported as it is"
            warn(f"{where} breaks {rule}; {outcome}", BackEndWarning)
