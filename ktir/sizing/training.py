"""The figures for fine-tuning, from the steps of the same model with fewer layers.

Time, weights and state grow in a straight line with the layers, so two short models give those of
the whole one. The peak of the other memory does not, since it may move from the loss to the update.
So each of those two peaks is extended by itself, and the higher is taken afterwards.
"""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ktir.dialect.host_program import CopyBack, CopyOut, host_program
from ktir.dialect.locations import is_backward
from ktir.dialect.schedule import Buffer, Exchange, Kernel, Schedule, read_schedule
from ktir.errors import Error
from ktir.sizing.costs import complete_report, device_times, unlimited
from ktir.sizing.members import language_model
from ktir.sizing.result import Row
from ktir.sizing.sweep import CONTEXT, Sweep, counts, listed, rows_for
from ktir.sizing.training_result import METHODS, TrainingSizing
from ktir.support.collector import paused_collector
from ktir.target import WATTS, Target

if TYPE_CHECKING:
    from ktir.integrations.hugging_face.tuning import Planned, Tuning

_FIGURES = """memory_bytes weight_bytes state_bytes activation_bytes step_ms tokens_per_s
step_bound joules_per_token""".split()  # noqa: SIM905

Figures = Mapping[str, float]


class _Step(NamedTuple):
    times: Figures
    """Microseconds, by what they are spent on."""
    held: Figures
    in_use: Figures
    """The most bytes of activations and gradients that are alive, early and late in the step."""
    unused: float
    """The bytes between those buffers, which the allocator could not fill."""


def size_training(
    sweep: Sweep,
    train: object,
    replicas: object = 1,
    accumulate: int = 1,
    lora_rank: int = 16,
    checkpointing: bool = False,
) -> TrainingSizing:
    """Sizes a step of fine-tuning by each of the methods in `train`."""
    methods = listed([*METHODS] if train is True else train)
    if not all(isinstance(each, str) and each in METHODS for each in methods):
        raise Error(f"train must be {' or '.join(METHODS)}, or a list of them, but is {train!r}")
    if sweep.quantize != ["none"]:
        raise Error("quantize does not apply to training")
    for name, value in ("accumulate", accumulate), ("lora_rank", lora_rank):
        if type(value) is not int or value < 1:
            raise Error(f"{name} must be a positive whole number, but is {value!r}")
    if type(checkpointing) is not bool:
        raise Error(f"checkpointing must be True or False, but is {checkpointing!r}")
    axes = {"train": methods, "replicas": counts("replicas", replicas)} | sweep.axes(1, CONTEXT)
    members, target = sweep.members(), sweep.target
    workloads = language_model(members)

    @paused_collector()
    def figures(row: Row) -> Row:
        from ktir.integrations.hugging_face.tuning import Tuning

        workloads.require_positions(row["context"])
        tuning = Tuning(workloads.skeleton, row["train"], lora_rank, checkpointing)
        options = {name: row[name] for name in ("cards", "replicas")} | {
            "accumulate": accumulate,
            "tp_plan": sweep.tp_plan if row["cards"] > 1 else None,
            "target": unlimited(target),
        }
        plans = (tuning.plan(n, row["batch"], row["context"], options) for n in tuning.depths)
        return _figures(tuning, list(map(_step_of, plans)), row, target)

    rows = rows_for(axes, members, dict.fromkeys(_FIGURES), figures)
    return TrainingSizing(rows, {}, tuple(workloads.left_out(sees_images=False)))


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


def _step_of(planned: "Planned") -> _Step:
    report = complete_report(planned.module)
    card = report.card
    times = device_times(report) | {"collectives": card.collective_us}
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
    alive = list(itertools.accumulate(changes[n] for n in range(len(modules))))
    late = (n for n, x in enumerate(modules) if is_backward(x) and x.startswith(f"{first_layer}."))
    turn = next(late, 0)
    return {"early": max(alive[:turn], default=0), "late": max(alive[turn:])}
