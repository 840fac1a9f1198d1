"""The figures for fine-tuning, from the steps of the same model with fewer layers.

Time, weights and state grow in a straight line with the layers, so two short models give those of
the whole one. The peak of the other memory does not, since it may move from the loss to the update.
So each of those two peaks is extended by itself, and the higher is taken afterwards.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from ktir.dialect.host_program import CopyBack, CopyOut, host_program
from ktir.dialect.locations import is_backward
from ktir.dialect.schedule import Buffer, Exchange, Kernel, Schedule, read_schedule
from ktir.errors import UnsupportedError
from ktir.report import build_report
from ktir.sizing.result import Row
from ktir.support.collector import paused_collector
from ktir.target import WATTS, Target

if TYPE_CHECKING:
    from ktir.integrations.hugging_face.tuning import Planned, Tuning
    from ktir.integrations.hugging_face.workloads import Workloads

FIGURES = """memory_bytes weight_bytes state_bytes activation_bytes step_ms tokens_per_s step_bound
joules_per_token""".split()  # noqa: SIM905

Figures = Mapping[str, float]


class _Step(NamedTuple):
    times: Figures
    """Microseconds, by what they are spent on."""
    held: Figures
    in_use: Figures
    """The most bytes of activations and gradients that are alive, early and late in the step."""
    unused: float
    """The bytes between those buffers, which the allocator could not fill."""


def sizer(
    workloads: "Workloads", given: Mapping[str, Any], tp_plan: object, target: Target
) -> Callable[[Row], Row]:
    """Gives a function from a combination to its figures. `given` are the options of training."""
    from ktir.integrations.hugging_face.tuning import Tuning

    @paused_collector()
    def figures(row: Row) -> Row:
        workloads.require_positions(row["context"])
        tuning = Tuning(
            workloads.skeleton, row["train"], given["lora_rank"], given["checkpointing"]
        )
        options = {name: row[name] for name in ("cards", "replicas")} | {
            "accumulate": given["accumulate"],
            "tp_plan": tp_plan if row["cards"] > 1 else None,
            # The card is large enough that there is a figure for what does not fit.
            "target": replace(target, ddr_bytes=1 << 50),
        }
        plans = (tuning.plan(n, row["batch"], row["context"], options) for n in tuning.depths)
        return _figures(tuning, list(map(_read, plans)), row, target)

    return figures


def _figures(tuning: "Tuning", steps: list[_Step], row: Row, target: Target) -> Row:
    short, long = steps[0], steps[-1]
    more = (tuning.depth - tuning.depths[-1]) / max(tuning.depths[-1] - tuning.depths[0], 1)

    def extended(a: Figures, b: Figures) -> dict[str, float]:
        return {name: x + (x - a[name]) * more for name, x in b.items()}

    held = {name: round(x) for name, x in extended(short.held, long.held).items()}
    peak = max(extended(short.in_use, long.in_use).values())
    held["activation_bytes"] = round(peak + long.unused)
    held["memory_bytes"] = sum(held.values())
    if held["memory_bytes"] > target.ddr_bytes:
        return held | {"reason": "memory"}
    times = extended(short.times, long.times)
    rate = 1e6 * row["batch"] * row["context"] / sum(times.values())
    return held | {
        "fits": True,
        "step_ms": sum(times.values()) / 1000,
        "tokens_per_s": rate,
        "step_bound": max(times, key=times.__getitem__),
        "joules_per_token": WATTS * row["cards"] * row["replicas"] / rate,
    }


def _read(planned: "Planned") -> _Step:
    report = build_report(planned.module, (), str)
    if left_out := report.totals()["left_out"]:
        raise UnsupportedError(left_out)
    card, gaps = report.card, report.kernels * report.target.launch_gap_ns / 1000
    times = {"memory": 0.0, "compute": 0.0, "launch gaps": gaps, "collectives": card.collective_us}
    for op in report.ops:
        times["memory" if op.memory_us >= op.compute_us else "compute"] += op.time_us
    held = {"weight_bytes": card.weight_bytes, "state_bytes": card.state_bytes}
    in_use = _in_use(read_schedule(planned.module).as_run(), planned.first_layer)
    return _Step(times, held, in_use, card.memory_bytes - sum(held.values()) - max(in_use.values()))


def _in_use(schedule: Schedule, first_layer: str) -> Figures:
    """Gives the peak before the backward pass reaches the first layer, and the peak after that."""
    modules, made, last = list[str](), dict[Buffer, int](), dict[Buffer, int]()
    for step in schedule.steps:
        uses = [(x.source.module, x.buffers) for x in step.ops] if isinstance(step, Kernel) else []
        if isinstance(step, Exchange):
            uses = [("", (step.source, step.result))]
        for module, buffers in uses:
            made.setdefault(buffers[-1], len(modules))
            last |= dict.fromkeys(buffers, len(modules))
            modules.append(module)
    copies = (x.copy for x in host_program(schedule) if isinstance(x, CopyOut | CopyBack))
    last |= {each.buffer: len(modules) for each in copies}
    changes = Counter[int]()
    for buffer in (x for x in last if not (x.resident or x.memory.in_lx)):
        changes[made.get(buffer, 0)] += buffer.size
        changes[last[buffer] + 1] -= buffer.size
    alive = list(accumulate(changes[n] for n in range(len(modules))))
    late = (n for n, x in enumerate(modules) if is_backward(x) and x.startswith(f"{first_layer}."))
    turn = next(late, 0)
    return {"early": max(alive[:turn], default=0), "late": max(alive[turn:])}
