"""The figures for a batch of sequences that all have one length."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING

from ktir.dialect.context import mlir_context
from ktir.errors import Error
from ktir.sizing.costs import Cost, Costs, weight_bytes
from ktir.sizing.result import Row, Sizing
from ktir.sizing.sweep import CONTEXT, Sweep, rows_for
from ktir.support.collector import paused_collector
from ktir.target import WATTS, Target

if TYPE_CHECKING:
    from ktir.integrations.workload import Workload

_FIGURES = """memory_bytes weight_bytes state_bytes first_token_ms next_token_ms tokens_per_s
sequences_per_s first_token_bound next_token_bound joules_per_token""".split()  # noqa: SIM905


def size_batches(sweep: Sweep) -> Sizing:
    """Sizes a fixed batch. Several models take turns on the same cards."""
    from ktir.frontend.sharding import share_plan

    members, target = sweep.members(), sweep.target
    has_text = any(each.is_text for each in members)
    if sweep.context and not has_text:
        raise Error("context applies only to a Hugging Face model of text")
    skeletons = [each.workloads.skeleton for each in members]
    tp_plans = share_plan([each.model for each in skeletons], sweep.tp_plan)

    @cache
    def costs(number: int, format: str, cards: int) -> Costs:
        return Costs(skeletons[number], cards, format, tp_plans[number], target)

    def of_member(number: int, row: Row) -> Row:
        member = members[number]
        row = row | {"context": row["context"] if member.is_text else None}
        workload = member.workloads.serving(row["batch"], row["context"])
        return _batch_figures(workload, partial(costs, number, row["quantize"]), row, target)

    @paused_collector()
    def figures(row: Row) -> Row:
        if len(members) == 1:
            return of_member(0, row)
        each = [{"name": x.name} | of_member(n, row) for n, x in enumerate(members)]
        return _together(each, row, target)

    axes = sweep.axes(members[0].default_batch, CONTEXT if has_text else None)
    with mlir_context():
        rows = rows_for(axes, members, dict.fromkeys(_FIGURES), figures)
        left_out = (x for each in members for x in each.workloads.left_out(sees_images=True))
        return Sizing(rows, sweep.limits, tuple(left_out))


def _together(members: list[Row], row: Row, target: Target) -> Row:
    """Adds up several models. Each has its own memory, and a request goes through them in turn."""

    def total(name: str) -> float:
        return sum(each.get(name, 0) for each in members)

    found: Row = {name: total(name) for name in _FIGURES if name.endswith("_bytes")}
    if found["memory_bytes"] > target.ddr_bytes:
        return found | {"reason": "memory", "models": members}
    for name in "first_token", "next_token":
        if slowest := max(members, key=lambda x: x.get(f"{name}_ms", 0)).get(f"{name}_bound"):
            found |= {f"{name}_ms": total(f"{name}_ms"), f"{name}_bound": slowest}
    rate, time = ("tokens", "next") if "next_token_ms" in found else ("sequences", "first")
    found[f"{rate}_per_s"] = 1000 * row["batch"] / found[f"{time}_token_ms"]
    return found | {"fits": True, "models": members}


def _batch_figures(
    workload: "Workload", costs_on: Callable[[int], Costs], row: Row, target: Target
) -> Row:
    """Gives one model's figures for the `cards`, the `batch` and the `context` in `row`."""
    costs = costs_on(row["cards"])
    first = [(costs.of(program), count) for program, count in workload.first.items()]
    if workload.image is not None:
        first.append((costs_on(1).of(workload.image), 1))
    programs = [cost for cost, _ in first]
    times, state_bytes = _times("first_token", first), 0
    if workload.next is None:
        if not times["first_token_ms"]:
            raise Error("the model has no work for the card")
        times["sequences_per_s"] = sequences = 1000 * row["batch"] / times["first_token_ms"]
        times["tokens_per_s"] = row["context"] and sequences * row["context"]
    else:
        programs.append(last := costs.of(workload.next))
        times |= _times("next_token", [(last, 1)]) | {"tokens_per_s": 1000 * row["batch"] / last.ms}
        state_bytes = round(sum(size * workload.state[name] for name, size in last.state.items()))
    held = {"weight_bytes": weight_bytes(programs), "state_bytes": state_bytes}
    memory = sum(held.values()) + max(each.scratch_bytes for each in programs)
    if memory > target.ddr_bytes:
        return held | {"memory_bytes": memory, "reason": "memory"}
    joules = times["tokens_per_s"] and WATTS * row["cards"] / times["tokens_per_s"]
    return held | times | {"memory_bytes": memory, "fits": True, "joules_per_token": joules}


def _times(name: str, runs: list[tuple[Cost, int]]) -> Row:
    total: Mapping[str, float] = sum(
        (Counter({kind: count * x for kind, x in cost.times.items()}) for cost, count in runs),
        Counter(),
    )
    return {
        f"{name}_ms": sum(total.values()) / 1000,
        f"{name}_bound": max(total, key=total.__getitem__, default=None),
    }
