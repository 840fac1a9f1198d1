"""The figures of a kernel's report."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ktir.sim.decode import Op
from ktir.sim.metering.kinds import is_move
from ktir.sim.metering.steps import Step
from ktir.target import Target


@dataclass(frozen=True)
class OpCost:
    """One op of the kernel's text, over all the times that it runs."""

    op: str
    source: str
    runs: int
    cores: int
    time_us: float
    ddr_bytes: int
    macs: int
    bound: str
    extrapolated: bool
    """Whether it lies outside the measurements that the cost model was fitted to."""


@dataclass(frozen=True)
class CoreShare:
    time_us: float
    """The time of the ops that it takes part in."""
    ddr_bytes: int
    """What it loads and stores. Bytes that several cores share count for each of them."""


@dataclass(frozen=True)
class KernelReport:
    """The modelled cost of one launch of a kernel."""

    name: str
    time_us: float
    """The time of the busiest core."""
    ddr_bytes: int
    lx_peak_bytes: int
    lx_bytes: int
    """What one core's LX can hold."""
    macs: int
    cores: tuple[CoreShare, ...]
    ops: tuple[OpCost, ...]
    spilled: "KernelReport | None" = None
    """If an export gave the kernel global memory in place of LX, the figures above are those of
    the plan, with that data in LX. These are the figures with it in LPDDR5, where any other tool
    would keep it."""

    def to_dict(self) -> dict[str, Any]:
        """Every figure, in types that `json` can write."""
        lists = {name: list(map(asdict, getattr(self, name))) for name in ("cores", "ops")}
        return vars(self) | lists | {"spilled": self.spilled and self.spilled.to_dict()}

    def __str__(self) -> str:
        other = self.spilled
        spilled = f"; {other.time_us:,.1f} us with its LX in LPDDR5" if other else ""
        return (
            f"@{self.name} on {len(self.cores)} cores: {self.time_us:,.1f} us modelled, "
            f"{self.ddr_bytes:,} bytes of LPDDR5 traffic, "
            f"{self.lx_peak_bytes:,} bytes of LX{spilled}"
        )


def report_of(
    name: str, steps: Sequence[Step], cores: int, lx_peak_bytes: int, target: Target
) -> KernelReport:
    times, traffic = np.zeros(cores), np.zeros(cores, np.int64)
    ops: dict[Op, OpCost] = {}
    for step in (step for step in steps if step.points.any()):
        cost, moved = step.modelled(target.calibration)
        times += (step.points > 0) * cost.time_us
        traffic += moved
        if (op := step.op) not in ops:
            ops[op] = OpCost(_label(step), str(op.source), 0, 0, 0.0, 0, 0, cost.bound, False)
        so_far = ops[op]
        ops[op] = replace(
            so_far,
            runs=so_far.runs + 1,
            cores=max(so_far.cores, int(np.count_nonzero(step.points))),
            time_us=so_far.time_us + cost.time_us,
            ddr_bytes=so_far.ddr_bytes + cost.ddr_bytes,
            macs=so_far.macs + cost.macs,
            extrapolated=so_far.extrapolated or cost.extrapolated,
        )
    return KernelReport(
        name=name,
        time_us=float(times.max()),
        ddr_bytes=sum(each.ddr_bytes for each in ops.values()),
        lx_peak_bytes=lx_peak_bytes,
        lx_bytes=target.lx_bytes,
        macs=sum(each.macs for each in ops.values()),
        cores=tuple(map(CoreShare, times.tolist(), traffic.tolist())),
        ops=tuple(ops.values()),
    )


def _label(step: Step) -> str:
    """An op's name says little if it is a generic, so the last op of its body is added."""
    op = step.op
    if step.ring or is_move(op):
        return "exchange" if step.ring else "copy"
    last = op.blocks[0].ops[-1:] if op.name in ("linalg.generic", "linalg.reduce") else []
    return op.name + "".join(f" ({inner.name})" for inner in last)
